"""Finds what the products of a region can fetch for the nests that follow them.

A product keeps the arithmetic busy and the memory idle, and most other nests do the reverse. So
each turn of a product's innermost loop also prefetches a little of what is needed next.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from netrun.backends.cpu.layout import LINE_FLOATS, Location
from netrun.backends.cpu.relayout import Layouts
from netrun.compiler.affine import Affine, positions
from netrun.compiler.nest import Buffer, Nest, Region

NEAR_FLOATS = 512 * 1024
"""A buffer is still in cache if no more than this has been touched since its last use."""
MOST_FLOATS = 256 * 1024
"""What a product fetches for one chunk. More would be evicted before its use."""
VECTORS_FOR_A_FLOAT = 2
"""Memory delivers a float in the time of so many multiply-adds of vectors."""
MOST_ERRANDS = 1024
SHORTEST_FLOATS = 4 * LINE_FLOATS


class Errand(NamedTuple):
    """So many floats of a buffer, from `start + stride * chunk` on, or from `latest` if less.

    Past a buffer's end there may be no page, and asking for one that is absent is very slow.
    """

    buffer: Buffer
    start: int
    stride: int
    length: int
    latest: int


def plan_errands(nests: Sequence[Nest], layouts: Layouts, lanes: int) -> dict[Nest, list[Errand]]:
    running = (nest for nest in nests if nest.stage != "setup")
    groups = [list(group) for _, group in itertools.groupby(running, _group_key)]
    far, errands = _far_buffers(groups), {}
    for group in groups:
        if isinstance(group[0].stage, Region) and any(map(_is_product, group)):
            needs = {nest: list(_needs(nest, far[nest], layouts, lanes)) for nest in group}
            for nest in filter(_is_product, group):
                floats = positions(nest.axes) // lanes // VECTORS_FOR_A_FLOAT
                errands[nest] = list(_first(_after(nest, needs), min(floats, MOST_FLOATS)))
    return {nest: own for nest, own in errands.items() if own}


def _is_product(nest: Nest) -> bool:
    return bool(nest.factors and nest.reduced)


def _after(product: Nest, needs: Mapping[Nest, list[Errand]]) -> Iterator[Errand]:
    """Yield what a region needs up to its next product, which may be in the next chunk."""
    turns = [(chunks, nest) for chunks in (0, 1) for nest in needs]
    for chunks, nest in turns[turns.index((0, product)) + 1 :]:
        yield from (x._replace(start=x.start + chunks * x.stride) for x in needs[nest])
        if _is_product(nest):
            return


def _first(errands: Iterable[Errand], floats: int) -> Iterator[Errand]:
    for errand in itertools.islice(errands, MOST_ERRANDS):
        if (length := min(errand.length, floats)) >= SHORTEST_FLOATS:
            yield errand._replace(length=length)
            floats -= length


def _needs(nest: Nest, buffers: set[Buffer], layouts: Layouts, lanes: int) -> Iterator[Errand]:
    """Yield the stretches of these buffers that belong to one chunk of the nest."""
    assert isinstance(nest.stage, Region)
    chunk = nest.stage.time
    offsets: defaultdict[tuple[Buffer, Location], list[int]] = defaultdict(list)
    for access in nest.accesses:
        if access.buffer in buffers:
            linear, cut, block = layouts[access.buffer].locate(access, lanes)
            offsets[access.buffer, Location(Affine(linear.terms), cut, block)].append(linear.offset)
    for (buffer, (linear, cut, block)), starts in offsets.items():
        stride, within = linear.coefficient(chunk), linear.without(chunk)
        if stride > 0 and all(axis.number >= 0 for axis in (*within.axes, *cut.axes)):
            moves = [(scale, axis.extent) for axis, scale in within.terms]
            if cut.terms:
                moves += [(1, lanes), (block, cut.highest // lanes + 1)]
            for start, length in _runs(starts, moves):
                yield Errand(buffer, start, stride, length, start + stride * (chunk.extent - 1))


def _runs(offsets: Sequence[int], moves: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Yield the start and the length of each unbroken stretch that (stride, count) moves cover."""
    starts, length = np.array(offsets), 1
    for stride, count in sorted(moves, key=lambda move: abs(move[0])):
        if 0 <= stride <= length + SHORTEST_FLOATS:
            length += stride * (count - 1)
        elif starts.size * count > len(offsets) * MOST_ERRANDS:
            return
        else:
            starts = np.add.outer(starts, stride * np.arange(count)).ravel()
    starts.sort()
    breaks = np.flatnonzero(np.diff(starts) > length + SHORTEST_FLOATS)
    firsts, lasts = starts[np.append(0, breaks + 1)], starts[np.append(breaks, -1)]
    yield from zip(firsts.tolist(), (lasts - firsts + length).tolist(), strict=True)


def _group_key(nest: Nest) -> object:
    return nest if nest.stage == "main" else nest.stage


def _far_buffers(groups: Sequence[Sequence[Nest]]) -> dict[Nest, set[Buffer]]:
    """Return the buffers that each nest is the first of its group to use, and finds uncached."""
    far: dict[Nest, set[Buffer]] = {}
    used_at: dict[Buffer, int] = {}
    clock = 0
    # Twice, because a run finds the caches as the one before left them.
    for group in (*groups, *groups):
        local = group[0].stage.local if isinstance(group[0].stage, Region) else frozenset()
        first_users = {b: nest for nest in reversed(group) for b in nest.buffers - local}
        far.update((nest, set()) for nest in group)
        half = sum(buffer.size for buffer in first_users) // 2
        for buffer, nest in first_users.items():
            if clock + half - used_at.get(buffer, 0) > NEAR_FLOATS:
                far[nest].add(buffer)
            used_at[buffer] = clock + half
        clock += 2 * half
    return far
