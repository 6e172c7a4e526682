"""Deals a nest's positions out to threads. It depends on shapes alone, and so do the sums' bits."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from netrun.backends.cuda.gathering import is_scatter
from netrun.compiler.affine import Affine, Axis, flatten, positions
from netrun.compiler.nest import Inside, Nest
from netrun.compiler.primitives import Iota

BLOCK, WARP, SECTOR = 256, 32, 8
ENOUGH_THREADS = 2**17
"""What keeps a large GPU busy."""
MOST_SPLIT_BLOCKS = ENOUGH_THREADS // BLOCK
SHORTEST_SHARE = 4
"""The fewest terms of a sum that repay a thread."""
SHORTEST_PART = 32
"""The same for each thread of a further block."""
ROUNDS = 4
"""With a single load under way, a thread cannot keep the memory busy."""


@dataclass(frozen=True)
class Mapping:
    results: list[Axis]
    """Outermost first, as are the `summed` axes."""
    summed: list[Axis]
    merged: dict[Axis, Affine]
    """Replaces the nest's axes by these fewer ones."""
    block: int
    team: int = 1
    """How many of a block's threads share one result."""
    is_team_adjacent: bool = False
    """Whether neighbouring threads belong to one team, and not to neighbouring results."""
    parts: int = 1
    """How many blocks share one result. For a scatter, how many share out the picked places."""
    rounds: int = 1
    """How many results each team takes in turn."""

    @property
    def count(self) -> int:
        return positions(self.results)

    @property
    def depth(self) -> int:
        return positions(self.summed)

    @property
    def width(self) -> int:
        """How many teams a block has."""
        return self.block // self.team

    @property
    def grid(self) -> tuple[int, int]:
        return math.ceil(self.count / (self.width * self.rounds)), self.parts


def map_to_grid(nest: Nest) -> Mapping:
    results, summed, merged = _loops(nest, None)
    count, depth = positions(results), positions(summed)
    if is_scatter(nest):
        block = min(BLOCK, WARP * math.ceil(count / WARP))
        parts = max(1, min(depth, ENOUGH_THREADS // count, MOST_SPLIT_BLOCKS))
        return Mapping(results, summed, merged, block, parts=parts)
    if not nest.totals:
        rounds = ROUNDS if count >= 2 * ROUNDS * ENOUGH_THREADS else 1
        return Mapping(results, summed, merged, BLOCK, rounds=rounds)
    team, is_adjacent = _team(nest, results, summed, BLOCK, ENOUGH_THREADS)
    blocks = math.ceil(count * team / BLOCK)
    parts = max(1, min(MOST_SPLIT_BLOCKS // blocks, depth // (team * SHORTEST_PART)))
    return Mapping(results, summed, merged, BLOCK, team, is_adjacent, parts)


def map_to_block(nest: Nest, stream: Axis, block: int) -> Mapping:
    """Give one block all positions that have one value of the axis `stream`."""
    results, summed, merged = _loops(nest, stream)
    team, is_adjacent = _team(nest, results, summed, block, block) if nest.totals else (1, False)
    rounds = math.ceil(positions(results) * team / block)
    return Mapping(results, summed, merged, block, team, is_adjacent, rounds=rounds)


def _team(
    nest: Nest, results: list[Axis], summed: list[Axis], block: int, threads: int
) -> tuple[int, bool]:
    count, depth = positions(results), positions(summed)
    team = _power_of_two(min(depth // SHORTEST_SHARE, threads // count, block))
    is_long = bool(summed) and summed[-1].extent >= SECTOR
    if is_long and (not results or _sectors(nest, summed[-1]) < _sectors(nest, results[-1])):
        return max(team, _power_of_two(min(depth, WARP if threads > block else SECTOR))), True
    # Neighbouring results must still fill a sector, or a whole line where much is read.
    narrowest = min(WARP if depth > ENOUGH_THREADS // SECTOR else SECTOR, _power_of_two(count))
    return min(team, block // narrowest), False


def _loops(nest: Nest, stream: Axis | None) -> tuple[list[Axis], list[Axis], dict[Axis, Affine]]:
    """Return the axes of the results and of the sums, merged wherever they move together."""
    entries = [term.what.entry for term in nest.terms if isinstance(term.what, Iota | Inside)]
    for access in nest.accesses:
        guarded = (
            e for e, size in zip(access.index, access.shape, strict=True) if not e.fits(size)
        )
        entries += [flatten(access.index, access.shape), *guarded]
    inner = nest.reduced | nest.serial
    merged: dict[Axis, Affine] = {}
    loops = []
    for group in (set(nest.axes) - inner - {stream}, inner):
        runs = {axis: axis.extent for axis in sorted(group)}
        while pair := next(_mergeable(runs, entries), None):
            outer, inside = pair
            runs[inside] *= runs.pop(outer)
            merged[outer] = Affine()
        order = sorted(runs, key=lambda axis: _sectors(nest, axis), reverse=True)
        loops.append([Axis(axis.number, runs[axis]) for axis in order])
        merged.update(zip(order, map(Affine.of, loops[-1]), strict=True))
    return loops[0], loops[1], merged


def _mergeable(runs: dict[Axis, int], entries: list[Affine]) -> Iterator[tuple[Axis, Axis]]:
    for outer, inner in itertools.permutations(runs, 2):
        if all(e.coefficient(outer) == e.coefficient(inner) * runs[inner] for e in entries):
            yield outer, inner


def _sectors(nest: Nest, axis: Axis) -> tuple[float, int]:
    """Rate an axis as the one along which a warp lies: by the memory that the warp touches."""
    rarity = 1 / positions(nest.reduced)
    sectors, distance = 0.0, 0
    for access in nest.accesses:
        offset = flatten(access.index, access.shape)
        stride = sum(abs(scale) for other, scale in offset.terms if other.number == axis.number)
        is_repeated = not nest.reduced.isdisjoint(offset.axes)
        sectors += min(WARP, 1 + stride * WARP // SECTOR) * (1 if is_repeated else rarity)
        distance += stride
    return sectors, distance


def _power_of_two(most: int) -> int:
    return 1 << max(most.bit_length() - 1, 0)
