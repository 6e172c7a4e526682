"""Just enough of protobuf's wire format to move large arrays in and out of messages whole.

protobuf's own parser would hold a file in memory several times over, and would reject the forks'
layers, whose field numbers mean something else in Caffe's schema.
"""

from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5

MAX_MESSAGE_BYTES = 2**31 - 1
"""The most that protobuf's parsers read, Caffe's included."""

Piece = bytes | memoryview

_FIXED_SIZES = {FIXED64: 8, FIXED32: 4}


class Field(NamedTuple):
    """A field whose value is the bytes from `start` up to `end` of a stream."""

    number: int
    wire_type: int
    start: int
    end: int


def fields(stream: BinaryIO, start: int, end: int) -> Iterator[Field]:
    """Yield the fields of the message between two offsets, without reading their values."""
    position = start
    while position < end:
        stream.seek(position)
        number, wire_type = divmod(_read_varint(stream), 8)
        start = stream.tell()
        if wire_type == VARINT:
            _read_varint(stream)
            position = stream.tell()
        elif wire_type == DELIMITED:
            size = _read_varint(stream)
            start = stream.tell()
            position = start + size
        elif wire_type in _FIXED_SIZES:
            position = start + _FIXED_SIZES[wire_type]
        else:
            raise DecodeError(f"byte {position:,} does not start a field")
        if number == 0:
            raise DecodeError(f"the field before byte {start:,} has no number")
        if position > end:
            raise DecodeError(f"a field runs on to byte {position:,}, past the end at {end:,}")
        yield Field(number, wire_type, start, position)


def read(stream: BinaryIO, start: int, end: int) -> bytes:
    stream.seek(start)
    return stream.read(end - start)


def delimited(number: int, pieces: Sequence[Piece]) -> list[Piece]:
    """Encode a string, a message or a packed array as the field `number`, without copying it."""
    return [varint(number * 8 + DELIMITED) + varint(size_of(pieces)), *pieces]


def size_of(pieces: Sequence[Piece]) -> int:
    return sum(memoryview(piece).nbytes for piece in pieces)


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def _read_varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        if not (byte := stream.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError(f"a number is unfinished at byte {stream.tell():,}")
