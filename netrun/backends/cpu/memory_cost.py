"""What it costs to fetch a float, by how long ago it was last used."""

from collections.abc import Sequence

LEVELS = ((96 * 1024, 0.33), (2 * 1024 * 1024, 0.55))
"""The floats that L2 and L3 can be relied on to hold, and the cycles that one costs beyond them."""


def price(floats: float, levels: Sequence[tuple[int, float]] = LEVELS) -> float:
    """Return what a float costs when so many have gone through the caches since its last use."""
    return sum(cycles / (1 + (size / max(floats, 1)) ** 2) for size, cycles in levels)
