"""Takes a chunk of the data through several nests while it is in cache.

A chunk is a few images, rows or channels, and is one thread's task. What only the region uses
shrinks to one chunk for each thread. No sum is cut by this, so the results stay as they are.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from netrun.backends.cpu.layout import PLAIN, Layout
from netrun.backends.cpu.relayout import Layouts
from netrun.compiler.affine import Affine, Axis, axes_in, positions
from netrun.compiler.nest import TIME, Access, Buffer, Nest, Region

SMALLEST_FLOATS = 48 * 1024
"""Less than this stays in cache in any case."""
CHUNK_FLOATS = 64 * 1024
"""What one nest of a chunk should touch."""
LARGEST_CHUNK_FLOATS = 1024 * 1024
CHUNKS_A_THREAD = 3
FEWEST_COLUMNS = 40
"""How many uses each of a product's weights must find in a chunk."""
LOOKAHEAD = 12


class _Cut(NamedTuple):
    """A dimension of a buffer, by its stride in C order, and how far into it the chunks reach."""

    stride: int
    span: int


@dataclass
class _Draft:
    members: dict[Nest, Axis] = field(default_factory=dict)
    cuts: dict[Buffer, _Cut | None] = field(default_factory=dict)
    """None where the members do not all cut the buffer alike."""
    written: set[Buffer] = field(default_factory=set)
    counts: list[int] = field(default_factory=list)
    """The numbers of chunks that suit all members."""
    before: list[Nest] = field(default_factory=list)
    after: list[Nest] = field(default_factory=list)


def form_regions(nests: list[Nest], layouts: Layouts, lanes: int, threads: int) -> list[Nest]:
    return _Former(nests, layouts, lanes, threads).run()


class _Former:
    def __init__(self, nests: list[Nest], layouts: Layouts, lanes: int, threads: int) -> None:
        self._nests, self._layouts, self._lanes, self._threads = nests, layouts, lanes, threads
        self._users: defaultdict[Buffer, set[Nest]] = defaultdict(set)
        for nest in nests:
            for access in nest.accesses:
                self._users[access.buffer].add(nest)

    def run(self) -> list[Nest]:
        done: list[Nest] = []
        rest = self._nests
        while rest:
            seed = rest[0]
            seeds = self._free_axes(seed) if _large_buffers(seed) else []
            best = max((self._grow(rest, axis) for axis in seeds), key=self._saving, default=None)
            if best is None or self._saving(best) <= 0:
                done.append(seed)
                rest = rest[1:]
                continue
            done += [*best.before, *self._chunked(best)]
            placed = {*best.before, *best.members}
            rest = [nest for nest in rest if nest not in placed]
        return done

    def _free_axes(self, nest: Nest) -> list[Axis]:
        if nest.stage != "main" or nest.halts:
            return []
        return sorted(set(nest.axes) - nest.reduced - nest.serial)

    def _grow(self, nests: Sequence[Nest], axis: Axis) -> _Draft:
        """Add what can join the first nest. The nests in between move before or stay after."""
        draft = _Draft(counts=list(range(CHUNKS_A_THREAD * self._threads, axis.extent + 1)))
        if not self._join(draft, nests[0], axis):
            return draft
        misses = 0
        for nest in nests[1:]:
            if nest.stage != "main" or nest.halts or misses > LOOKAHEAD:
                break
            is_free = not any(map(nest.conflicts_with, draft.after))
            may_join = is_free and not _large_buffers(nest).isdisjoint(draft.cuts)
            if may_join and any(self._join(draft, nest, a) for a in self._free_axes(nest)):
                misses = 0
                continue
            misses += 1
            may_lead = is_free and not any(map(nest.conflicts_with, draft.members))
            (draft.before if may_lead else draft.after).append(nest)
        # Only what a member needs has to move.
        needed = list(draft.members)
        for nest in reversed(draft.before):
            if any(map(nest.conflicts_with, needed)):
                needed.append(nest)
        draft.before = [nest for nest in draft.before if nest in needed]
        return draft

    def _join(self, draft: _Draft, nest: Nest, axis: Axis) -> bool:
        cuts = dict(draft.cuts)
        for access in nest.accesses:
            cut = _cut_of(access, axis)
            cuts[access.buffer] = cut if cuts.get(access.buffer, cut) == cut else None
        written = draft.written | nest.writes
        counts = [count for count in draft.counts if self._suits(nest, axis, count)]
        if not counts or not all(cuts[buffer] for buffer in written):
            return False
        draft.members[nest], draft.cuts, draft.written, draft.counts = axis, cuts, written, counts
        return True

    def _suits(self, nest: Nest, axis: Axis, count: int) -> bool:
        if axis.extent % (count * (self._lanes if axis == nest.lane else 1)):
            return False
        for load in nest.loads if "dot" in nest.totals else ():
            others = set(nest.axes).difference(axes_in(load.index))
            if axis in others and positions(others) < FEWEST_COLUMNS * count:
                return False
        return _chunked_floats(nest, axis) <= LARGEST_CHUNK_FLOATS * count

    def _count(self, draft: _Draft) -> int:
        largest = max(_chunked_floats(nest, axis) for nest, axis in draft.members.items())
        small_enough = (count for count in draft.counts if largest <= CHUNK_FLOATS * count)
        return next(small_enough, draft.counts[-1])

    def _saving(self, draft: _Draft) -> int:
        """Return how many elements need not travel."""
        touches = Counter(b for nest in draft.members for b in _large_buffers(nest))
        again = (b.size * (n - 1) for b, n in touches.items() if draft.cuts[b])
        return sum(again) + sum(2 * buffer.size for buffer in self._local_buffers(draft))

    def _local_buffers(self, draft: _Draft) -> Iterator[Buffer]:
        for buffer in draft.written:
            users = self._users[buffer]
            if buffer.argument is None and users <= draft.members.keys():
                own = (x for nest in users for x in nest.accesses if x.buffer is buffer)
                cut = draft.cuts[buffer]
                if all(x.shape == buffer.shape for x in own) and cut in _whole_cuts(buffer):
                    yield buffer

    def _chunked(self, draft: _Draft) -> Iterator[Nest]:
        count = self._count(draft)
        time = Axis(TIME, count)
        small = {b: self._one_chunk(b, draft.cuts[b], count) for b in self._local_buffers(draft)}
        region = Region(time, frozenset(small.values()))

        def localised(access: Access) -> Access:
            if access.buffer not in small:
                return access
            return Access.to(small[access.buffer], tuple(e.without(time) for e in access.index))

        for nest, axis in draft.members.items():
            within = Axis(axis.number, axis.extent // count)
            moved = nest.substitute({axis: Affine.of(time) * within.extent + Affine.of(within)})
            lane = within if nest.lane == axis else nest.lane
            yield replace(moved.map_accesses(localised), stage=region, lane=lane)

    def _one_chunk(self, buffer: Buffer, cut: _Cut | None, count: int) -> Buffer:
        dimension = _whole_cuts(buffer).index(cut)
        shape = tuple(n // count if d == dimension else n for d, n in enumerate(buffer.shape))
        small, layout = Buffer(shape, buffer.dtype), self._layouts[buffer]
        if layout != PLAIN and (span := layout.span(buffer.shape)):
            first, last = span
            self._layouts[small] = Layout(math.prod(shape[first:last]), math.prod(shape[last:]))
        return small


def _cut_of(access: Access, axis: Axis) -> _Cut | None:
    """Return the dimension in which each position of `axis` has a stretch of its own."""
    found = [n for n, entry in enumerate(access.index) if entry.coefficient(axis)]
    if len(found) != 1:
        return None
    entry = access.index[found[0]]
    scale = entry.coefficient(axis)
    if not entry.without(axis).fits(scale):
        return None
    return _Cut(math.prod(access.shape[found[0] + 1 :]), scale * axis.extent)


def _whole_cuts(buffer: Buffer) -> list[_Cut | None]:
    return [_Cut(math.prod(buffer.shape[n + 1 :]), size) for n, size in enumerate(buffer.shape)]


def _large_buffers(nest: Nest) -> set[Buffer]:
    return {x.buffer for x in nest.accesses if x.buffer.size >= SMALLEST_FLOATS}


def _chunked_floats(nest: Nest, axis: Axis) -> int:
    return sum(b.size for b in {x.buffer for x in nest.accesses if axis in axes_in(x.index)})
