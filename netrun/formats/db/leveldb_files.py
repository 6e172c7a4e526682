"""The two kinds of file in a LevelDB: logs of checksummed records, and tables of sorted blocks."""

import logging
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from netrun.formats.db.base import DamageError, read_extents
from netrun.formats.wire import varint

log = logging.getLogger("netrun")

_LOG_BLOCK = 32768
_LOG_HEADER = struct.Struct("<IHB")
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4

_TABLE_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER_BYTES = 48
_BLOCK_BYTES = 65536
_PLAIN, _SNAPPY = b"\0", b"\1"


class Handle(NamedTuple):
    """Where a block lies in its table, without the five bytes that follow it."""

    offset: int
    size: int


class Parser:
    """Reads LevelDB's varints and length-prefixed strings, front to back."""

    def __init__(self, data: bytes, position: int = 0) -> None:
        self.data, self.position = data, position

    def at_end(self) -> bool:
        return self.position >= len(self.data)

    def number(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            byte = self.data[self.position]
            self.position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise DamageError("a number has more than 64 bits")

    def string(self) -> bytes:
        size = self.number()
        self.position += size
        if self.position > len(self.data):
            raise DamageError("a string runs past the end of its record")
        return self.data[self.position - size : self.position]

    def handle(self) -> Handle:
        return Handle(self.number(), self.number())


def encode_string(data: bytes) -> bytes:
    return varint(len(data)) + data


def read_log(path: Path) -> Iterator[bytes]:
    """Yield the records of a log. As in LevelDB, an unfinished last one does not count."""
    parts: list[bytes] = []
    with path.open("rb") as file:
        while block := file.read(_LOG_BLOCK):
            position = 0
            while position + _LOG_HEADER.size <= len(block):
                checksum, size, kind = _LOG_HEADER.unpack_from(block, position)
                start = position + _LOG_HEADER.size
                position = start + size
                if not (kind or size):  # Space that was set aside and never used.
                    break
                if len(block) < position <= _LOG_BLOCK:
                    parts.append(b"")
                    break
                follows_on = (kind in (_MIDDLE, _LAST)) == bool(parts)
                if checksum != _checksum(block[start - 1 : position]) or not follows_on:
                    raise DamageError(f"a record in `{path.name}` fails its check")
                parts.append(block[start:position])
                if kind in (_WHOLE, _LAST):
                    yield b"".join(parts)
                    parts = []
    if parts:
        log.warning("`%s` ends inside a record: its last write was never finished", path)


def encode_log(record: bytes) -> bytes:
    """Return a log that holds one record."""
    room = _LOG_BLOCK - _LOG_HEADER.size
    parts = [record[start : start + room] for start in range(0, len(record), room)]
    kinds = [_WHOLE] if len(parts) == 1 else [_FIRST, *[_MIDDLE] * (len(parts) - 2), _LAST]
    return b"".join(
        _LOG_HEADER.pack(_checksum(bytes([kind]) + part), len(part), kind) + part
        for kind, part in zip(kinds, parts, strict=True)
    )


def read_block_handles(table: Path, file_size: int) -> list[Handle]:
    """Return where the data blocks of a table lie, in the order of their keys."""
    (footer,) = read_extents(table, [file_size - _FOOTER_BYTES], [file_size])
    if not footer.endswith(_TABLE_MAGIC):
        raise DamageError(f"`{table.name}` is not a table")
    parser = Parser(footer)
    parser.handle()  # That of the filters, which only speed up searches.
    index = read_block(table, parser.handle())
    return [Parser(index, start).handle() for _, start, _ in block_entries(index)]


def read_block(table: Path, handle: Handle) -> bytes:
    import cramjam

    (stored,) = read_extents(table, [handle.offset], [handle.offset + handle.size + 5])
    if struct.pack("<I", _checksum(stored[:-4])) != stored[-4:]:
        raise DamageError(f"the block at byte {handle.offset:,} of `{table.name}` fails its check")
    block, compression = stored[:-5], stored[-5:-4]
    if compression not in (_PLAIN, _SNAPPY):
        raise DamageError(f"`{table.name}` uses a compression other than Snappy")
    try:
        return bytes(cramjam.snappy.decompress_raw(block)) if compression == _SNAPPY else block
    except cramjam.DecompressionError as error:
        raise DamageError(f"a block of `{table.name}` cannot be unpacked: {error}") from None


def block_entries(block: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yield each key of a block, and where in the block its value starts and ends."""
    (restarts,) = struct.unpack("<I", block[-4:])
    end = len(block) - 4 * (restarts + 1)
    parser, key = Parser(block), b""
    while parser.position < end:
        shared, unshared, value_size = parser.number(), parser.number(), parser.number()
        start = parser.position + unshared
        key = key[:shared] + block[parser.position : start]
        parser.position = start + value_size
        yield key, start, parser.position


def encode_table(records: Iterable[tuple[bytes, bytes]]) -> bytearray:
    """Return a table of these sorted records."""
    table = bytearray()

    def add_block(entries: list[tuple[bytes, bytes]]) -> bytes:
        block, restarts = bytearray(), []
        for key, value in entries:
            restarts.append(len(block))
            block += varint(0) + varint(len(key)) + varint(len(value)) + key + value
        restarts = restarts or [0]
        block += struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))
        handle = varint(len(table)) + varint(len(block))
        block += _PLAIN
        table.extend(block + struct.pack("<I", _checksum(bytes(block))))
        return handle

    index = [(entries[-1][0], add_block(entries)) for entries in _blocks_of(records)]
    handles = add_block([]) + add_block(index)
    return table + handles.ljust(_FOOTER_BYTES - len(_TABLE_MAGIC), b"\0") + _TABLE_MAGIC


def _blocks_of(records: Iterable[tuple[bytes, bytes]]) -> Iterator[list[tuple[bytes, bytes]]]:
    entries, size = [], 0
    for key, value in records:
        entries.append((key, value))
        size += len(key) + len(value)
        if size >= _BLOCK_BYTES:
            yield entries
            entries, size = [], 0
    if entries:
        yield entries


def _checksum(data: bytes) -> int:
    """LevelDB's masked CRC-32C."""
    import google_crc32c

    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
