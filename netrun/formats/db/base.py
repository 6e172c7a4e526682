"""What the readers and the writers of all databases have in common."""

import struct
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from netrun.errors import NetrunError


class DamageError(Exception):
    """A database's bytes do not follow its format."""


class Database(ABC):
    """Records in the order of their keys, numbered from 0. Several threads may read at once.

    A reader learns where records lie only as far as they are asked for, and keeps no file open.
    So a database of any size opens at once, and `fork` shares nothing.
    """

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._lock = threading.Lock()
        self._indexed = 0

    @property
    def size(self) -> int:
        """The number of records. LevelDB does not store it, and is read to its end to find out."""
        return self.count(sys.maxsize)

    def count(self, limit: int) -> int:
        """Return the number of records, or `limit` if that is less."""
        self._index_up_to(limit)
        return min(self._indexed, limit)

    def values(self, records: np.ndarray) -> list[bytes]:
        """Return the values of the records with these numbers."""
        self._index_up_to(int(records.max()) + 1)
        with self._reading():
            return self._read_values(records)

    def key(self, record: int) -> bytes:
        self._index_up_to(record + 1)
        with self._reading():
            return self._read_key(record)

    def _index_up_to(self, count: int) -> None:
        if self._indexed < count:
            with self._lock, self._reading():
                while self._indexed < count and (found := self._index_more()):
                    self._indexed += found

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            file = error.filename or self.name
            raise NetrunError(f"cannot read `{file}`: {error.strerror}") from None
        except (DamageError, struct.error, IndexError) as error:
            cause = error if isinstance(error, DamageError) else "an entry runs past its end"
            raise NetrunError(
                f"the database `{self.name}` is damaged: {cause}",
                help="it may be cut short: copy it or make it again",
            ) from None

    @abstractmethod
    def _index_more(self) -> int:
        """Locate some more records and return how many, which is 0 only at the end.

        If this raises, the next call must do the same or else carry on without a gap.
        """

    @abstractmethod
    def _read_values(self, records: np.ndarray) -> list[bytes]: ...

    @abstractmethod
    def _read_key(self, record: int) -> bytes: ...


class Writer(ABC):
    """Fills a new database with records, whose keys must ascend."""

    CHUNK_BYTES = 16 << 20

    def __init__(self) -> None:
        self.count = 0
        self._last_key = b""
        self._pending: list[tuple[bytes, bytes]] = []
        self._pending_bytes = 0

    def put(self, key: bytes, value: bytes) -> None:
        if key <= self._last_key:
            raise NetrunError(f"the key {key!r} does not come after {self._last_key!r}")
        self._last_key = key
        self.count += 1
        self._pending.append((key, value))
        self._pending_bytes += len(key) + len(value)
        if self._pending_bytes >= self.CHUNK_BYTES:
            self._flush()

    def finish(self) -> None:
        """Make the database whole."""
        self._flush()

    def close(self) -> None:  # noqa: B027
        """Let go of the files, finished or not."""

    def _flush(self) -> None:
        if self._pending:
            self._write(self._pending)
        self._pending, self._pending_bytes = [], 0

    @abstractmethod
    def _write(self, records: list[tuple[bytes, bytes]]) -> None: ...


def read_extents(path: Path, starts: list[int], ends: list[int]) -> list[bytes]:
    """Return these ranges of a file's bytes, with one read if they lie close together."""
    first, last = min(starts), max(ends)
    with path.open("rb", buffering=0) as file:
        if first < 0 or last > file.seek(0, 2):
            raise DamageError(f"`{path.name}` ends before byte {last:,}")
        if last - first <= 2 * (sum(ends) - sum(starts)) <= 8 << 20:
            file.seek(first)
            span = file.read(last - first)
            return [span[a - first : b - first] for a, b in zip(starts, ends, strict=True)]
        extents = []
        for start, end in zip(starts, ends, strict=True):
            file.seek(start)
            extents.append(file.read(end - start))
        return extents
