"""Opens a graph's batch size.

Layers are traced on whole numbers, so the net is translated at several batch sizes. If the graphs
differ only in constants, and those follow the batch size linearly, the model can compute them.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from netrun.blob import MAX_COUNT
from netrun.compiler import Shape
from netrun.errors import NetrunError
from netrun.export.graph import Graph, Sampler, with_inner_nodes
from netrun.export.layers import FreeAxes, Request, Translation
from netrun.export.translator import Translator
from netrun.layers.recurrent import RecurrentLayer

Dimensions = list[int | str | None]

_MOST_GUESSES = 64
# Far from any size that a net is likely to have, so that no two sizes are equal by chance.
_SAMPLE = 7001


class OpenGraph(NamedTuple):
    graph: Graph
    free_axes: FreeAxes
    dimensions: dict[str, Dimensions]
    """Of the inputs and outputs: a number, the name of a free size, or None for one that varies."""


class _Irregular(NetrunError):
    def __init__(self) -> None:
        super().__init__(
            "the net cannot be exported, because a layer needs to know how many rows it gets",
            help="`--output-blob` can end the model at the layer that selects the rows",
        )


def open_graph(request: Request) -> OpenGraph:
    """Translate the net, with each input's batch size left open wherever the net allows that."""
    best = _generalize(request, {})
    candidates = _batch_axes(request)
    for name in candidates:
        if name in best.free_axes:
            continue
        others = {x: candidates[x] for x in candidates if x != name and x not in best.free_axes}
        symbol = f"{name}_batch" if best.free_axes else "batch"
        for group in itertools.islice(
            _groups(request, name, candidates[name], others), _MOST_GUESSES
        ):
            # A layer that cannot take the sizes says so with either of these.
            with suppress(NetrunError, ValueError):
                freed = {member: (axis, symbol) for member, axis in group.items()}
                best = _generalize(request, {**best.free_axes, **freed})
                break
    return best


def _batch_axes(request: Request) -> dict[str, list[int]]:
    """Return the axes on which each input may have its batch. Sequences have time before it."""
    streams = [
        node.bottoms[0].shape[1]
        for node in request.nodes()
        if isinstance(node.layer, RecurrentLayer) or node.layer.type.startswith("Temporal")
    ]

    def axes(shape: Shape) -> list[int]:
        found = [axis for axis in (1, 0) if streams and shape[axis : axis + 1] == (streams[0],)]
        return found or [0][: len(shape)]

    return {name: axes(request.net.blobs[name].shape) for name in request.inputs}


def _groups(
    request: Request, name: str, axes: Sequence[int], others: Mapping[str, Sequence[int]]
) -> Iterator[dict[str, int]]:
    """Yield the sets of input axes that might grow together: one input alone, then with others."""
    blobs = request.net.blobs
    for axis in axes:
        size = blobs[name].shape[axis]
        options = [[*(n for n in others[x] if blobs[x].shape[n] == size), None] for x in others]
        yield {name: axis}
        for choice in itertools.product(*options):
            if joined := {x: n for x, n in zip(others, choice, strict=True) if n is not None}:
                yield {name: axis, **joined}


def _generalize(request: Request, free_axes: FreeAxes) -> OpenGraph:
    # Layers refuse blobs that are too large, even as symbols.
    largest = max(blob.count for blob in request.net.blobs.values())
    first = max(3, min(_SAMPLE, MAX_COUNT // (2 * largest + 1)))

    def translate(growth: Sampler) -> Graph:
        translator = Translator(lambda number: first + 3 * number + growth(number))
        return Translation(request, free_axes, translator).run()

    graph = translate(lambda number: 0)
    steps = [translate(partial(operator.eq, number)) for number in range(len(graph.samples))]
    # One more point, which the formulas that the others give must hit.
    far = translate(lambda number: min(first // 2, 37) + number + 1) if steps else graph
    if any(other.nodes != graph.nodes for other in (*steps, far)):
        raise _Irregular
    dimensions = {
        name: [_dimension(graph, far, *sizes) for sizes in zip(shape, other, strict=True)]
        for (name, shape), other in zip(_ends(graph).items(), _ends(far).values(), strict=True)
    }
    _free_constants(graph, steps, far)
    return OpenGraph(graph, free_axes, dimensions)


def _ends(graph: Graph) -> dict[str, Shape]:
    return graph.inputs | {name: tensor.shape for name, tensor in graph.outputs.items()}


def _dimension(graph: Graph, far: Graph, size: int, far_size: int) -> int | str | None:
    symbols = {(graph.samples[symbol], far.samples[symbol]): symbol for symbol in graph.samples}
    return size if size == far_size else symbols.get((size, far_size))


def _free_constants(graph: Graph, steps: Sequence[Graph], far: Graph) -> None:
    """Replace each constant that depends on a free size by the nodes that compute it."""
    nodes = with_inner_nodes(*graph.nodes)
    new_shapes = {node.input[1] for node in nodes if node.op_type == "Reshape"}
    graph.scope = "sizes"
    sizes = [graph.op("Gather", graph.op("Shape", x), axis) for x, axis in graph.origins.values()]
    for name, far_array in list(far.constants.items()):
        arrays = [other.constants[name] for other in (graph, *steps, far)]
        if all(_equal(array, far_array) for array in arrays):
            continue
        if any(array.shape != far_array.shape for array in arrays):
            raise _Irregular
        varies = np.any([array != far_array for array in arrays], axis=0)
        if name in new_shapes and varies.sum() == 1 and far_array.all():
            graph.constants[name] = np.where(varies, -1, far_array)
        else:
            _compute(graph, far, sizes, arrays)
            graph.nodes[-1].output[0] = name
            del graph.constants[name]


def _equal(a: np.ndarray, b: np.ndarray) -> bool:
    # Weights are the same memory in each graph, and too large to compare for nothing.
    return np.may_share_memory(a, b) or np.array_equal(a, b, equal_nan=True)


def _compute(graph: Graph, far: Graph, sizes: Sequence[str], arrays: Sequence[np.ndarray]) -> None:
    """Add nodes for a constant that is linear in the free sizes, or is one over such a number."""
    is_float = arrays[0].dtype.kind == "f"
    for is_inverse in (False, True)[: 1 + (is_float and all(x.all() for x in arrays))]:
        base, *steps, target = (1 / array if is_inverse else array for array in arrays)
        slopes = [step - base for step in steps]
        offset = base - sum(map(np.multiply, slopes, graph.samples.values()))
        guess = offset + sum(map(np.multiply, slopes, far.samples.values()))
        if np.allclose(guess, target, rtol=1e-10 * is_float, atol=0):
            total = graph.constant(offset)
            for slope, size in zip(slopes, sizes, strict=True):
                if np.any(slope):
                    factor = graph.op("Cast", size, to=TensorProto.FLOAT) if is_float else size
                    total = graph.op("Add", total, graph.op("Mul", factor, slope))
            if is_inverse:
                graph.op("Reciprocal", total)
            return
    raise _Irregular
