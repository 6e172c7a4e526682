"""LSTM, RNN and GRU. Layers, blobs and params have the names that they have in Caffe."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from netrun import compiler as ops
from netrun.blob import describe_shape
from netrun.cell import Shape
from netrun.compiler import Value
from netrun.layers.compiled import CompiledLayer
from netrun.layers.recurrent.base import RecurrentLayer
from netrun.layers.registry import register_layer
from netrun.proto.caffe_pb2 import EltwiseParameter, NetParameter

PRODUCT = {"operation": EltwiseParameter.PROD}


@register_layer("LSTMUnit", tops=(2, 2))
def lstm_unit(layer: CompiledLayer, c_prev: Value, gates: Value, cont: Value) -> list[Value]:
    """One step of an LSTM: c = cont * f * c_prev + i * g, and h = o * tanh(c).

    The bottoms are c_prev (1, N, D), the inputs (1, N, 4D) of the gates i, f, o and g, and
    cont (1, N). The tops are c and h.
    """
    if c_prev.ndim != 3 or c_prev.shape[0] != 1:
        raise layer.bad_bottom(0, c_prev.shape, "a cell state of shape (1, N, D)")
    _, streams, size = c_prev.shape
    for number, x, shape in ((1, gates, (1, streams, 4 * size)), (2, cont, (1, streams))):
        if x.shape != shape:
            raise layer.bad_bottom(number, x.shape, f"the shape {describe_shape(shape)} here")
    i, f, o, g = (ops.narrow(gates, 2, n * size, size) for n in range(4))
    keep = ops.stop_gradient(cont).reshape(1, streams, 1)
    c = ops.sigmoid(f) * (keep * c_prev) + ops.sigmoid(i) * ops.tanh(g)
    return [c, ops.sigmoid(o) * ops.tanh(c)]


class _HiddenStateLayer(RecurrentLayer):
    """What the three share: a state `h` of `num_output` numbers, which `cont` resets."""

    def forward(self, x: Value, cont: Value, *others: Value) -> list[Value]:
        if x.ndim == 2:
            hint = "an Embed layer turns symbols into vectors; plain numbers need a last axis of 1"
            raise self.bad_bottom(0, x.shape, "a vector for each step of each stream", hint)
        return super().forward(x, cont, *others)

    def recurrent_input_blob_names(self) -> Sequence[str]:
        return ["h_0"]

    def recurrent_output_blob_names(self) -> Sequence[str]:
        return [f"h_{self.steps}"]

    def recurrent_input_shapes(self) -> Sequence[Shape]:
        return [(1, self.batch_size, self.num_output)] * len(self.recurrent_input_blob_names())

    def output_blob_names(self) -> Sequence[str]:
        return ["h"]

    def _steps(
        self, net: NetParameter, size: int, weights: str, bias: str
    ) -> Iterator[tuple[int, str, list[str]]]:
        """Transform the inputs of all steps at once, and then begin each step.

        Yield t, the state `h` that the step starts from, and its transformed inputs.
        """
        self.add_time_slices(net, "cont")
        x = self.add_product(net, "x_transform", "x", f"{weights}_x", size, [weights, bias])
        static = []
        if self.has_static_input:
            name, params = f"{weights}_x_static", [f"{weights}_static"]
            flat = self.add_product(net, name, "x_static", f"{name}_preshape", size, params, axis=1)
            shape = {"shape": {"dim": [1, -1, size]}}
            self.add_layer(net, "Reshape", f"{name}_reshape", [flat], [name], reshape_param=shape)
            static = [name]
        for t, x_t in enumerate(self.add_time_slices(net, x), 1):
            bottoms = [f"h_{t - 1}", f"cont_{t}"]
            h = self.add_layer(net, "Scale", f"h_conted_{t - 1}", bottoms, scale_param={"axis": 0})
            yield t, h, [x_t, *static]

    def _add_sum(self, net: NetParameter, name: str, terms: Sequence[str]) -> str:
        return self.add_layer(net, "Eltwise", name, terms)

    def _add_concat(self, net: NetParameter, top: str) -> None:
        parts = [f"{top}_{t}" for t in range(1, self.steps + 1)]
        self.add_layer(net, "Concat", f"{top}_concat", parts, [top], concat_param={"axis": 0})


@register_layer("LSTM")
class LSTM(_HiddenStateLayer):
    """A long short-term memory over x (T, N, ...) and cont (T, N), without peepholes.

    The top is h (T, N, H). The params are W_xc (4H, D), b_c (4H), perhaps W_xc_static, and
    W_hc (4H, H), with the gates in the order i, f, o, g. The states are h and c.
    """

    def recurrent_input_blob_names(self) -> Sequence[str]:
        return ["h_0", "c_0"]

    def recurrent_output_blob_names(self) -> Sequence[str]:
        return [f"h_{self.steps}", "c_T"]

    def fill_unrolled_net(self, net: NetParameter) -> None:
        size = 4 * self.num_output
        for t, h, inputs in self._steps(net, size, "W_xc", "b_c"):
            from_h = self.add_product(net, f"transform_{t}", h, f"W_hc_h_{t - 1}", size, ["W_hc"])
            gates = self._add_sum(net, f"gate_input_{t}", [from_h, *inputs])
            bottoms = [f"c_{t - 1}", gates, f"cont_{t}"]
            self.add_layer(net, "LSTMUnit", f"unit_{t}", bottoms, [f"c_{t}", f"h_{t}"])
        self.add_layer(net, "Split", "c_T", [f"c_{self.steps}"])
        self._add_concat(net, "h")


@register_layer("RNN")
class RNN(_HiddenStateLayer):
    """h = tanh(W_xh x + b_h + W_hh (cont * h_prev)), and the top is tanh(W_ho h + b_o).

    The params are W_xh (H, D), b_h, perhaps W_xh_static, W_hh (H, H), W_ho (H, H) and b_o.
    """

    def output_blob_names(self) -> Sequence[str]:
        return ["o"]

    def fill_unrolled_net(self, net: NetParameter) -> None:
        size = self.num_output
        for t, h, inputs in self._steps(net, size, "W_xh", "b_h"):
            from_h = self.add_product(net, f"W_hh_h_{t - 1}", h, f"W_hh_h_{t - 1}", size, ["W_hh"])
            total = self._add_sum(net, f"h_input_sum_{t}", [from_h, *inputs])
            h = self.add_layer(net, "TanH", f"h_neuron_{t}", [total], [f"h_{t}"])
            out = self.add_product(net, f"W_ho_h_{t}", h, f"W_ho_h_{t}", size, ["W_ho", "b_o"])
            self.add_layer(net, "TanH", f"o_neuron_{t}", [out], [f"o_{t}"])
        self._add_concat(net, "o")


@register_layer("GRU")
class GRU(_HiddenStateLayer):
    """A gated recurrent unit: h = n + z * (cont * h_prev - n).

    With a = W_xg x + b_g and b = W_hg (cont * h_prev), each in thirds, r = sigmoid(a1 + b1),
    z = sigmoid(a2 + b2) and n = tanh(a3 + r * b3). The params are W_xg (3H, D), b_g, perhaps
    W_xg_static, and W_hg (3H, H). These are PyTorch's formulas, without its second bias.
    """

    def fill_unrolled_net(self, net: NetParameter) -> None:
        add, size = self.add_layer, 3 * self.num_output
        for t, h, inputs in self._steps(net, size, "W_xg", "b_g"):
            a = inputs[0] if len(inputs) == 1 else self._add_sum(net, f"input_{t}", inputs)
            b = self.add_product(net, f"transform_{t}", h, f"W_hg_h_{t - 1}", size, ["W_hg"])
            (a1, a2, a3), (b1, b2, b3) = self._add_thirds(net, a), self._add_thirds(net, b)
            r = add(net, "Sigmoid", f"r_{t}", [self._add_sum(net, f"r_input_{t}", [a1, b1])])
            z = add(net, "Sigmoid", f"z_{t}", [self._add_sum(net, f"z_input_{t}", [a2, b2])])
            reset = add(net, "Eltwise", f"reset_{t}", [r, b3], eltwise_param=PRODUCT)
            n = add(net, "TanH", f"n_{t}", [self._add_sum(net, f"n_input_{t}", [a3, reset])])
            gap = add(net, "Eltwise", f"gap_{t}", [h, n], eltwise_param={"coeff": [1, -1]})
            kept = add(net, "Eltwise", f"kept_{t}", [z, gap], eltwise_param=PRODUCT)
            self._add_sum(net, f"h_{t}", [n, kept])
        self._add_concat(net, "h")

    def _add_thirds(self, net: NetParameter, blob: str) -> list[str]:
        tops = [f"{blob}_{gate}" for gate in "rzn"]
        self.add_layer(net, "Slice", f"{blob}_gates", [blob], tops, slice_param={"axis": 2})
        return tops
