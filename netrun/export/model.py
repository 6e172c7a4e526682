"""Makes a tidy ONNX model of a graph: constants folded, and tensors named as their blobs."""

from __future__ import annotations

from importlib.metadata import version

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from netrun.errors import NetrunError
from netrun.export.graph import OPSET, Graph, names_read, needed, with_inner_nodes
from netrun.export.sizes import OpenGraph
from netrun.formats.wire import MAX_MESSAGE_BYTES

# The oldest version of the format that has this set of operators, so that old runtimes load it.
_IR_VERSION = 8
# Folding may add this many numbers, as a detector's prior boxes need.
_MOST_GROWTH = 2**20


def assemble(opened: OpenGraph, name: str) -> ModelProto:
    graph = opened.graph
    graph.scope = "outputs"
    constants = {name: _narrowed(array) for name, array in graph.constants.items()}
    results = [tensor.name for tensor in graph.outputs.values()]
    graph.nodes = [x for x in needed(graph.nodes, results) if not _fold(x, constants)]
    _rename(graph)
    read = dict.fromkeys(name for node in graph.nodes for name in names_read(node))
    stored = {name: constants[name] for name in read if name in constants}
    _refuse_if_too_large(sum(x.nbytes + 2 * len(name) + 64 for name, x in stored.items()), graph)
    inputs, outputs = (
        [helper.make_tensor_value_info(x, TensorProto.FLOAT, opened.dimensions[x]) for x in names]
        for names in (graph.inputs, graph.outputs)
    )
    model = helper.make_model(
        helper.make_graph(graph.nodes, name or "net", inputs, outputs),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="netrun",
        producer_version=version("netrun-caffe"),
    )
    # One at a time, since the helpers would copy all the weights twice more.
    for label, array in stored.items():
        model.graph.initializer.append(numpy_helper.from_array(array, label))
    return model


def _narrowed(array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        kind = {"f": "float32", "i": "int64"}.get(array.dtype.kind, array.dtype)
        return array.astype(kind, copy=False)


def _fold(node: NodeProto, constants: dict[str, np.ndarray]) -> bool:
    """If the node reads only constants, add its results to them. Say whether that was done."""
    if not constants.keys() >= set(names_read(node)):
        return False
    given = {name: constants[name] for name in node.input}
    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(node, opsets={"": OPSET}).run(None, given)
    arrays = [_narrowed(np.asarray(result)) for result in results]
    if sum(x.size for x in arrays) > sum(x.size for x in given.values()) + _MOST_GROWTH:
        return False
    constants.update(zip(node.output, arrays, strict=True))
    return True


def _rename(graph: Graph) -> None:
    made = {name for node in graph.nodes for name in node.output}
    names: dict[str, str] = {}
    for blob, (tensor, _) in graph.outputs.items():
        is_own = tensor in made and tensor not in names
        names[tensor if is_own else graph.op("Identity", tensor)] = blob
    taken = {*graph.inputs, *graph.outputs}
    names = {x: blob for x, blob in graph.labels.items() if x in made and blob not in taken} | names
    for node in with_inner_nodes(*graph.nodes):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]


def _refuse_if_too_large(weights: int, graph: Graph) -> None:
    size = weights + sum(node.ByteSize() + 8 for node in graph.nodes)
    if size > MAX_MESSAGE_BYTES:
        raise NetrunError(
            f"the model would take {size / 2**30:.1f} GB, and an ONNX file holds at most 2 GB",
            help="`--output-blob` can end the model at an earlier layer",
        )
