"""The order in which a feed visits its records."""

from collections.abc import Sequence

import numpy as np


class Cursor:
    """An endless stream of record numbers, in which each epoch visits every record once.

    Records are numbered through consecutive groups, such as the files of a list. Shuffling
    permutes the groups and the records within each, so a reader needs one group at a time.

    The stream depends on `seed` alone, and `position` counts the records taken from it. Setting
    `position` therefore moves to any point of any epoch.
    """

    def __init__(
        self, group_sizes: Sequence[int], rng: np.random.Generator, *, shuffle: bool
    ) -> None:
        self.size = sum(group_sizes)
        self.seed = int(rng.integers(2**63)) if shuffle else None
        self.position = 0
        self._groups = np.split(np.arange(self.size), np.cumsum(group_sizes)[:-1])
        self._epoch = 0
        self._order = self._order_of(0)

    def take(self, count: int) -> np.ndarray:
        """Return the next `count` record numbers, running on into the next epoch if need be."""
        runs = []
        while count > 0:
            epoch, start = divmod(self.position, self.size)
            if epoch != self._epoch and self.seed is not None:
                self._epoch, self._order = epoch, self._order_of(epoch)
            run = self._order[start : start + count]
            runs.append(run)
            self.position += len(run)
            count -= len(run)
        return np.concatenate(runs)

    def _order_of(self, epoch: int) -> np.ndarray:
        if self.seed is None:
            return np.concatenate(self._groups)
        rng = np.random.default_rng([self.seed, epoch])
        groups = [self._groups[index] for index in rng.permutation(len(self._groups))]
        return np.concatenate([rng.permutation(group) for group in groups])
