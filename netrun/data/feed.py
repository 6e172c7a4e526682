"""What a data layer holds: an endless supply of batches."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from netrun.data.cursor import Cursor
from netrun.data.prefetch import Prefetcher

Batch = list[np.ndarray]
"""An array for each top of a data layer, with a row for each record."""

LARGE_BATCH = 1 << 20
"""The number of values from which merely reading a batch takes long enough to earn a thread.

Below it, starting the thread and handing it the GIL cost the net more time than they save.
"""


class Bookmark(NamedTuple):
    """All that decides which batches a feed gives from now on."""

    position: int
    order_seed: int
    transform_seed: int


class Shard(NamedTuple):
    """The part of a feed that one of several ranks reads."""

    rank: int = 0
    ranks: int = 1
    consecutive: bool = False
    """Whether it reads on from a place of its own. Otherwise the ranks take records in turn."""


class _Request(NamedTuple):
    position: int
    records: int
    stride: int


class Loader(ABC):
    """Turns record numbers into a batch."""

    seed = 0

    @abstractmethod
    def load(self, records: np.ndarray, position: int) -> Batch:
        """Return the batch, in which whatever is random depends on `seed` and `position` alone.

        `position` counts the records that came before. So a batch is the same whenever, and on
        whichever thread, it is loaded.
        """

    def batches_ahead(self, batch_size: int) -> int:
        """Return how many batches should now be loading at once, each on a thread."""
        return 0


class Feed:
    """Batches of records: the cursor chooses them and the loader reads them.

    `batch_size` may be set to any positive number between batches, for example to end a pass
    exactly on the last record. So may the cursor's position, which counts the records of all ranks.
    """

    def __init__(self, loader: Loader, cursor: Cursor, batch_size: int) -> None:
        self.cursor = cursor
        self.batch_size = batch_size
        self.loader = loader
        self.shard = Shard()
        self._prefetcher = Prefetcher(partial(_load, loader, cursor))
        self._request: _Request | None = None
        self._batch: Batch = []

    @property
    def size(self) -> int:
        """The number of records in one pass over the set."""
        return self.cursor.size

    @property
    def bookmark(self) -> Bookmark:
        return Bookmark(self.cursor.position, self.cursor.seed, self.loader.seed)

    def go_to(self, bookmark: Bookmark) -> None:
        self._prefetcher.clear()
        self._request = None
        self.cursor.position, self.cursor.seed, self.loader.seed = bookmark

    def shapes(self) -> list[tuple[int, ...]]:
        """Return the shape of each top in the next batch."""
        return [array.shape for array in self._next_batch()]

    def fill(self, arrays: Sequence[np.ndarray]) -> None:
        """Write the next batch into arrays of `shapes()`, and advance.

        As in Caffe, a batch that reaches the end of the set goes on from its start.
        """
        for array, values in zip(arrays, self._next_batch(), strict=True):
            array[...] = values
        self._request, self._batch = None, []
        self.cursor.position += self.batch_size * self.shard.ranks
        if ahead := self.loader.batches_ahead(self.batch_size):
            self._prefetcher.expect([self._request_after(n) for n in range(ahead)])

    def rewind(self) -> None:
        """Go back to the first record of the first pass."""
        self.cursor.position = 0

    def _next_batch(self) -> Batch:
        request = self._request_after(0)
        if request != self._request:
            self._batch, self._request = self._prefetcher.get(request), request
        return self._batch

    def _request_after(self, batches: int) -> _Request:
        (rank, ranks, consecutive), size = self.shard, self.batch_size
        position = self.cursor.position + batches * size * ranks
        if ranks == 1 or not consecutive:
            return _Request(position + rank, size, ranks)
        first_batch = -(-self.size // size) * rank // ranks
        return _Request((first_batch + position // (size * ranks)) * size, size, 1)


def _load(loader: Loader, cursor: Cursor, request: _Request) -> Batch:
    position, count, stride = request
    return loader.load(cursor.records(position, (count - 1) * stride + 1)[::stride], position)
