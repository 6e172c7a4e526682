"""What a data layer holds: an endless supply of batches."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from netrun.data.cursor import Cursor


class Feed(ABC):
    """Batches of records, with one array for each top of a data layer.

    The cursor chooses the records and a subclass reads them. `batch_size` may be set to any
    positive number between batches, for example to end a pass exactly on the last record.
    """

    def __init__(self, cursor: Cursor, batch_size: int) -> None:
        self.cursor = cursor
        self.batch_size = batch_size

    @property
    def size(self) -> int:
        """The number of records in one pass over the set."""
        return self.cursor.size

    def shapes(self) -> list[tuple[int, ...]]:
        """Return the shape of each top in the next batch."""
        return [(self.batch_size, *shape) for shape in self.record_shapes()]

    def fill(self, arrays: Sequence[np.ndarray]) -> None:
        """Write the next batch into C-ordered float32 arrays of `shapes()`, and advance.

        As in Caffe, a batch that reaches the end of the set goes on from its start.
        """
        self.read(self.cursor.take(self.batch_size), arrays)

    def rewind(self) -> None:
        """Go back to the first record of the first pass."""
        self.cursor.position = 0

    @abstractmethod
    def record_shapes(self) -> list[tuple[int, ...]]:
        """Return the shape of one record of each top."""

    @abstractmethod
    def read(self, records: np.ndarray, arrays: Sequence[np.ndarray]) -> None:
        """Write the records with these numbers into the rows of `arrays`."""
