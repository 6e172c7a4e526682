"""Chooses a kernel's register tile, the order of its loops, and how it is cut into tasks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from netrun.backends.cpu.kernel import Address, Kernel
from netrun.backends.cpu.layout import Location
from netrun.backends.cpu.target import Target
from netrun.compiler.affine import Affine, Axis
from netrun.compiler.nest import TIME
from netrun.compiler.primitives import Map
from netrun.compiler.scalar_ops import SCALAR_OPS
from netrun.memory import round_up

TASK_CYCLES = 1500
"""The least work that is worth claiming as a task."""
PARALLEL_CYCLES = 12_000
"""The least work that is worth sharing between threads."""
ENOUGH_TASKS = 256
CACHES = ((32 * 1024, 32), (512 * 1024, 12))
"""Bytes that L1 and L2 can be relied on to hold, and bytes a cycle that refill them."""
DISTANT_BYTES, SHARED_BYTES = 512 * 1024, 128 * 1024
"""From what size on an operand is prefetched: in a chunk, and where other cores may hold it."""
UNCACHED_BYTES, FETCH_CYCLES = 1024 * 1024, 60
MAX_UNROLL, MOST_TAPS = 9, 5

Spans = Mapping[Axis, int]
"""How many positions of each axis something covers. Axes that are absent count as one."""


class Loop(NamedTuple):
    axis: Axis
    step: int


class Turns(NamedTuple):
    """How often the body of the innermost reduction loop runs."""

    in_a_task: int
    in_a_row: int


@dataclass(frozen=True)
class Schedule:
    """Loops, outermost first. Each cuts the range that those before it left of its axis.

    What remains of the ranges inside the last loop is the tile, which is unrolled.
    """

    extents: dict[Axis, int]
    tasks: list[Loop]
    """Each combination of their iterations is a task, which any thread may take."""
    outer: list[Loop]
    reduction: list[Loop]
    """The accumulators of the tile stay in registers throughout these."""
    distant: list[Address]
    """The loads of a contraction that are too large to stay in cache, and so are prefetched."""

    @property
    def task_count(self) -> int:
        return math.prod(math.ceil(self.extents[axis] / step) for axis, step in self.tasks)

    @property
    def turns(self) -> Turns:
        steps = dict([*self.tasks, *self.outer, *self.reduction])
        counts = {axis: math.ceil(self.extents[axis] / step) for axis, step in steps.items()}
        in_a_row = counts[self.reduction[-1].axis] if self.reduction else 1
        return Turns(math.prod(counts.values()) // self.task_count, in_a_row)


def make_schedule(kernel: Kernel, target: Target) -> Schedule:
    return _Scheduler(kernel, target).schedule()


class _Scheduler:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.lanes, self.registers = kernel, target.lanes, target.registers
        self.extents = {axis: axis.extent for axis in kernel.axes}
        self.units = dict.fromkeys(kernel.axes, 1)
        """How many positions of each axis one vector covers."""
        if kernel.lane is not None:
            self.units[kernel.lane] = self.lanes
            if not kernel.needs_masks:
                self.extents[kernel.lane] = round_up(kernel.lane.extent, self.lanes)
        self.whole = dict(self.extents)
        """The extents for all tasks together. `extents` are those that one share has to cover."""
        if kernel.share is not None:
            self.extents[kernel.share.axis] = kernel.share.rows
        self.free = [axis for axis in kernel.axes if axis not in kernel.reduced]
        # With only the innermost of these in a tile, its size does not change the order in which
        # overlapping stores add up. Sizes follow the chunks, and so the number of threads.
        self.serial = sorted(kernel.serial, key=lambda a: -a.extent)
        if self.serial:
            innermost = max(self.serial, key=lambda a: (a == kernel.lane, a.extent, a.number))
            self.serial.append(self.serial.pop(self.serial.index(innermost)))
        self.tileable = [axis for axis in self.free if axis not in self.serial[:-1]]

    def schedule(self) -> Schedule:
        kernel = self.kernel
        tile = self._product_tile() if kernel.factors else self._plain_tile()
        steps = {axis: tile.get(axis, 1) * self.units[axis] for axis in kernel.axes}
        looped = [axis for axis in kernel.axes if steps[axis] < self.extents[axis]]
        whole = steps | {axis: self.extents[axis] for axis in kernel.reduced}
        order = self._loop_order([axis for axis in looped if axis in self.free], whole)
        reduction = [axis for axis in looped if axis in kernel.reduced]
        if not kernel.factors:
            reduction.sort(key=self._first_stride, reverse=True)
        tasks, outer = self._cut_into_tasks([Loop(axis, steps[axis]) for axis in order])
        distant = list(filter(self._is_distant, kernel.loads)) if kernel.factors else []
        return Schedule(self.whole, tasks, outer, [Loop(a, steps[a]) for a in reduction], distant)

    def _is_distant(self, load: Address) -> bool:
        new_each_step = any(axis.number == TIME for axis in load.location.linear.axes)
        least = DISTANT_BYTES if self.kernel.is_chunk else SHARED_BYTES
        return new_each_step or self._bytes(load, self.whole) > least

    def _count(self, axis: Axis, step: int | None = None) -> int:
        return math.ceil(self.extents[axis] / (step or self.units[axis]))

    def _product_tile(self) -> dict[Axis, int]:
        """Return the block of results to keep in registers while a contraction sums."""
        return min(self._product_tiles(), key=self._product_cycles)

    def _product_tiles(self) -> Iterator[dict[Axis, int]]:
        yield {}
        most = self.registers - 2
        for axis in self.tileable:
            yield from ({axis: size} for size in self._tile_sizes(axis, most))
        for first, second in itertools.combinations(self.tileable, 2):
            for rows in self._tile_sizes(first, most // 2):
                for columns in self._tile_sizes(second, most // rows):
                    tile = {first: rows, second: columns}
                    held = min(_distinct(factor, tile) for factor in self.kernel.factors)
                    if rows * columns + held + 1 <= self.registers:
                        yield tile
        if self.kernel.reduced and (tap := self._sliding_tap()):
            for axis in self.tileable:
                sizes = self._tile_sizes(axis, most - 2 * tap.extent + 2)
                yield from ({axis: size, tap: tap.extent} for size in sizes)

    def _sliding_tap(self) -> Axis | None:
        """Return the innermost summed axis, if unrolling it would let results share their loads."""
        kernel = self.kernel
        tap = [axis for axis in kernel.axes if axis in kernel.reduced][-1]
        is_depthwise = all(factor.location.mentions(kernel.lane) for factor in kernel.factors)
        return tap if is_depthwise and tap != kernel.lane and tap.extent <= MOST_TAPS else None

    def _tile_sizes(self, axis: Axis, most: int) -> list[int]:
        count = self._count(axis)
        return [n for n in range(2, min(count, most) + 1) if n <= 14 or count % n == 0]

    def _product_cycles(self, tile: dict[Axis, int]) -> float:
        """Estimate a contraction's time, for two multiply-adds and two loads a cycle."""
        kernel = self.kernel
        taps = math.prod(tile.get(axis, 1) for axis in kernel.reduced)
        depth = math.prod(map(self._count, kernel.reduced)) // taps
        others = math.prod(self._count(axis) for axis in self.free if axis not in tile)
        pieces = [_pieces(self._count(axis), size) for axis, size in tile.items()]
        total = 0.0
        for combination in itertools.product(*pieces):
            sizes = {axis: size for axis, (size, _) in zip(tile, combination, strict=True)}
            spans = {axis: sizes.get(axis, 1) * self.units[axis] for axis in self.free}
            spans |= {axis: self.extents[axis] for axis in kernel.reduced}
            results = math.prod(sizes.values()) // taps
            loads = sum(_distinct(factor, sizes) for factor in kernel.factors)
            # An address that is not linear in the tile's axis takes a register of its own.
            pointers = sum(self._pointers(factor, sizes) for factor in kernel.factors)
            issue = (
                max(taps * results / 2, loads / 2, taps * (4 if taps == 1 else 3))
                + 0.1 * loads
                + 0.5 * max(0, pointers - 9)
                + 0.4
            )
            refill = sum(self._bytes(factor, spans) for factor in kernel.factors) / CACHES[0][1]
            cycles = max(depth * issue, refill) + 0.2 * refill + 2 * results + 20 / taps
            total += cycles * math.prod(times for _, times in combination)
        # A tile across all blocks of a layout leaves no thread with blocks of its own.
        lane = kernel.lane
        spans_lane = lane in tile and tile[lane] == self._count(lane)
        if spans_lane and lane == self._outermost and not kernel.is_chunk:
            total *= 1.06
        # Each remainder is another copy of the code to compile.
        return total * others * (1 + 0.01 * math.prod(map(len, pieces)))

    @cached_property
    def _outermost(self) -> Axis:
        return max(self.free, key=self._stride)

    def _pointers(self, address: Address, sizes: Spans) -> int:
        cut, lane = address.location.cut, self.kernel.lane
        awkward = (axis for axis in cut.axes if axis != lane and self.lanes % sizes.get(axis, 1))
        return math.prod(sizes[axis] for axis in awkward)

    def _plain_tile(self) -> dict[Axis, int]:
        """Return what to unroll in a kernel that is no contraction: a square, or short axes."""
        kernel = self.kernel
        if (across := self._transposed_axis()) is not None:
            return {across: min(self.lanes, across.extent)}
        lane = kernel.lane
        if (
            lane
            and kernel.serial
            and lane not in kernel.serial
            and self._stride(lane) == self.lanes
        ):
            # The serial loops run inside, and would take only part of each line that they pass.
            return {lane: 4}
        short = sorted(kernel.reduced or self.tileable, key=self._count)
        tile: dict[Axis, int] = {}
        limit = MAX_UNROLL if len(kernel.operations) < 24 else 1
        for axis in short:
            small = self._count(axis) <= (limit if kernel.reduced else 3) and axis != kernel.lane
            if small and math.prod(tile.values()) * self._count(axis) <= limit:
                tile[axis] = self._count(axis)
        if not set(tile).issuperset(kernel.reduced) and self.tileable:
            # One accumulator would wait for its own last addition.
            axis = min(self.tileable, key=lambda axis: (self._count(axis) < 2, self._stride(axis)))
            tile[axis] = next((n for n in (4, 5, 3) if self._count(axis) % n == 0), 4)
        return tile

    def _transposed_axis(self) -> Axis | None:
        """Return the axis along which a load is contiguous, if the lanes cut across it."""
        lane = self.kernel.lane
        for load in self.kernel.loads:
            if load.location.mentions(lane) and not load.location.is_contiguous(lane):
                for axis in filter(load.location.is_contiguous, self.tileable):
                    return axis
        return None

    def _first_stride(self, axis: Axis) -> tuple[bool, int]:
        """Rank an axis by one load alone: a sum's order must not follow the sizes of chunks."""
        loads = (load.location for load in self.kernel.loads if load.location.mentions(axis))
        linear, cut, _ = next(loads, Location(Affine()))
        return bool(cut.coefficient(axis)), abs(linear.coefficient(axis)) * self.units[axis]

    def _stride(self, axis: Axis) -> int:
        """Return how far a step of `axis` moves in the largest array."""
        moving = [address for address in self.kernel.addresses if address.location.mentions(axis)]
        if not moving:
            return 0
        linear, cut, block_stride = max(moving, key=lambda a: self._bytes(a, self.extents)).location
        units = self.units[axis]
        return abs(linear.coefficient(axis) * units + cut.coefficient(axis) * block_stride)

    def _bytes(self, address: Address, spans: Spans) -> float:
        """Estimate the memory, in whole cache lines, that `address` touches over `spans`."""
        return math.prod(self._runs(address, spans))

    def _runs(self, address: Address, spans: Spans) -> tuple[int, int]:
        """Return the bytes of each unbroken stretch of that memory, and how many there are."""
        linear, cut, block_stride = address.location
        moves = [(abs(scale), spans.get(axis, 1)) for axis, scale in linear.terms]
        reach = 1 + sum(abs(scale) * (spans.get(axis, 1) - 1) for axis, scale in cut.terms)
        moves += [(1, min(reach, self.lanes)), (block_stride, math.ceil(reach / self.lanes))]
        # From the shortest stride up, a move either lengthens the last one or repeats it.
        merged = [(1, 1)]
        for stride, span in sorted(move for move in moves if move[1] > 1):
            step, count = merged[-1]
            if stride <= max(step * count, 16):
                merged[-1] = (step, count + stride * (span - 1) // step)
            else:
                merged.append((stride, span))
        return 4 * max(merged[0][1], 16), math.prod(count for _, count in merged[1:])

    def _loop_order(self, looped: list[Axis], tile: Spans) -> list[Axis]:
        """Return the order that refills the caches least. Loops that may be shared out lead."""
        kernel = self.kernel
        owned = [axis for axis in looped if axis not in kernel.serial]
        owned.sort(key=self._stride, reverse=True)
        serial = [axis for axis in self.serial if axis in looped]
        if not kernel.factors or len(owned) > 5:
            return owned + serial

        epilogue = (
            (x, self._bytes(x, self.whole)) for x in kernel.loads if x not in kernel.factors
        )
        streamed = [(address, size) for address, size in epilogue if size > UNCACHED_BYTES]

        @cache
        def footprint(inside: frozenset[Axis]) -> float:
            spans = {**tile, **{axis: self.extents[axis] for axis in inside}}
            return sum(self._bytes(address, spans) for address in kernel.addresses)

        def cycles(leading: tuple[Axis, ...]) -> float:
            order, total = [*leading, *serial], 0.0
            for size, speed in CACHES:
                # A loop reuses what its body touches if that fits.
                level = len(order)
                while level and footprint(frozenset(order[level:])) <= size:
                    level -= 1
                rounds = math.prod(self._count(axis, tile[axis]) for axis in order[:level])
                total += footprint(frozenset(order[level:])) * rounds / speed
            # The prefetcher cannot follow short stretches of what has to come from afar.
            swept = {**tile, **{axis: self.extents[axis] for axis in order[-1:]}}
            total += sum(size * FETCH_CYCLES / self._runs(x, swept)[0] for x, size in streamed)
            # Leading as the results do keeps them with the thread that uses them next.
            return total * (1 if list(leading[:1]) == owned[:1] else 1.3)

        return [*min(itertools.permutations(owned), key=cycles), *serial]

    def _cut_into_tasks(self, loops: list[Loop]) -> tuple[list[Loop], list[Loop]]:
        """Return the leading loops that are shared out, and those left for each task."""
        kernel = self.kernel
        if kernel.share is not None:
            return [Loop(*kernel.share)], loops
        vectors = math.prod(map(self._count, kernel.axes))
        cycles = vectors * (0.5 if kernel.factors else _body_cycles(kernel))
        if cycles < PARALLEL_CYCLES or kernel.is_chunk:
            return [], loops
        wanted = min(ENOUGH_TASKS, cycles / TASK_CYCLES)
        tasks: list[Loop] = []
        count = 1
        for number, (axis, step) in enumerate(loops):
            if axis in kernel.serial or 2 * count > wanted:
                return tasks, loops[number:]
            iterations = self._count(axis, step)
            group = int(iterations * count / wanted)
            if group > 1:
                even = (n for n in range(group, group // 2, -1) if iterations % n == 0)
                group = next(even, group)
                return [*tasks, Loop(axis, step * group)], loops[number:]
            tasks.append(Loop(axis, step))
            count *= iterations
        return tasks, []


def _body_cycles(kernel: Kernel) -> float:
    ops = [op.what.op for op in kernel.operations if isinstance(op.what, Map)]
    costly = sum(SCALAR_OPS[op].costly for op in ops)
    return len(kernel.addresses) + 0.4 * len(kernel.operations) + 8 * costly


def _distinct(address: Address, tile: Spans) -> int:
    """Return how many loads a tile makes from `address`."""
    location = address.location
    sizes = {axis: size for axis, size in tile.items() if location.mentions(axis)}
    if len(sizes) == 2 and all(map(location.linear.coefficient, sizes)):
        (short, taps), (long, places) = sorted(
            (abs(location.linear.coefficient(axis)), size) for axis, size in sizes.items()
        )
        if long % short == 0:
            # Windows that overlap.
            return min(taps * places, taps + long // short * (places - 1))
    return math.prod(sizes.values())


def _pieces(count: int, size: int) -> list[tuple[int, int]]:
    """Return (size, how many) for the whole tiles of an axis, and for its remainder."""
    whole, rest = divmod(count, size)
    return [(size, whole), (rest, 1)] if rest else [(size, whole)]
