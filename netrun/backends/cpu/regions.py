"""Takes a chunk of the data through several nests while it is in cache.

A chunk is a few images, rows or channels, and is one thread's task. What only the region uses
shrinks to one chunk for each thread. No sum is cut by this, so the results stay as they are.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NamedTuple

from netrun.backends.cpu.chunking import Member, saving
from netrun.backends.cpu.layout import PLAIN, Layout
from netrun.backends.cpu.relayout import Layouts
from netrun.compiler.affine import Affine, Axis, axes_in
from netrun.compiler.nest import TIME, Access, Buffer, Nest, Region

SMALLEST_FLOATS = 32 * 1024
"""Less than this stays in cache in any case."""
LOOKAHEAD = 12


class _Cut(NamedTuple):
    """A dimension of a buffer, by its stride in C order, and how far into it the chunks reach."""

    stride: int
    span: int


@dataclass(frozen=True)
class _Draft:
    counts: list[int]
    """The numbers of chunks that suit all members."""
    members: dict[Nest, Member] = field(default_factory=dict)
    cuts: dict[Buffer, _Cut | None] = field(default_factory=dict)
    """None where the members do not all cut the buffer alike."""
    written: frozenset[Buffer] = frozenset()
    local: frozenset[Buffer] = frozenset()
    count: int = 1
    saving: float = -math.inf


def form_regions(nests: list[Nest], layouts: Layouts, lanes: int, threads: int) -> list[Nest]:
    return _Former(nests, layouts, lanes, threads).run()


class _Former:
    def __init__(self, nests: list[Nest], layouts: Layouts, lanes: int, threads: int) -> None:
        self._nests, self._layouts, self._lanes, self._threads = nests, layouts, lanes, threads
        self._cuts = cache(_cuts_of)
        self._member = cache(partial(Member, layouts=layouts, lanes=lanes))
        self._users: defaultdict[Buffer, set[Nest]] = defaultdict(set)
        for nest in nests:
            for access in nest.accesses:
                self._users[access.buffer].add(nest)

    def run(self) -> list[Nest]:
        done: list[Nest] = []
        waiting = deque(self._nests)
        while waiting:
            seeds = _free_axes(waiting[0]) if _large_buffers(waiting[0]) else []
            grown = (self._grow(waiting, axis) for axis in seeds)
            best, before = max(grown, key=lambda x: x[0].saving, default=(_Draft([]), []))
            if len(best.members) < 2 or best.saving <= 0:
                done.append(waiting.popleft())
                continue
            done += [*before, *self._chunked(best)]
            for nest in (*before, *best.members):
                waiting.remove(nest)
        return done

    def _grow(self, nests: deque[Nest], axis: Axis) -> tuple[_Draft, list[Nest]]:
        """Add to the first nest what pays. Also return the nests that must move ahead of them."""
        counts = [n for n in range(max(2, self._threads), axis.extent + 1) if axis.extent % n == 0]
        draft = self._joined(_Draft(counts), nests[0], axis)
        before: list[Nest] = []
        after: list[Nest] = []
        misses = 0
        for nest in itertools.islice(nests, 1, None):
            if not draft.members or nest.stage != "main" or nest.halts or misses > LOOKAHEAD:
                break
            is_free = not any(map(nest.conflicts_with, after))
            if is_free and not _large_buffers(nest).isdisjoint(draft.cuts):
                best = self._best_with(draft, nest, _feeders(nest, before, draft))
                if best.saving > draft.saving:
                    draft, misses = best, 0
                    before = [other for other in before if other not in draft.members]
                    continue
            misses += 1
            may_lead = is_free and not any(map(nest.conflicts_with, draft.members))
            (before if may_lead else after).append(nest)
        needed = list(draft.members)
        for nest in reversed(before):
            if any(map(nest.conflicts_with, needed)):
                needed.append(nest)
        return draft, [nest for nest in before if nest in needed]

    def _best_with(self, draft: _Draft, nest: Nest, feeders: list[Nest]) -> _Draft:
        """Try each way to add the nest, alone or after one of the nests that prepare for it."""
        starts = [self._joined(draft, x, axis) for x in feeders for axis in _free_axes(x)]
        best = draft
        for start in (draft, *(x for x in starts if x is not draft)):
            for axis in _free_axes(nest):
                larger = self._joined(start, nest, axis)
                if nest in larger.members and larger.saving > best.saving:
                    best = larger
        return best

    def _joined(self, draft: _Draft, nest: Nest, axis: Axis) -> _Draft:
        """Return the draft with one more member, or as it is if the chunks would not be apart."""
        cuts = dict(draft.cuts)
        for buffer, cut in self._cuts(nest, axis):
            cuts[buffer] = cut if cuts.get(buffer, cut) == cut else None
        written, unit = draft.written | nest.writes, self._lanes if axis == nest.lane else 1
        counts = [count for count in draft.counts if axis.extent % (count * unit) == 0]
        if not counts or not all(cuts[buffer] for buffer in written):
            return draft
        members = draft.members | {nest: self._member(nest, axis)}
        local = draft.local | {
            buffer
            for buffer in nest.reads & written
            if self._users[buffer] <= members.keys() and self._can_shrink(buffer, cuts[buffer])
        }
        best, count = max((saving(members, local, n, self._threads), n) for n in counts)
        return _Draft(counts, members, cuts, written, local, count, best)

    def _can_shrink(self, buffer: Buffer, cut: _Cut | None) -> bool:
        own = (x for nest in self._users[buffer] for x in nest.accesses if x.buffer is buffer)
        is_scratch = buffer.argument is None
        return (
            is_scratch and cut in _whole_cuts(buffer) and all(x.shape == buffer.shape for x in own)
        )

    def _chunked(self, draft: _Draft) -> Iterator[Nest]:
        time = Axis(TIME, draft.count)
        small = {b: self._one_chunk(b, draft) for b in draft.local}
        region = Region(time, frozenset(small.values()))

        def localised(access: Access) -> Access:
            if access.buffer not in small:
                return access
            return Access.to(small[access.buffer], tuple(e.without(time) for e in access.index))

        for nest, member in draft.members.items():
            axis = member.axis
            within = Axis(axis.number, axis.extent // draft.count)
            moved = nest.substitute({axis: Affine.of(time) * within.extent + Affine.of(within)})
            lane = within if nest.lane == axis else nest.lane
            yield replace(moved.map_accesses(localised), stage=region, lane=lane)

    def _one_chunk(self, buffer: Buffer, draft: _Draft) -> Buffer:
        dimension = _whole_cuts(buffer).index(draft.cuts[buffer])
        rows = buffer.shape[dimension] // draft.count
        readers = (draft.members[nest] for nest in self._users[buffer])
        # With no gap, the sums on the dimension's two sides would merge, and add in another order.
        if any(
            x.axis.extent == draft.count and _sums_across(x.nest, buffer, dimension)
            for x in readers
        ):
            rows *= 2
        shape = (*buffer.shape[:dimension], rows, *buffer.shape[dimension + 1 :])
        small, layout = Buffer(shape, buffer.dtype), self._layouts[buffer]
        if layout != PLAIN and (span := layout.span(buffer.shape)):
            first, last = span
            self._layouts[small] = Layout(math.prod(shape[first:last]), math.prod(shape[last:]))
        return small


def _feeders(nest: Nest, before: list[Nest], draft: _Draft) -> list[Nest]:
    """Return those of `before` that fill large buffers for the nest, and could wait until then."""
    return [
        other
        for n, other in enumerate(before)
        if not other.writes.isdisjoint(_large_buffers(nest))
        and not any(map(other.conflicts_with, [*before[n + 1 :], *draft.members]))
    ]


def _sums_across(nest: Nest, buffer: Buffer, dimension: int) -> bool:
    before = axes_in(*(load.index[:dimension] for load in nest.loads if load.buffer is buffer))
    return len(nest.reduced) > 1 and not nest.reduced.isdisjoint(before)


def _cuts_of(nest: Nest, axis: Axis) -> set[tuple[Buffer, _Cut | None]]:
    return {(x.buffer, _cut_of(x, axis)) for x in nest.accesses}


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
    return {buffer for buffer in nest.buffers if buffer.size >= SMALLEST_FLOATS}


def _free_axes(nest: Nest) -> list[Axis]:
    is_movable = nest.stage == "main" and not nest.halts
    return sorted(set(nest.axes) - nest.reduced - nest.serial) if is_movable else []
