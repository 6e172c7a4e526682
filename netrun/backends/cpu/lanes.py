"""Chooses which axis of each nest runs along the vectors, and so the layout of each buffer.

Every choice gives right results, so this is only an estimate of time, in cycles: the work of each
nest, plus a copy for each further layout in which a buffer is wanted.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from netrun.backends.cpu.layout import PLAIN, Layout
from netrun.backends.cpu.memory_cost import price
from netrun.compiler.affine import Affine, Axis, Index, Shape, axes_in, flatten, positions
from netrun.compiler.nest import PICKED, Access, Buffer, Nest, Recurrence
from netrun.memory import round_up

COPY_CYCLES = 5.0
"""For each vector that changes its layout."""
MEMORY_CYCLES, UNCACHED_FLOATS = 2.0, 3 * 1024 * 1024
"""What each float adds to that in a buffer too large for the caches."""
GATHER_CYCLES = 2.0
"""For each lane of a vector whose elements lie apart."""
COARSE_PASSES = 1.5
"""How often a blob goes to memory and back for want of a region."""
LAUNCH_CYCLES = 400.0
CLASHING_STRIDE, CLASHING_FLOATS = 512, 256 * 1024
"""Rows that lie a multiple of so many floats apart compete for a few cache sets."""
STEADY_DISCOUNT = 0.02
"""A steady buffer is copied once for many runs."""


class Choice(NamedTuple):
    lane: Axis | None
    wants: dict[Access, Layout]
    """For each kind of access, where its vectors are contiguous. Others work in any layout."""
    cycles: float


Style = Callable[[Shape, Layout], bool]

_STYLES: list[Style] = [
    lambda shape, layout: layout == Layout.cutting(shape, 0),
    lambda shape, layout: layout == Layout.cutting(shape, min(1, len(shape) - 1)),
    lambda shape, layout: layout.stride == 1,
    lambda shape, layout: layout == PLAIN,
]
"""In the lanes: the batch, the channels, the last dimension in blocks, or that in C order."""


def choose_lanes(nests: Sequence[Nest], steady: set[Buffer], lanes: int) -> list[Choice]:
    """Improve one nest at a time, from a few starts that are each uniform, and keep the best."""
    options = [list(choices(nest, lanes)) for nest in nests]
    delivered = {b for nest in nests if _is_delivery(nest) for b in nest.reads}
    shapes = _shapes_within_slabs(nests)
    results = []
    for style in _STYLES:
        ledger = _Ledger(steady, lanes)

        def fits(access: Access, layout: Layout, style: Style = style) -> bool:
            if access.buffer.argument is not None or access.buffer in delivered:
                return layout == PLAIN
            return style(shapes.get(access.buffer, access.shape), layout)

        chosen = [min(some, key=partial(ledger.start_cost, fits=fits)) for some in options]
        for choice in chosen:
            ledger.add(choice)
        for _ in range(2):
            for number, some in enumerate(options):
                ledger.remove(chosen[number])
                chosen[number] = min(some, key=ledger.cost_of)
                ledger.add(chosen[number])
        results.append((sum(choice.cycles for choice in chosen) + ledger.copy_cycles(), chosen))
    return min(results, key=lambda result: result[0])[1]


def _shapes_within_slabs(nests: Sequence[Nest]) -> dict[Buffer, Shape]:
    """In Winograd's buffers, the batch and the channels come after the dimensions of a tile."""
    depths = ((b, depth) for nest in nests for b, depth in nest.slab_depths.items())
    return {buffer: buffer.shape[depth:] for buffer, depth in depths if depth < len(buffer.shape)}


def _is_delivery(nest: Nest) -> bool:
    return len(nest.terms) == 1 and nest.stores[0].access.buffer.argument is not None


class _Ledger:
    """Counts who wants each buffer in which layout."""

    def __init__(self, steady: set[Buffer], lanes: int) -> None:
        self._steady, self._lanes = steady, lanes
        self._wanted: defaultdict[Buffer, Counter[Layout]] = defaultdict(Counter)

    def add(self, choice: Choice) -> None:
        for access, layout in choice.wants.items():
            self._wanted[access.buffer][layout] += 1

    def remove(self, choice: Choice) -> None:
        for access, layout in choice.wants.items():
            wanted = self._wanted[access.buffer]
            wanted[layout] -= 1
            if not wanted[layout]:
                del wanted[layout]

    def start_cost(self, choice: Choice, fits: Callable[[Access, Layout], bool]) -> float:
        odd = {access.buffer for access, layout in choice.wants.items() if not fits(access, layout)}
        return choice.cycles + sum(map(self._copy, odd))

    def cost_of(self, choice: Choice) -> float:
        copied = set()
        for access, layout in choice.wants.items():
            present = self._layouts(access.buffer)
            if present and layout not in present:
                copied.add(access.buffer)
        return choice.cycles + sum(map(self._copy, copied))

    def copy_cycles(self) -> float:
        return sum(max(0, len(self._layouts(b)) - 1) * self._copy(b) for b in self._wanted)

    def _layouts(self, buffer: Buffer) -> set[Layout]:
        return {*self._wanted[buffer], *([] if buffer.argument is None else [PLAIN])}

    def _copy(self, buffer: Buffer) -> float:
        each = COPY_CYCLES / self._lanes + MEMORY_CYCLES * min(buffer.size / UNCACHED_FLOATS, 1)
        cycles = LAUNCH_CYCLES + each * buffer.size
        return cycles * STEADY_DISCOUNT if buffer in self._steady else cycles


def choices(nest: Nest, lanes: int) -> Iterator[Choice]:
    """Yield the ways to vectorise a nest, ending with the scalar one that is always possible."""
    usage = _Usage.of(nest)
    for lane in nest.axes:
        if (lane in nest.reduced and "argmax" in nest.totals) or (
            lane in nest.serial and not _stores_apart(nest, lane)
        ):
            continue
        options = {x: _contiguous_layouts(x, usage.offsets[x], lane, lanes) for x in usage.offsets}
        # Where the last dimension will do either way, these are plain: all, the caller's, none,
        # or the result.
        flavours = [
            {a: o[0] for a, o in options.items() if o},
            {a: o[-1 if a.buffer.argument is None else 0] for a, o in options.items() if o},
            {a: o[-1] for a, o in options.items() if o},
            {a: o[-1 if a in usage.loads else 0] for a, o in options.items() if o},
        ]
        for number, wants in enumerate(flavours[: 4 if "dot" in nest.totals else 2]):
            if wants not in flavours[:number]:
                cycles = _cycles(nest, usage, lane, wants, lanes)
                yield Choice(lane, wants | dict(_packed_columns(nest, wants)), cycles)
    yield Choice(None, {}, _cycles(nest, usage, None, {}, lanes))


class _Usage(NamedTuple):
    """A nest's accesses by their kinds, of which even a Winograd transform has only a few."""

    loads: Counter[Access]
    stores: Counter[Access]
    offsets: dict[Access, list[int]]
    """For each dimension, what divides all the offsets there."""
    guarded: set[Affine]

    @staticmethod
    def of(nest: Nest) -> _Usage:
        members: defaultdict[Access, list[Index]] = defaultdict(list)
        for access in nest.accesses:
            members[access.kind].append(access.index)
        offsets, guarded = {}, set[Affine]()
        for kind, indexes in members.items():
            columns = [set(entries) for entries in zip(*indexes, strict=True)]
            offsets[kind] = [math.gcd(*(entry.offset for entry in own)) for own in columns]
            sizes = zip(columns, kind.shape, strict=True)
            guarded.update(entry for own, size in sizes for entry in own if not entry.fits(size))
        stores = Counter(store.access.kind for store in nest.stores)
        return _Usage(Counter(load.kind for load in nest.loads), stores, offsets, guarded)


def _packed_columns(nest: Nest, wants: dict[Access, Layout]) -> Iterator[tuple[Access, Layout]]:
    """Ask for a copy of a large matrix that is summed down its columns, if their lines clash."""
    for load in (factor.kind for factor in nest.factors):
        is_plain = wants.get(load, PLAIN) == PLAIN and load.buffer.argument is not None
        if is_plain and load.buffer.size >= CLASHING_FLOATS and load.shape == load.buffer.shape:
            offset = flatten(load.index, load.shape)
            strides = [abs(offset.coefficient(axis)) for axis in nest.reduced]
            if strides and all(stride and stride % CLASHING_STRIDE == 0 for stride in strides):
                last = max(n for n, size in enumerate(load.shape) if size > 1)
                yield load, Layout.cutting(load.shape, last)


def _stores_apart(nest: Nest, lane: Axis) -> bool:
    """Whether the lanes of one vector store to different elements."""
    return lane in axes_in(nest.stores[0].access.index)


def _contiguous_layouts(
    access: Access, offsets: Sequence[int], lane: Axis, lanes: int
) -> list[Layout]:
    dimensions = [n for n, entry in enumerate(access.index) if entry.coefficient(lane)]
    if len(dimensions) != 1 or access.index[dimensions[0]].coefficient(lane) != 1:
        return []
    (dimension,) = dimensions
    layouts = [PLAIN] if math.prod(access.shape[dimension + 1 :]) == 1 else []
    rest = access.index[dimension].without(lane)
    aligned = all(n % lanes == 0 for n in (offsets[dimension], *(scale for _, scale in rest.terms)))
    cut = Layout.cutting(access.shape, dimension)
    return [*layouts, cut] if aligned and cut.suits(access.buffer.shape) else layouts


def _cycles(
    nest: Nest, usage: _Usage, lane: Axis | None, wants: dict[Access, Layout], lanes: int
) -> float:
    count = positions(nest.axes)
    if isinstance(nest.stage, Recurrence):
        count *= nest.stage.time.extent
    run = 1 if lane is None else _run_length(nest, usage, lane, wants)
    vectors = count / run * round_up(run, lanes) / lanes
    depth = positions(nest.reduced)
    sums_lanes = lane in nest.reduced
    results = (count if sums_lanes else vectors) / depth

    def moves(access: Access) -> bool:
        return any(entry.coefficient(lane) for entry in access.index)

    def access_cycles(access: Access) -> float:
        is_picked = any(axis.number == PICKED for entry in access.index for axis in entry.axes)
        is_gathered = (is_picked and _picks_by_lane(nest, lane)) or (
            moves(access) and access not in wants
        )
        return GATHER_CYCLES * lanes if is_gathered else 1

    stores = sum(access_cycles(store) * n for store, n in usage.stores.items())
    if "dot" not in nest.totals:
        each = sum(access_cycles(x) * n for x, n in usage.loads.items()) + 0.3 * len(nest.terms)
        return vectors * each + results * (1.5 * stores + 4 * sums_lanes)

    # Two multiply-adds a cycle, unless both factors are vectors and loads get in the way.
    moving = list(filter(moves, usage.loads.elements()))
    each = 0.5 if len(moving) < 2 else 0.56 if sums_lanes else 0.8
    for load in moving:
        # A tile uses each load about four times.
        each += (access_cycles(load) - 1) / 4
        if wants.get(load) == PLAIN:
            each += _plain_penalty(nest, load, lane, lanes)
    storing = results * stores * (3 if sums_lanes else 1 + nest.accumulates)
    return vectors * each + storing + (0 if sums_lanes else _coarse_chunks(usage, lane, lanes))


def _coarse_chunks(usage: _Usage, lane: Axis | None, lanes: int) -> float:
    """Price a batch of images in the lanes: regions can then only cut it into whole vectors."""
    if lane is None or lane.number != 0:
        return 0
    chunks = 1 if lane.extent % lanes else lane.extent // lanes
    images = (x for x in usage.offsets if len(x.shape) > 3 and lane in axes_in(x.index))
    sizes = (image.buffer.size for image in images)
    lost = sum(size * (price(size / chunks) - price(size / lane.extent)) for size in sizes)
    return COARSE_PASSES * lost


def _picks_by_lane(nest: Nest, lane: Axis | None) -> bool:
    picks = [term.arguments for term in nest.terms if isinstance(term.what, Access)]
    picks += [store.arguments for store in nest.stores]
    return any(nest.varies(argument, lane) for arguments in picks for argument in arguments)


def _plain_penalty(nest: Nest, load: Access, lane: Axis | None, lanes: int) -> float:
    """Price a product's operand in C order: its vectors may straddle lines, or lie far apart."""
    offset = flatten(load.index, load.shape).without(lane)
    straddles = any(scale % lanes for _, scale in offset.terms)
    far = lane not in nest.reduced and any(abs(offset.coefficient(a)) > 128 for a in nest.reduced)
    return 0.08 * straddles + 0.08 * far


def _run_length(nest: Nest, usage: _Usage, lane: Axis, wants: dict[Access, Layout]) -> int:
    """Return the length of the lane axis once it has merged with its neighbours in memory."""
    if any(layout != PLAIN for layout in wants.values()):
        return lane.extent
    entries = [*(flatten(kind.index, kind.shape) for kind in usage.offsets), *usage.guarded]
    run = lane.extent
    for axis in reversed(nest.axes):
        alike = axis != lane and (axis in nest.reduced) == (lane in nest.reduced)
        if alike and all(e.coefficient(axis) == e.coefficient(lane) * run for e in entries):
            run *= axis.extent
    return run
