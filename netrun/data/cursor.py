"""The order in which a feed visits its records."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np


class Cursor(ABC):
    """An endless stream of record numbers, in which each epoch visits every record once.

    `position` counts the records taken from it. Setting it moves to any point of any epoch.
    """

    position = 0
    seed = 0

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of records in an epoch."""

    @abstractmethod
    def records(self, position: int, count: int) -> np.ndarray:
        """Return `count` numbers from `position` on. Several threads may ask at once."""


class InOrder(Cursor):
    """Visits the records as they are stored.

    `count_up_to(n)` is their number or n, whichever is less, so that a set which is slow to count
    is counted only as far as it is read.
    """

    def __init__(self, count_up_to: Callable[[int], int]) -> None:
        self._count_up_to = count_up_to

    @property
    def size(self) -> int:
        return self._count_up_to(sys.maxsize)

    def records(self, position: int, count: int) -> np.ndarray:
        return np.arange(position, position + count) % self._count_up_to(position + count)


class Shuffled(Cursor):
    """Visits the records in a new order each epoch, which depends on `seed` alone.

    Records are numbered through consecutive groups, such as the files of a list. The groups are
    permuted, and the records within each, so a reader needs one group at a time.
    """

    def __init__(self, group_sizes: Sequence[int], rng: np.random.Generator) -> None:
        self.seed = int(rng.integers(2**63))
        self._bounds = np.cumsum([0, *group_sizes])
        self._latest = ((0, -1), np.empty(0, int))

    @property
    def size(self) -> int:
        return int(self._bounds[-1])

    def records(self, position: int, count: int) -> np.ndarray:
        runs = []
        end = position + count
        while position < end:
            epoch, start = divmod(position, self.size)
            runs.append(self._order_of(epoch)[start : start + end - position])
            position += len(runs[-1])
        return np.concatenate(runs)

    def _order_of(self, epoch: int) -> np.ndarray:
        key = (self.seed, epoch)
        latest_key, order = self._latest
        if key != latest_key:
            rng = np.random.default_rng(key)
            groups = [self._bounds[n : n + 2] for n in rng.permutation(len(self._bounds) - 1)]
            order = np.concatenate([rng.permutation(np.arange(*group)) for group in groups])
            self._latest = (key, order)
        return order
