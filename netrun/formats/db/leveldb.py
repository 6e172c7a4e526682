"""LevelDB: sorted tables on several levels, a log of the latest writes, and a manifest of both.

Its own library has no wheels for some systems, so the format is read and written here.
"""

import heapq
import re
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netrun.errors import NetrunError
from netrun.formats.atomic import atomic_write
from netrun.formats.db.base import DamageError, Database, Writer
from netrun.formats.db.leveldb_files import (
    Handle,
    Parser,
    block_entries,
    encode_log,
    encode_string,
    encode_table,
    read_block,
    read_block_handles,
    read_log,
)
from netrun.formats.wire import varint

_ORDER = b"leveldb.BytewiseComparator"
_LAST_LEVEL = 6
# The kinds of entry in a manifest.
_COMPARATOR, _LOG, _NEXT_FILE, _LAST_SEQUENCE, _COMPACTION, _DELETED_TABLE, _NEW_TABLE = range(1, 8)
_PREVIOUS_LOG = 9
# A write's tag is its sequence number times 256, plus this unless it deletes its key.
_PUT = 1
_IN_LOG = -1


class _Table(NamedTuple):
    level: int
    first_key: bytes
    number: int
    size: int


# A key, minus its tag so that its latest write sorts first, and its value's location: the number
# of a table, a block's offset and size, and a start and an end in that block. A value from the
# logs has _IN_LOG and its number among them.
_Write = tuple[bytes, int, tuple[int, int, int, int, int]]


class LevelDb(Database):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._folder = path.absolute()
        self._logged: list[tuple[bytes, bytes]] = []
        self._locations = array("q")
        with self._reading():
            self._tables, logs = _read_manifest(self._folder)
            self._paths = {table.number: _table_path(self._folder, table) for table in self._tables}
            self._log_writes = self._replay(logs)
        self._live: Iterator[_Write] | None = None

    def _replay(self, logs: list[Path]) -> list[_Write]:
        """Keep the logs' values in memory, as LevelDB does, and return their writes, sorted."""
        latest = {key: (tag, value) for log in logs for key, tag, value in _logged_writes(log)}
        self._logged = [(key, latest[key][1]) for key in sorted(latest)]
        keys = enumerate(key for key, _ in self._logged)
        return [(key, -latest[key][0], (_IN_LOG, number, 0, 0, 0)) for number, key in keys]

    def _index_more(self) -> int:
        # A generator that has raised would seem to have ended, so it is started anew.
        live, self._live = self._live, None
        if live is None:
            del self._locations[5 * self._indexed :]
            writes = _live_writes(self._tables, self._paths, self._log_writes)
            live = islice(writes, self._indexed, None)
        found = [location for _, _, location in islice(live, 64)]
        self._locations.extend(field for location in found for field in location)
        self._live = live
        return len(found)

    def _read_values(self, records: np.ndarray) -> list[bytes]:
        values = []
        block, block_at = b"", None
        for record in records.tolist():
            table, offset, size, start, end = self._locations[5 * record : 5 * record + 5]
            if table == _IN_LOG:
                values.append(self._logged[offset][1])
                continue
            if block_at != (table, offset):
                block = read_block(self._paths[table], Handle(offset, size))
                block_at = (table, offset)
            values.append(block[start:end])
        return values

    def _read_key(self, record: int) -> bytes:
        table, offset, size, start, _ = self._locations[5 * record : 5 * record + 5]
        if table == _IN_LOG:
            return self._logged[offset][0]
        entries = block_entries(read_block(self._paths[table], Handle(offset, size)))
        return next(key[:-8] for key, value_start, _ in entries if value_start == start)


def _read_manifest(folder: Path) -> tuple[list[_Table], list[Path]]:
    """Return the tables that make up the database, and the logs that are not yet in them."""
    name = (folder / "CURRENT").read_text("ascii", "replace").strip()
    if not re.fullmatch(r"MANIFEST-\d+", name):
        raise DamageError("`CURRENT` does not name a manifest")
    tables: dict[tuple[int, int], _Table] = {}
    numbers: dict[int, int] = {}
    for record in read_log(folder / name):
        edit = Parser(record)
        while not edit.at_end():
            kind = edit.number()
            if kind in (_LOG, _PREVIOUS_LOG, _NEXT_FILE, _LAST_SEQUENCE):
                numbers[kind] = edit.number()
            elif kind == _NEW_TABLE:
                level, number, size = edit.number(), edit.number(), edit.number()
                first_key, _ = edit.string(), edit.string()
                tables[level, number] = _Table(level, first_key, number, size)
            elif kind == _DELETED_TABLE:
                tables.pop((edit.number(), edit.number()), None)
            elif kind == _COMPACTION:
                edit.number()
                edit.string()
            elif kind != _COMPARATOR:
                raise DamageError(f"`{name}` has an entry of the unknown kind {kind}")
            elif edit.string() != _ORDER:
                raise NetrunError(f"`{folder}` has its own order of keys, unlike Caffe's LevelDBs")
    if _LOG not in numbers:
        raise DamageError(f"`{name}` names no log")
    logs = {int(path.stem): path for path in folder.glob("*.log") if path.stem.isdecimal()}
    current = [n for n in sorted(logs) if n >= numbers[_LOG] or n == numbers.get(_PREVIOUS_LOG)]
    return list(tables.values()), [logs[number] for number in current]


def _table_path(folder: Path, table: _Table) -> Path:
    for suffix in ("ldb", "sst"):
        if (path := folder / f"{table.number:06}.{suffix}").exists():
            return path
    raise DamageError(f"`{table.number:06}.ldb` is missing")


def _logged_writes(log: Path) -> Iterator[tuple[bytes, int, bytes]]:
    for batch in read_log(log):
        first, count = struct.unpack_from("<QI", batch)
        parser = Parser(batch, 12)
        for sequence in range(first, first + count):
            kind, key = parser.number(), parser.string()
            yield key, sequence << 8 | kind, parser.string() if kind == _PUT else b""


def _live_writes(
    tables: list[_Table], paths: dict[int, Path], logged: list[_Write]
) -> Iterator[_Write]:
    """Yield the latest write of each key, in the order of the keys, unless it is a deletion."""
    # The tables of level 0 overlap. Those of any other level follow each other.
    runs = defaultdict(list)
    for table in sorted(tables, key=lambda table: _split_key(table.first_key)):
        runs[table.level or -table.number].append(table)
    previous = None
    for write in heapq.merge(logged, *(_table_writes(run, paths) for run in runs.values())):
        key, minus_tag, _ = write
        if key != previous and -minus_tag & 0xFF == _PUT:
            yield write
        previous = key


def _table_writes(tables: list[_Table], paths: dict[int, Path]) -> Iterator[_Write]:
    previous = None
    for table in tables:
        for handle in read_block_handles(paths[table.number], table.size):
            for key, start, end in block_entries(read_block(paths[table.number], handle)):
                # Caffe's convert_mnist_data writes each key up to 60 times.
                if key[:-8] != previous:
                    previous, minus_tag = _split_key(key)
                    yield previous, minus_tag, (table.number, *handle, start, end)


def _split_key(tagged: bytes) -> tuple[bytes, int]:
    return tagged[:-8], -int.from_bytes(tagged[-8:], "little")


class LevelDbWriter(Writer):
    """Writes tables straight to the last level, where LevelDB will never need to compact them."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._table_entries: list[bytes] = []

    def finish(self) -> None:
        super().finish()
        number = len(self._table_entries) + 1
        numbers = (_LOG, 0, _NEXT_FILE, number + 1, _LAST_SEQUENCE, 1)
        edit = [varint(_COMPARATOR), encode_string(_ORDER), *map(varint, numbers)]
        self._save(f"MANIFEST-{number:06}", encode_log(b"".join(edit + self._table_entries)))
        self._save("CURRENT", b"MANIFEST-%06d\n" % number)

    def _write(self, records: list[tuple[bytes, bytes]]) -> None:
        tag = struct.pack("<Q", 1 << 8 | _PUT)
        table = encode_table((key + tag, value) for key, value in records)
        number = len(self._table_entries) + 1
        self._save(f"{number:06}.ldb", table)
        entry = [*map(varint, (_NEW_TABLE, _LAST_LEVEL, number, len(table)))]
        entry += [encode_string(key + tag) for key, _ in (records[0], records[-1])]
        self._table_entries.append(b"".join(entry))

    def _save(self, name: str, content: bytes | bytearray) -> None:
        with atomic_write(self._folder / name) as file:
            file.write(content)
