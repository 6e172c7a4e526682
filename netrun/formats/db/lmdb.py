"""LMDB: one file of pages that form a B+ tree.

The lmdb package writes it. Reading is done here, because that package kills the process on a file
that is cut short or damaged, and refuses a database that the user's script has open too.
"""

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netrun.errors import NetrunError
from netrun.formats.db.base import DamageError, Database, Writer, read_extents

MAX_KEY_BYTES = 511

_MAGIC, _VERSION = 0xBEEFC0DE, 1
_PAGE_HEADER, _NODE_HEADER = 16, 8
_BRANCH, _LEAF = 1, 2
# A leaf node's flag for a value that has pages of its own.
_OVERFLOWS = 1
# The tree's flag for keys with several values.
_DUPLICATES = 4
_MAX_DEPTH = 32


class _Meta(NamedTuple):
    """One of the two pages that start the file. That of the later transaction counts."""

    magic: int
    version: int
    page_size: int
    flags: int
    depth: int
    entries: int
    root: int
    transaction: int

    @staticmethod
    def read(file: Path, start: int) -> "_Meta":
        layout = struct.Struct("<16x II 16x I 44x 4x HH 24x QQ 8x Q")
        return _Meta(*layout.unpack(read_extents(file, [start], [start + layout.size])[0]))


class _Nodes(NamedTuple):
    """The nodes of some pages, in the order of their keys."""

    starts: np.ndarray
    """Where in the file each node is."""
    numbers: np.ndarray
    """The size of its value, or in a branch the low 32 bits of its child's page number."""
    flags: np.ndarray
    key_ends: np.ndarray
    pointers: np.ndarray
    """The eight bytes after its key: the first page of a value that overflows."""


class Lmdb(Database):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._reading():
            self._file = (path / "data.mdb" if path.is_dir() else path).absolute()
            self._meta = self._read_meta()
        # The columns are where a record's node starts, and where its value starts and ends.
        self._index = np.empty((self._meta.entries, 3), np.int64)
        # The pages yet to be visited on each level of the tree, from the root down.
        self._unvisited = [np.array([self._meta.root], np.uint64).astype(np.int64)]
        self._unvisited += [np.empty(0, np.int64)] * (self._meta.depth - 1)

    def count(self, limit: int) -> int:
        return min(self._meta.entries, limit)

    def _read_meta(self) -> _Meta:
        first = _Meta.read(self._file, 0)
        if (first.magic, first.version) != (_MAGIC, _VERSION):
            raise NetrunError(
                f"`{self.name}` is not a database of LMDB 0.9 from a 64-bit, little-endian machine"
            )
        if first.page_size not in (2**power for power in range(9, 17)):
            raise DamageError(f"it has pages of {first.page_size} bytes")
        second = _Meta.read(self._file, first.page_size)
        meta = second if second.transaction > first.transaction else first
        plausible = meta.depth <= _MAX_DEPTH and meta.entries < self._file.stat().st_size // 8
        if not plausible or second[:3] != first[:3]:
            raise DamageError("its header is impossible")
        if meta.flags & _DUPLICATES:
            raise NetrunError(f"`{self.name}` holds several values for a key, unlike Caffe's LMDBs")
        return meta

    def _index_more(self) -> int:
        if self._indexed == self._meta.entries:
            return 0
        level = len(self._unvisited) - 1
        nodes = self._peek(level)
        if (nodes.flags & ~_OVERFLOWS).any():
            raise NetrunError(f"`{self.name}` holds named databases, unlike Caffe's LMDBs")
        if len(nodes.starts) > self._meta.entries - self._indexed:
            raise DamageError("it holds more records than its header says")
        overflow_starts = nodes.pointers * self._meta.page_size + _PAGE_HEADER
        starts = np.where(nodes.flags, overflow_starts, nodes.key_ends)
        rows = np.stack([nodes.starts, starts, starts + nodes.numbers], axis=1)
        self._index[self._indexed : self._indexed + len(rows)] = rows
        self._advance(level)
        return len(rows)

    def _peek(self, level: int) -> _Nodes:
        """Return the nodes of the next few pages of a level, asking the level above for more."""
        if not len(self._unvisited[level]):
            if level == 0:
                raise DamageError("it holds fewer records than its header says")
            parents = self._peek(level - 1)
            self._unvisited[level] = parents.numbers | parents.flags << 32
            self._advance(level - 1)
        kind = _LEAF if level == len(self._unvisited) - 1 else _BRANCH
        return self._read_nodes(self._unvisited[level][: self._pages_at_once(level)], kind)

    def _advance(self, level: int) -> None:
        self._unvisited[level] = self._unvisited[level][self._pages_at_once(level) :]

    def _pages_at_once(self, level: int) -> int:
        return 128 if level == len(self._unvisited) - 1 else 1

    def _read_nodes(self, page_numbers: np.ndarray, kind: int) -> _Nodes:
        size = self._meta.page_size
        page_starts = page_numbers * size
        pages = read_extents(self._file, page_starts.tolist(), (page_starts + size).tolist())
        # Padded, so that eight bytes follow even the last key.
        raw = np.frombuffer(b"".join([*pages, bytes(8)]), np.uint8)
        words = raw[:-8].view("<u2").reshape(len(pages), -1)
        counts = (words[:, 6].astype(np.int64) - _PAGE_HEADER) // 2
        own_numbers = raw[:-8].view("<i8")[:: size // 8]
        sound = (own_numbers == page_numbers) & (words[:, 5] & kind != 0) & (counts > 0)
        if not sound.all():
            raise DamageError(f"page {page_numbers[~sound][0]:,} is not the one that was expected")

        page = np.repeat(np.arange(len(pages)), counts)
        slot = np.arange(len(page)) - (np.cumsum(counts) - counts)[page]
        offsets = words[page, _PAGE_HEADER // 2 + slot].astype(np.int64)
        headers = words[page[:, None], offsets[:, None] // 2 + np.arange(4)].astype(np.int64)
        low, high, flags, key_sizes = headers.T
        key_ends = offsets + _NODE_HEADER + key_sizes
        pointers = raw[(page * size + key_ends)[:, None] + np.arange(8)].view("<i8").ravel()
        base = page_starts[page]
        return _Nodes(base + offsets, low | high << 16, flags, base + key_ends, pointers)

    def _read_values(self, records: np.ndarray) -> list[bytes]:
        _, starts, ends = self._index[records].T.tolist()
        return read_extents(self._file, starts, ends)

    def _read_key(self, record: int) -> bytes:
        start = int(self._index[record, 0]) + _NODE_HEADER
        (size,) = struct.unpack("<H", read_extents(self._file, [start - 2], [start])[0])
        return read_extents(self._file, [start], [start + size])[0]


class LmdbWriter(Writer):
    def __init__(self, folder: Path) -> None:
        import lmdb

        super().__init__()
        try:
            self._environment = lmdb.open(str(folder), map_size=1 << 20)
        except lmdb.Error as error:
            raise OSError(str(error)) from None

    def close(self) -> None:
        self._environment.close()

    def _write(self, records: list[tuple[bytes, bytes]]) -> None:
        import lmdb

        while True:
            try:
                with self._environment.begin(write=True) as transaction:
                    transaction.cursor().putmulti(records, append=True)
                return
            except lmdb.MapFullError:
                # In small steps, because on Windows the file takes the size of the map.
                grown = self._environment.info()["map_size"] + self.CHUNK_BYTES
                self._environment.set_mapsize(grown)
            except lmdb.Error as error:
                raise OSError(str(error)) from None
