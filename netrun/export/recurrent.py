"""LSTM, GRU and RNN as the ONNX operators of those names.

Those cannot start a stream anew after its first step, as a `cont` of 0 does. So the model looks at
`cont`, and takes the translated primitives, a Scan, for a batch in which that happens.
"""

from __future__ import annotations

from collections.abc import Sequence

from netrun import compiler as ops
from netrun.compiler import Value
from netrun.export.rules import Use, rule
from netrun.export.translator import Translator
from netrun.layers.recurrent import RecurrentLayer

# Where netrun keeps each of ONNX's gates: i, o, f, g for an LSTM, and z, r, n for a GRU.
_GATES = {"LSTM": (0, 2, 1, 3), "GRU": (1, 0, 2), "RNN": (0,)}


@rule(*_GATES)
def _recurrent(graph: Translator, use: Use) -> Sequence[Value]:
    cont = use.bottoms[1]
    if cont.shape[0] == 1:
        return _in_one_operator(graph, use)
    # What depends on the weights alone stays outside the branches, where it is folded.
    params = [graph.bind(*graph.whole(param)) for param in _params(use)]
    with graph.subgraph() as inner:
        unbroken = inner.returning(_in_one_operator(graph, use, params))
    with graph.subgraph() as inner:
        general = inner.returning(use.results)
    restarts = ops.reduce_sum(abs(ops.narrow(cont, 0, 1, cont.shape[0] - 1) - 1))
    branches = {"then_branch": unbroken, "else_branch": general}
    names = graph.ops(len(use.results), "If", ops.equal(restarts, 0), **branches)
    return [graph.bind(name, x.shape) for name, x in zip(names, use.results, strict=True)]


def _params(use: Use) -> list[Value]:
    """Return ONNX's W, R and B. A static input counts as more features of x."""
    assert isinstance(use.layer, RecurrentLayer)
    size, has_static = use.layer.num_output, use.layer.has_static_input
    from_x, bias, *rest = use.weights
    from_x = ops.concat([from_x, *rest[:has_static]], 1)

    def reordered(x: Value) -> Value:
        gates = [ops.narrow(x, 0, gate * size, size) for gate in _GATES[use.layer.type]]
        return ops.concat(gates, 0).reshape(1, *x.shape)

    biases = ops.concat([reordered(bias), ops.full((1, *bias.shape), 0)], 1)
    return [reordered(from_x), reordered(rest[has_static]), biases]


def _in_one_operator(graph: Translator, use: Use, params: Sequence[Value] = ()) -> list[Value]:
    layer, (x, cont, *others) = use.layer, use.bottoms
    assert isinstance(layer, RecurrentLayer)
    (steps, streams), size = cont.shape, layer.num_output
    x = x.reshape(steps, streams, -1)
    if layer.has_static_input:
        static = others.pop(0).reshape(streams, -1)
        x = ops.concat([x, ops.broadcast(static, (steps, *static.shape))], 2)
    goes_on = ops.narrow(cont, 0, 0, 1).reshape(1, streams, 1)
    initial = [state * goes_on for state in others or use.states]
    settings = {"linear_before_reset": 1} if layer.type == "GRU" else {}
    operands = (x, *(params or _params(use)), "", *initial)
    every, *last = graph.ops(1 + len(initial), layer.type, *operands, hidden_size=size, **settings)
    y = graph.bind(every, (steps, 1, streams, size)).reshape(steps, streams, size)
    if layer.type == "RNN":
        w, bias = use.weights[-2:]
        t, n, k, c = ops.axes(steps, streams, size, size)
        y = ops.tanh(ops.contract(y.at(t, n, c), w.at(k, c), (t, n, k)) + bias)
    return [y, *(graph.bind(name, (1, streams, size)) for name in last)]
