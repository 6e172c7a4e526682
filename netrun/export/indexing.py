"""Views, sums and contractions, whose affine indexes ONNX has to spell as several operators."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

from netrun import compiler as ops
from netrun.compiler import Affine, DType, Shape, Value
from netrun.compiler.affine import Axis, Index, axes_in, covers, flatten
from netrun.compiler.primitives import Contract, Iota, Scatter, Sum
from netrun.compiler.value import node
from netrun.export.graph import Tensor

if TYPE_CHECKING:
    from netrun.export.translator import Translator


def view(graph: Translator, x: Value, index: Index, shape: Shape, fill: float) -> Tensor:
    """Pad, slice, cut each dimension into the axes that its entry names, and transpose."""
    tensor, index = _padded(graph, x, index, fill)
    if sum(len(entry.terms) for entry in index) > len(axes_in(index)):
        # A diagonal.
        index = (flatten(index, tensor.shape),)
        tensor = graph.reshape(tensor, (math.prod(tensor.shape),))
    held: list[Axis | None] = []
    for dimension, entry in reversed(list(enumerate(index))):
        tensor, own = _pick(graph, tensor, dimension, entry)
        held = [*own, *held] if own else [None, *held]
    wanted = [axis if axis in held else None for axis in map(Axis._make, enumerate(shape))]
    return _arranged(graph, tensor.name, tensor.shape, held, wanted)


def add_up(graph: Translator, x: Value, index: Index, shape: Shape) -> Tensor:
    named = axes_in(index)
    held = [axis if axis in named else None for axis in map(Axis._make, enumerate(x.shape))]
    if summed := [n for n, axis in enumerate(held) if axis is None and x.shape[n] > 1]:
        x = graph.bind(graph.op("ReduceSum", x, summed), _sizes(held), x.dtype)
    if covers(index, shape) and all(map(_is_dense, index)):
        wanted = [axis for entry in index for axis in _slowest_first(entry)]
        return _arranged(graph, graph.name_of(x), x.shape, held, wanted, shape)
    places = (_positions(entry, x.shape) for entry in index)
    tests = ((place >= 0) & (place < size) for place, size in zip(places, shape, strict=True))
    inside = functools.reduce(operator.and_, tests)
    offsets = _positions(flatten(index, shape), x.shape)
    operands = tuple(ops.where(inside, part, 0).reshape(-1) for part in (x, offsets))
    return graph.whole(node(Scatter(0), operands, (math.prod(shape),)).reshape(*shape))


def contract(graph: Translator, value: Value, bias: Tensor | None = None) -> Tensor:
    """Unfold both operands into matrices. Only a plain product can take a `bias`."""
    assert isinstance(value.primitive, Contract)
    (a, b), product = value.operands, value.primitive
    batch, rows, columns, depth = _roles(product)
    if batch:
        left = _unfolded(a, product.left, batch, rows, depth)
        name = graph.op("MatMul", left, _unfolded(b, product.right, batch, depth, columns))
    else:
        left = _unfolded(a, product.left, rows, depth)
        right = _unfolded(b, product.right, columns, depth)
        name = graph.op("Gemm", left, right, *[bias] * (bias is not None), transB=1)
    domain = [*batch, *rows, *columns]
    matrices = graph.bind(name, (*left.shape[:-1], math.prod(_sizes(columns))))
    placed = Sum(_renumbered(product.out, domain))
    return graph.whole(node(placed, (matrices.reshape(*_sizes(domain)),), value.shape))


def is_plain_product(value: Value) -> bool:
    """Whether a contraction is one matrix product whose columns are the result's last axis."""
    assert isinstance(value.primitive, Contract)
    batch, _, columns, _ = _roles(value.primitive)
    out = value.primitive.out
    in_order = axes_in(out[-1:]) == columns and all(len(entry.terms) < 2 for entry in out)
    return not batch and in_order and covers(out, value.shape) and all(map(_is_dense, out))


def _roles(product: Contract) -> tuple[list[Axis], ...]:
    """Return the axes of the batch, the rows, the columns and the depth."""
    left, right, out = (set(axes_in(x)) for x in (product.left, product.right, product.out))
    roles = (out & left & right, out - right, out & right - left, (left | right) - out)
    return tuple(map(sorted, roles))


def _unfolded(x: Value, index: Index, *groups: list[Axis]) -> Value:
    domain = [axis for group in groups for axis in group]
    elements = ops.view(x, _renumbered(index, domain), _sizes(domain))
    return elements.reshape(*(math.prod(_sizes(group)) for group in groups))


def _renumbered(index: Index, domain: Sequence[Axis]) -> Index:
    new = dict(zip(domain, ops.axes(*_sizes(domain)), strict=True))
    return tuple(entry.substitute(new) for entry in index)


def _padded(graph: Translator, x: Value, index: Index, fill: float) -> tuple[Tensor, Index]:
    before = [max(0, -entry.lowest) for entry in index]
    after = [max(0, entry.highest + 1 - n) for entry, n in zip(index, x.shape, strict=True)]
    if not any(before + after):
        return graph.whole(x), index
    name = graph.op("Pad", x, before + after, ops.full((), fill, x.dtype))
    shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
    return Tensor(name, shape), tuple(map(operator.add, index, before))


def _pick(graph: Translator, x: Tensor, dimension: int, entry: Affine) -> tuple[Tensor, list[Axis]]:
    """Keep what `entry` names along a dimension. Also return the axes that run over it now."""
    own = _slowest_first(entry)
    count = math.prod(_sizes(own))
    shape = (*x.shape[:dimension], count, *x.shape[dimension + 1 :])
    step = entry.terms[0][1] if len(own) == 1 else 1
    if len(own) > 1 and not _is_dense(entry):
        own = entry.axes
        positions = _positions(_renumbered((entry,), own)[0], _sizes(own)).reshape(count)
        return Tensor(graph.op("Gather", x, positions, axis=dimension), shape), own
    if shape == x.shape and step == 1:
        return x, own
    end = entry.offset + count * step
    # To ONNX, a small negative end counts from the back.
    bounds = ([entry.offset], [end if end >= 0 else -(2**62)], [dimension], [step])
    return Tensor(graph.op("Slice", x, *bounds), shape), own


def _arranged(
    graph: Translator,
    name: str,
    shape: Shape,
    held: Sequence[Axis | None],
    wanted: Sequence[Axis | None],
    final: Shape | None = None,
) -> Tensor:
    """Put a tensor's axes, where None is a size of 1, in the order `wanted`. Then reshape it."""
    tensor = Tensor(name, shape)
    if list(filter(None, held)) != list(filter(None, wanted)):
        units = [n for n, axis in enumerate(held) if axis is None]
        order = [held.index(axis) if axis else units.pop(0) for axis in wanted if axis or units]
        order += units
        moved = graph.op("Transpose", graph.reshape(tensor, _sizes(held)), perm=order)
        tensor = Tensor(moved, _sizes([held[n] for n in order]))
    return graph.reshape(tensor, _sizes(wanted) if final is None else final)


def _positions(entry: Affine, shape: Shape) -> Value:
    return node(Iota(entry), (), shape, DType.INT)


def _slowest_first(entry: Affine) -> list[Axis]:
    return sorted(entry.axes, key=entry.coefficient, reverse=True)


def _is_dense(entry: Affine) -> bool:
    """Whether the entry counts upwards without a gap, as a reshape does."""
    own = _slowest_first(entry)
    return entry == flatten([Affine.of(axis) for axis in own], _sizes(own)) + entry.offset


def _sizes(axes: Sequence[Axis | None]) -> Shape:
    return tuple(axis.extent if axis else 1 for axis in axes)
