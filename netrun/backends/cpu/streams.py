"""Finds recurrences whose streams are independent, so that threads need not meet at every step.

Each thread then takes some rows of the batch through all steps. No sum is split by this, so the
results do not depend on how many threads there are.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from netrun.backends.cpu.kernel import Share
from netrun.backends.cpu.layout import Layout, round_up
from netrun.compiler.affine import Affine, Axis, axes_in
from netrun.compiler.nest import TIME, Access, Buffer, Nest, Recurrence

FEWEST_ROWS = 4
"""With fewer, a product is limited by loading its weights."""
# Every thread reads all the weights. They must fit its cache, or else each serve many rows.
MOST_WEIGHTS = 200 * 1024
MANY_ROWS = 16


def share_streams(nests: Sequence[Nest], lanes: int, threads: int) -> dict[Nest, Share]:
    shares: dict[Nest, Share] = {}
    for stage, group in itertools.groupby(nests, lambda nest: nest.stage):
        body = list(group)
        if isinstance(stage, Recurrence) and (batch := _batch_axes(body)) is not None:
            accesses = [access for nest in body for access in nest.accesses]
            fixed = {a.buffer for a in accesses if all(x.number != TIME for x in axes_in(a.index))}
            weights = sum(b.size for b in fixed.difference(*(nest.writes for nest in body)))
            streams = batch[body[0]].extent
            unit = lanes if any(nest.lane == axis for nest, axis in batch.items()) else 1
            rows = round_up(max(FEWEST_ROWS, math.ceil(streams / threads)), unit)
            if rows < streams and (weights <= MOST_WEIGHTS or rows >= MANY_ROWS):
                shares.update((nest, Share(axis, rows)) for nest, axis in batch.items())
    return shares


def _batch_axes(body: Sequence[Nest]) -> dict[Nest, Axis] | None:
    """Return an axis of each nest, such that no position of it touches what another writes."""
    written = {buffer for nest in body for buffer in nest.writes}
    dimensions: dict[Buffer, Layout] = {}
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


def _dimension(access: Access, axis: Axis) -> Layout | None:
    """Return the dimension that `axis` runs over on its own, by its size and stride."""
    for number, (entry, size) in enumerate(zip(access.index, access.shape, strict=True)):
        if entry == Affine.of(axis) and size == axis.extent:
            return Layout(size, math.prod(access.shape[number + 1 :]))
    return None
