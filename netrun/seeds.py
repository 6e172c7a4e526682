"""The one source of randomness: fillers, shuffling, crops and dropout all draw from it."""

import numpy as np

_sequence = np.random.SeedSequence()


def set_random_seed(seed: int) -> None:
    """Make the nets built from now on repeatable."""
    global _sequence
    _sequence = np.random.SeedSequence(int(seed) % 2**64)


def new_generator() -> np.random.Generator:
    """Return a stream that is independent of all others, so that its use shifts none of them."""
    return np.random.default_rng(_sequence.spawn(1)[0])
