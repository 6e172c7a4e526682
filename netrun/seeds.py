"""The one source of randomness: fillers, shuffling, crops and dropout all draw from it."""

from __future__ import annotations

import numpy as np

# Made on first use, since `np.random` takes a while to import.
_sequence: np.random.SeedSequence | None = None
_rank = 0


def set_random_seed(seed: int) -> None:
    """Make the nets built from now on repeatable."""
    global _sequence
    _sequence = np.random.SeedSequence(int(seed) % 2**64)


def set_rank(rank: int) -> None:
    """Make the same seed give other streams on each rank. Those of rank 0 are a lone process's."""
    global _rank
    _rank = rank


def new_generator() -> np.random.Generator:
    """Return a stream that is independent of all others, so that its use shifts none of them."""
    global _sequence
    _sequence = _sequence or np.random.SeedSequence()
    return np.random.Generator(np.random.PCG64(_sequence.spawn(1)[0]).jumped(_rank))
