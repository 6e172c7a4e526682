"""Places a graph without cycles in rows, with few crossings and straight chains."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

GAP = 18
_ORDERING_SWEEPS = 4


@dataclass(eq=False)
class Spot:
    """A place in a row: a box, or a point at which a longer line passes through."""

    box: int | None
    width: float = 0
    x: float = 0
    """Its centre."""
    above: list[Spot] = field(default_factory=list)
    below: list[Spot] = field(default_factory=list)


def arrange(inputs: Sequence[Sequence[int]], width: float) -> list[list[Spot]]:
    """Return rows of spots. Box n reads the earlier boxes `inputs[n]`. Lines join adjacent rows."""
    rows = _rows(inputs, width)
    for row in rows:
        _place(row, [0.0] * len(row), [1.0] * len(row))
    for sweep in range(_ORDERING_SWEEPS + 1):
        for row in rows[::-1] if sweep % 2 else rows:
            _order(row, by_above=not sweep % 2)
    for row in rows:
        _place(row, [*map(_wish, row)], [*map(_insistence, row)])
    return rows


def _rows(inputs: Sequence[Sequence[int]], width: float) -> list[list[Spot]]:
    depths: list[int] = []
    readers: list[list[int]] = [[] for _ in inputs]
    for box, sources in enumerate(inputs):
        depths.append(max((depths[source] + 1 for source in sources), default=0))
        for source in sources:
            readers[source].append(box)
    for box, sources in enumerate(inputs):
        if not sources:
            depths[box] = min((depths[reader] - 1 for reader in readers[box]), default=0)

    rows: list[list[Spot]] = [[] for _ in range(max(depths, default=0) + 1)]
    spots = [Spot(box, width) for box in range(len(inputs))]
    for box, depth in enumerate(depths):
        rows[depth].append(spots[box])
        # All readers of a box branch from one line.
        line = [spots[box]]
        for reader in readers[box]:
            while depth + len(line) < depths[reader]:
                rows[depth + len(line)].append(point := Spot(None))
                _join(line[-1], point)
                line.append(point)
            _join(line[depths[reader] - depth - 1], spots[reader])
    return rows


def _join(upper: Spot, lower: Spot) -> None:
    upper.below.append(lower)
    lower.above.append(upper)


def _order(row: list[Spot], by_above: bool) -> None:
    """Sort a row by where its neighbours are. Lines that tie with boxes pass on their right."""

    def key(spot: Spot) -> tuple[float, bool]:
        neighbours = (spot.above if by_above else spot.below) or [spot]
        return fmean(other.x for other in neighbours), spot.box is None

    row.sort(key=key)
    _place(row, [0.0] * len(row), [1.0] * len(row))


def _wish(spot: Spot) -> float:
    """A spot belongs under the one above it, and a join under where its branches parted."""
    ancestors = set(spot.above)
    while len(ancestors) > 1:
        ancestors = {upper for ancestor in ancestors for upper in ancestor.above}
    return fmean([other.x for other in ancestors or spot.above] or [0])


def _insistence(spot: Spot) -> float:
    """A chain stays straight, a fan spreads, and lines give way to boxes."""
    if spot.box is None or not spot.above:
        return 1e-6
    return 1e6 if len(spot.above) == 1 and spot.above[0].below == [spot] else 1


def _place(row: list[Spot], wishes: list[float], weights: list[float]) -> None:
    """Put spots as near to their wishes as their order allows. Those that collide move as one."""
    offsets, end = [], 0.0
    groups: list[tuple[int, float, float]] = []  # The number of spots, their weight and shift.
    for spot, wish, weight in zip(row, wishes, weights, strict=True):
        offsets.append(end + spot.width / 2)
        end += spot.width + GAP
        count, shift = 1, wish - offsets[-1]
        while groups and groups[-1][2] > shift:
            more, their_weight, their_shift = groups.pop()
            shift = (shift * weight + their_shift * their_weight) / (weight + their_weight)
            count, weight = count + more, weight + their_weight
        groups.append((count, weight, shift))
    shifts = (shift for count, _, shift in groups for _ in range(count))
    for spot, offset, shift in zip(row, offsets, shifts, strict=True):
        spot.x = offset + shift
