"""Cuts long sums into parts that fit in cache and can run side by side.

The parts depend on the shapes alone and are added in a fixed order, so the result is the same
on any number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from netrun.backends.cpu.layout import Layout
from netrun.backends.cpu.relayout import Layouts
from netrun.compiler.affine import Affine, Axis, axes, axes_in, positions
from netrun.compiler.nest import Access, Buffer, Nest, Recurrence, Store, Term, Total
from netrun.memory import round_up

PART_FLOATS = 64 * 1024
"""How much one part may read: half of a small L2 cache."""
SHORTEST_PRODUCT = 512
"""The fewest terms that repay a tile for starting and storing its accumulators."""


def split_sum(nest: Nest, layouts: Layouts, lanes: int) -> Iterator[Nest]:
    """Yield `nest`, or nests for its parts and one that adds those up."""
    splittable = nest.totals in (["sum"], ["dot"]) and nest.reduced and not nest.accumulates
    if not splittable or isinstance(nest.stage, Recurrence):
        yield nest
        return
    (store,) = nest.stores
    target = store.access.buffer
    axis = min(nest.reduced, key=lambda a: (a == nest.lane and a.extent <= lanes, a.number))
    parts = _part_count(nest, axis)
    length = _part_length(axis.extent, max(parts, 1), lanes if axis == nest.lane else 1)
    if length >= axis.extent:
        yield nest
        return

    whole, rest = divmod(axis.extent, length)
    partial = Buffer((whole + bool(rest), *target.shape), target.dtype)
    layouts[partial] = layouts[target]
    part = Affine.of(Axis(max(nest.axes).number + 1, whole))
    for number, size in ((part, length), (Affine((), whole), rest)):
        if size:
            index = (number, *store.access.index)
            piece = _part(nest, axis, number * length, size, index, partial)
            is_too_long = not rest and positions(piece.reduced) > 4 * SHORTEST_PRODUCT
            if is_too_long and piece.totals == ["dot"]:
                yield from split_sum(piece, layouts, lanes)
            else:
                yield piece
    yield _sum_of_parts(partial, target, layouts[target], lanes)


def _part_length(extent: int, parts: int, unit: int) -> int:
    """Prefer parts that are all alike: they are one kernel, and can join a region."""
    length = round_up(math.ceil(extent / parts), unit)
    return next((n for n in range(length, 2 * length, unit) if extent % n == 0), length)


def _part_count(nest: Nest, axis: Axis) -> int:
    read = sum(load.buffer.size for load in nest.loads if axis in axes_in(load.index))
    # The partial sums must stay small beside the data, or writing them is the greater cost.
    most = read // (4 * nest.stores[0].access.buffer.size)
    if nest.totals == ["sum"]:
        # By its axes alone, so that sums over the same data are cut alike and can be fused.
        return min(positions(nest.reduced) // 64, math.ceil(positions(nest.axes) / PART_FLOATS))
    depth = positions(nest.reduced)
    # Many small products, as in Winograd's method, gain more from a region than from their length.
    shared = set(nest.axes).intersection(*(axes_in(load.index) for load in nest.loads))
    shortest = SHORTEST_PRODUCT // (4 if positions(shared - nest.reduced) > 4 else 1)
    shortest *= 2 if nest.lane in nest.reduced else 1
    return min(most, math.ceil(read / PART_FLOATS), depth // shortest)


def _part(
    nest: Nest, axis: Axis, start: Affine, size: int, index: tuple[Affine, ...], partial: Buffer
) -> Nest:
    within = Axis(axis.number, size)
    moved = nest.substitute({axis: start + Affine.of(within)})
    return replace(
        moved,
        stores=(moved.stores[0]._replace(access=Access.to(partial, index)),),
        reduced=moved.reduced.difference(start.axes),
        lane=nest.lane if nest.lane != axis else within if size > 1 else None,
    )


def _sum_of_parts(partial: Buffer, target: Buffer, layout: Layout, lanes: int) -> Nest:
    *index, part = axes(*target.shape, partial.shape[0])
    terms = (
        Term(Access.to(partial, (part, *index)), (), target.dtype),
        Term(Total("sum"), (0,), target.dtype),
    )
    store = Store(Access.to(target, tuple(index)), 1)
    lane = next(filter(layout.locate(store.access, lanes).is_contiguous, axes_in(index)), None)
    return Nest(tuple(axes_in(index, [part])), terms, (store,), frozenset(part.axes), lane=lane)
