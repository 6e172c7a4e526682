"""The base class of layers that unroll over time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from netrun.blob import MAX_COUNT, describe_shape
from netrun.cell import Shape
from netrun.compiler import Value, stop_gradient
from netrun.layers.base import MANY
from netrun.layers.compiled import CompiledLayer
from netrun.layers.recurrent.subnet import Subnet
from netrun.proto import caffe_pb2

MAX_STEPS = 100_000


class RecurrentLayer(CompiledLayer, ABC):
    """A subclass describes T steps as a net of ordinary layers, and that net is what runs.

    The net starts with the blobs `x` (T, N, ...), `cont` (T, N) and, if the layer has that bottom,
    `x_static` (N, ...). Steps that are alike are compiled once, as a loop.
    """

    top_count = (1, MANY)

    steps: int
    """T."""
    batch_size: int
    """N."""
    has_static_input: bool
    unrolled_net: caffe_pb2.NetParameter
    """The subnet for the present shapes. It prints as prototxt."""

    @abstractmethod
    def fill_unrolled_net(self, net: caffe_pb2.NetParameter) -> None:
        """Add the layers of all steps. Params with the same name are one param of this layer."""

    @abstractmethod
    def recurrent_input_blob_names(self) -> Sequence[str]:
        """Name the states before the first step."""

    @abstractmethod
    def recurrent_output_blob_names(self) -> Sequence[str]:
        """Name the states after the last step, in the same order."""

    @abstractmethod
    def recurrent_input_shapes(self) -> Sequence[Shape]:
        """Give the shape of each state."""

    @abstractmethod
    def output_blob_names(self) -> Sequence[str]:
        """Name the blobs that become this layer's tops."""

    @property
    def num_output(self) -> int:
        return self.positive("recurrent_param", "num_output")

    @staticmethod
    def add_layer(
        net: caffe_pb2.NetParameter,
        type: str,
        name: str,
        bottoms: Sequence[str],
        tops: Sequence[str] | None = None,
        **settings: Any,
    ) -> str:
        """Append a layer and return its first top, which by default is named like the layer."""
        return net.layer.add(
            type=type, name=name, bottom=bottoms, top=tops or [name], **settings
        ).top[0]

    def add_product(
        self,
        net: caffe_pb2.NetParameter,
        name: str,
        bottom: str,
        top: str,
        size: int,
        params: Sequence[str],
        axis: int = 2,
    ) -> str:
        """Append an InnerProduct with this layer's fillers, and a bias if `params` names two."""
        if size > MAX_COUNT:
            message = f"needs {size:,} outputs, but a blob holds at most {MAX_COUNT:,}"
            raise self.error(message, "recurrent_param", "num_output")
        param = self.spec.recurrent_param
        settings = caffe_pb2.InnerProductParameter(
            num_output=size, axis=axis, bias_term=len(params) > 1, weight_filler=param.weight_filler
        )
        if settings.bias_term:
            settings.bias_filler.CopyFrom(param.bias_filler)
        specs = [caffe_pb2.ParamSpec(name=name) for name in params]
        return self.add_layer(
            net, "InnerProduct", name, [bottom], [top], param=specs, inner_product_param=settings
        )

    def add_time_slices(self, net: caffe_pb2.NetParameter, blob: str) -> list[str]:
        """Append a Slice of `blob` into its steps, and return their names `<blob>_1` and so on."""
        tops = [f"{blob}_{t}" for t in range(1, self.steps + 1)]
        self.add_layer(net, "Slice", f"{blob}_slice", [blob], tops, slice_param={"axis": 0})
        return tops

    def forward(self, x: Value, cont: Value, *others: Value) -> list[Value]:
        self._read_sizes(x, cont)
        if self.spec.recurrent_param.debug_info and not self.blobs:
            self.place.at("recurrent_param", "debug_info").warn(
                "`debug_info` logs nothing here, because the steps are compiled as one loop",
                help="to see inside the steps, build the layer's `unrolled_net` as a net",
            )
        names, shapes = self.recurrent_input_blob_names(), self.recurrent_input_shapes()
        if not len(names) == len(shapes) == len(self.recurrent_output_blob_names()):
            raise self.error(
                "must give each state an input name, an output name and a shape", "type"
            )
        exposed = len(names) if self.spec.recurrent_param.expose_hidden else 0
        self.has_static_input = len(others) > exposed
        self._check_counts(len(others), exposed)
        blobs = {"x": x, "cont": stop_gradient(cont)}
        if self.has_static_input:
            blobs["x_static"] = others[0]
            if others[0].shape[:1] != (self.batch_size,):
                needs = f"a static input with one entry for each of its {self.batch_size} streams"
                raise self.bad_bottom(2, others[0].shape, needs)
        states = others[self.has_static_input :] or [self.state(tuple(shape)) for shape in shapes]
        for number, (state, shape) in enumerate(zip(states, shapes, strict=True)):
            if state.shape != tuple(shape):
                needs = f"an initial state of shape {describe_shape(shape)}"
                raise self.bad_bottom(2 + self.has_static_input + number, state.shape, needs)

        self.unrolled_net = self._unroll(blobs)
        blobs.update(zip(names, states, strict=True))
        subnet = self._subnet(blobs)
        tops = [subnet.blob(name) for name in self.output_blob_names()]
        finals = [subnet.blob(name) for name in self.recurrent_output_blob_names()]
        for name, state, final in zip(names, states, finals, strict=True):
            if final.shape != state.shape:
                change = f"{describe_shape(state.shape)} to {describe_shape(final.shape)}"
                raise self.error(f"changes the shape of the state `{name}` from {change}", "type")
        if exposed:
            return tops + finals
        for state, final in zip(states, finals, strict=True):
            self.update(state, final)
        return tops

    def _subnet(self, blobs: dict[str, Value]) -> Subnet:
        known = len(self.blobs)
        subnet = Subnet(self, self.unrolled_net, blobs, self.steps)
        if known and len(self._graph.weights) != known:
            del self.blobs[known:]
            raise self.error(
                f"has {known} params, but needs {len(self._graph.weights)} for {self.steps} steps",
                "type",
                help="T can change only if the steps share their params, by name",
            )
        return subnet

    def _unroll(self, inputs: dict[str, Value]) -> caffe_pb2.NetParameter:
        net = caffe_pb2.NetParameter()
        states = zip(self.recurrent_input_blob_names(), self.recurrent_input_shapes(), strict=True)
        shapes = {name: value.shape for name, value in inputs.items()} | dict(states)
        settings = {"shape": [{"dim": shape} for shape in shapes.values()]}
        self.add_layer(net, "Input", "input", [], list(shapes), input_param=settings)
        self.fill_unrolled_net(net)
        for layer in net.layer:
            layer.name = f"{self.name}_{layer.name}"
        return net

    def _read_sizes(self, x: Value, cont: Value) -> None:
        if x.ndim < 2 or not 1 <= x.shape[0] <= MAX_STEPS:
            needs = f"a first bottom of shape (T, N, ...), with T from 1 to {MAX_STEPS:,}"
            raise self.bad_bottom(0, x.shape, needs)
        if cont.shape != x.shape[:2]:
            needs = f"continuation flags of shape (T, N), which is {describe_shape(x.shape[:2])}"
            hint = "a flag is 0 at the first step of a sequence, and 1 at the others"
            raise self.bad_bottom(1, cont.shape, needs, hint)
        self.steps, self.batch_size = x.shape[:2]

    def _check_counts(self, others: int, exposed: int) -> None:
        if others - exposed not in (0, 1):
            wanted = f"x, cont, perhaps a static input, and {exposed} initial states"
            hint = None if exposed else "initial states need `expose_hidden: true`"
            raise self.error(f"needs the bottoms {wanted}", "bottom", 0, help=hint)
        tops = len(self.output_blob_names()) + exposed
        if len(self.spec.top) > tops:
            hint = None if exposed else "final states need `expose_hidden: true`"
            raise self.error(f"has only {tops} top{'s' * (tops > 1)}", "top", tops, help=hint)
