"""Recognises the contractions that cuDNN or cuBLASLt should do, and readies their operands."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from netrun.compiler.affine import (
    Affine,
    Axis,
    Index,
    Shape,
    axes_in,
    covers,
    fits,
    flatten,
    positions,
)
from netrun.compiler.nest import TIME, Access, Buffer, Nest, Recurrence, Store, Term, copy_nest
from netrun.compiler.primitives import DType

FEWEST_PRODUCTS = 8e6
"""Below this a generated kernel should win, since it also does the work that follows."""
FEWEST_IN_A_STEP = 32e6
"""The same in a recurrence, where every launch is repeated."""
LEAST_REUSE = 8
"""A thinner product, such as a depthwise convolution, is limited by memory in any kernel."""
LARGEST_COPY = 2**28


class Convolution(NamedTuple):
    """Shapes are Caffe's, but in memory the channels come last."""

    signal: Shape
    filter: Shape
    response: Shape
    stride: Shape
    dilation: Shape
    pad: Shape
    roles: tuple[str, ...]
    """Which of the three shapes each factor has, and which the result."""


class Matrix(NamedTuple):
    """A batch of matrices in column-major order, as they lie before any transposition."""

    rows: int
    columns: int
    leading: int
    batch_stride: int
    transposed: bool


class MatrixProduct(NamedTuple):
    matrices: tuple[Matrix, ...]
    """The two factors and the result."""
    batch: int


@dataclass(frozen=True, eq=False)
class LibraryNest(Nest):
    """A bare contraction. It remains a nest, for which code can be generated if all plans fail."""

    call: Convolution | MatrixProduct = field(kw_only=True)

    @staticmethod
    def of(nest: Nest, call: Convolution | MatrixProduct) -> LibraryNest:
        parts = nest.axes, nest.terms, nest.stores, nest.reduced, nest.accumulates, nest.stage
        return LibraryNest(*parts, call=call)


class _Groups(NamedTuple):
    batch: list[Axis]
    rows: list[Axis]
    columns: list[Axis]
    depth: list[Axis]


def is_large(left: Index, right: Index, out: Index, is_repeated: bool = False) -> bool:
    least = FEWEST_IN_A_STEP if is_repeated else FEWEST_PRODUCTS
    if (groups := _groups(left, right, out)) is None:
        return False
    batch, rows, columns, depth = map(positions, groups)
    return batch * rows * columns * depth >= least and min(rows, columns, depth) >= LEAST_REUSE


def as_convolution(nest: Nest) -> Nest:
    if _suits_a_library(nest):
        for roles in itertools.permutations(("signal", "filter", "response")):
            parts = dict(zip(roles, nest.accesses, strict=True))
            if window := _window(parts["signal"], parts["filter"], parts["response"]):
                shapes = (parts[role].shape for role in Convolution._fields[:3])
                return LibraryNest.of(nest, Convolution._make((*shapes, *window, roles)))
    return nest


def as_matrix_product(nest: Nest) -> Iterator[Nest]:
    """Yield the nest as a product of matrices, with copies of the operands that are none."""
    if isinstance(nest, LibraryNest) or not _suits_a_library(nest):
        yield nest
        return
    left, right, out = nest.accesses
    found = _groups(left.index, right.index, out.index)
    assert found is not None
    if _stride(out, found.columns) < _stride(out, found.rows):
        left, right = right, left
        found = found._replace(rows=found.columns, columns=found.rows)
    # Within a group, the axes go in the order that spares the largest array a copy.
    largest = sorted(nest.accesses, key=lambda access: -access.buffer.size)
    batch, rows, columns, depth = (_in_memory_order(group, largest) for group in found)
    sides = [(batch, rows, depth), (batch, depth, columns), (batch, rows, columns)]

    operands = [left, right, out]
    fit = [_matrix(access, *side) is not None for access, side in zip(operands, sides, strict=True)]
    fit[2] = fit[2] and not nest.accumulates and _stride(out, rows) == 1
    sizes = [
        positions(itertools.chain(*side)) for side, ok in zip(sides, fit, strict=True) if not ok
    ]
    if sizes and (isinstance(nest.stage, Recurrence) or max(sizes) > LARGEST_COPY):
        yield nest
        return

    dense = [x if ok else _dense(*side) for x, side, ok in zip(operands, sides, fit, strict=True)]
    yield from (copy_nest(operands[n], dense[n]) for n in (0, 1) if not fit[n])
    matrices = [_matrix(access, *side) for access, side in zip(dense, sides, strict=True)]
    terms = (*(Term(x, (), x.buffer.dtype) for x in dense[:2]), nest.terms[-1])
    product = replace(nest, terms=terms, stores=(Store(dense[2], 2),), accumulates=False)
    yield LibraryNest.of(product, MatrixProduct(tuple(filter(None, matrices)), positions(batch)))
    if not fit[2]:
        yield replace(copy_nest(dense[2], out), accumulates=nest.accumulates)


def _suits_a_library(nest: Nest) -> bool:
    is_bare = nest.totals == ["dot"] and len(nest.loads) == 2 and len(nest.terms) == 3
    if not is_bare:
        return False
    left, right, out = (access.index for access in nest.accesses[:3])
    return is_large(left, right, out, is_repeated=isinstance(nest.stage, Recurrence))


def _groups(*indexes: Index) -> _Groups | None:
    """Sort the axes by the arrays that have them. Each must be in at least two."""
    left, right, out = ({a for a in axes_in(index) if a.number != TIME} for index in indexes)
    batch = left & right & out
    groups = [batch, left & out - batch, right & out - batch, left & right - batch]
    is_complete = set().union(*groups) == left | right | out
    return _Groups(*map(sorted, groups)) if is_complete else None


def _window(signal: Access, filter_: Access, response: Access) -> tuple[Shape, ...] | None:
    """Return the stride, dilation and padding with which these are a convolution, if they are."""
    if not 3 <= len(signal.shape) == len(filter_.shape) == len(response.shape) <= 5:
        return None
    (batch, plane, *places), (own_plane, channel, *taps) = response.index, filter_.index
    width = filter_.shape[0] * filter_.shape[1] // signal.shape[1]
    group = Affine(tuple((axis, 1) for axis, scale in plane.terms if scale == width))
    singles = [batch, group, plane - group * width, channel, *places, *taps]
    is_plain = (
        all([scale for _, scale in entry.terms] in ([], [1]) for entry in singles)
        and sum(len(entry.terms) for entry in singles) == len(axes_in(singles))
        and covers(response.index, response.shape)
        and covers(filter_.index, filter_.shape)
        and own_plane == plane
        and signal.index[:2] == (batch, group * filter_.shape[1] + channel)
        and covers(signal.index[:2], signal.shape[:2])
    )
    if not is_plain:
        return None
    window = []
    for entry, place, tap, size in zip(
        signal.index[2:], places, taps, signal.shape[2:], strict=True
    ):
        pad, dilation = -entry.offset, _scale(entry, tap) or 1
        slack = size + 2 * pad - dilation * tap.highest - 1
        stride = _scale(entry, place) or slack + 1
        is_whole = min(stride, dilation, pad + 1) > 0 and slack // stride == place.highest
        if not is_whole or entry != place * stride + tap * dilation - pad:
            return None
        window.append((stride, dilation, pad))
    return tuple(zip(*window, strict=True))


def _scale(entry: Affine, variable: Affine) -> int:
    return sum(map(entry.coefficient, variable.axes))


def _matrix(
    access: Access, batch: Sequence[Axis], rows: Sequence[Axis], columns: Sequence[Axis]
) -> Matrix | None:
    offset = flatten(access.index, access.shape)
    for group in (batch, rows, columns):
        for outer, inner in itertools.pairwise(group):
            if offset.coefficient(outer) != offset.coefficient(inner) * inner.extent:
                return None
    batch_stride = _stride(access, batch)
    for first, second in ((rows, columns), (columns, rows)):
        leading = _stride(access, second)
        is_matrix = (
            _stride(access, first) == 1 and leading >= positions(first) and batch_stride >= 0
        )
        if is_matrix and fits(access.index, access.shape):
            return Matrix(
                positions(first), positions(second), leading, batch_stride, first is columns
            )
    return None


def _dense(batch: Sequence[Axis], rows: Sequence[Axis], columns: Sequence[Axis]) -> Access:
    order = [*batch, *columns, *rows]
    buffer = Buffer(tuple(axis.extent for axis in order), DType.FLOAT)
    return Access.to(buffer, tuple(map(Affine.of, order)))


def _in_memory_order(group: list[Axis], accesses: Sequence[Access]) -> list[Axis]:
    guide = next(x for x in accesses if set(group) <= set(axes_in(x.index)))
    return sorted(group, key=flatten(guide.index, guide.shape).coefficient, reverse=True)


def _stride(access: Access, group: Sequence[Axis]) -> int:
    return min(map(flatten(access.index, access.shape).coefficient, group), default=0)
