"""Finds the independent streams of a recurrence: the rows of its batch."""

from __future__ import annotations

import math
from collections.abc import Sequence

from netrun.compiler.affine import Affine, Axis, axes_in
from netrun.compiler.nest import TIME, Access, Buffer, Nest


def weight_count(body: Sequence[Nest]) -> int:
    """Return how many elements every step reads again."""
    accesses = [access for nest in body for access in nest.accesses]
    fixed = {a.buffer for a in accesses if all(x.number != TIME for x in axes_in(a.index))}
    return sum(buffer.size for buffer in fixed.difference(*(nest.writes for nest in body)))


def stream_axes(body: Sequence[Nest]) -> dict[Nest, Axis] | None:
    """Return an axis of each nest, such that no position of it touches what another writes."""
    written = {buffer for nest in body for buffer in nest.writes}
    dimensions: dict[Buffer, tuple[int, int]] = {}
    batch = {}
    for nest in body:
        shared = [access for access in nest.accesses if access.buffer in written]
        for axis in sorted(set(nest.axes) - nest.reduced - nest.serial):
            found = [_dimension(access, axis) for access in shared]
            if None not in found:
                break
        else:
            return None
        for access, dimension in zip(shared, found, strict=True):
            if dimension is None or dimensions.setdefault(access.buffer, dimension) != dimension:
                return None
        batch[nest] = axis
    return batch if len({axis.extent for axis in batch.values()}) == 1 else None


def _dimension(access: Access, axis: Axis) -> tuple[int, int] | None:
    """Return the dimension that `axis` runs over on its own, by its size and stride."""
    for number, (entry, size) in enumerate(zip(access.index, access.shape, strict=True)):
        if entry == Affine.of(axis) and size == axis.extent:
            return size, math.prod(access.shape[number + 1 :])
    return None
