"""Estimates what taking nests through their data in chunks saves, in cycles."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping

from netrun.backends.cpu.memory_cost import LEVELS, price
from netrun.backends.cpu.relayout import Layouts
from netrun.compiler.affine import Axis, axes_in, positions
from netrun.compiler.nest import Buffer, Nest

RUN_FLOATS = 96
"""Starting on another stretch of memory costs as much as reading so many floats."""
IDLE_COLUMNS = 4
"""Starting on a product's weights costs as much as using them so many times."""
MEETING_CYCLES = 1500
CALL_CYCLES = 60


class Member:
    """A nest, with the axis along which it would be cut."""

    def __init__(self, nest: Nest, axis: Axis, layouts: Layouts, lanes: int) -> None:
        self.nest, self.axis = nest, axis
        self.strides: dict[Buffer, int] = {}
        """For each buffer that is cut, how many floats lie together for one position."""
        for access in nest.accesses:
            if access.buffer not in self.strides and axis in axes_in(access.index):
                linear, cut, block = layouts[access.buffer].locate(access, lanes)
                stride = abs(linear.coefficient(axis)) + cut.coefficient(axis) * block // lanes
                self.strides[access.buffer] = max(stride, 1)
        self.floats = sum(buffer.size for buffer in self.strides)
        is_product = "dot" in nest.totals
        each = 0.5 if is_product else len(nest.accesses) + 0.4 * len(nest.terms)
        self.cycles = positions(nest.axes) / lanes * each
        shared = (set(nest.axes).difference(axes_in(load.index)) for load in nest.loads)
        self.columns = min(
            (positions(others) for others in shared if is_product and axis in others),
            default=math.inf,
        )
        """How often each weight is used."""
        uncut = (buffer.size for buffer in nest.reads if buffer not in self.strides)
        self.rereading = sum(size * price(size, LEVELS[1:]) for size in uncut)
        """What each chunk spends on what all chunks read, if that does not stay in cache."""

    def overhead(self, count: int, threads: int, local: Collection[Buffer]) -> float:
        rows = self.axis.extent // count
        idle = math.ceil(count / threads) * threads / count - 1 + 0.1 * (threads - 1) / count
        restarts = sum(
            buffer.size * (0.1 + price(buffer.size)) * RUN_FLOATS / (stride * rows)
            for buffer, stride in self.strides.items()
            if buffer not in local
        )
        thin = IDLE_COLUMNS * (count - 1) / self.columns
        repeated = self.rereading * (count - 1) + CALL_CYCLES * count
        return self.cycles * (idle + thin) + restarts + repeated


def saving(
    members: Mapping[Nest, Member], local: Collection[Buffer], count: int, threads: int
) -> float:
    touches = Counter(buffer for member in members.values() for buffer in member.strides)
    largest = max(member.floats for member in members.values())
    gain = price(largest) - price(largest / count)
    # A local buffer is also never fetched for its first write, nor written back.
    spared = sum(b.size * (n - 1 + 2 * (b in local)) for b, n in touches.items())
    overhead = sum(member.overhead(count, threads, local) for member in members.values())
    return spared * gain + MEETING_CYCLES * threads * (len(members) - 1) - overhead
