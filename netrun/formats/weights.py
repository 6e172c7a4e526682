"""Caffe's binary files, and the arrays in them."""

import io
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, EncodeError, Message
from numpy.typing import ArrayLike, NDArray

from netrun.errors import NetrunError
from netrun.formats import wire
from netrun.formats.atomic import atomic_write
from netrun.proto.caffe_pb2 import (
    BlobProto,
    LayerParameter,
    NetParameter,
    V0LayerParameter,
    V1LayerParameter,
)

M = TypeVar("M", bound=Message)


class _LayerFormat(NamedTuple):
    """The numbers of the only fields of a stored layer that are read."""

    name: int
    blobs: int
    v0_layer: int | None = None


_V0 = _LayerFormat(V0LayerParameter.NAME_FIELD_NUMBER, V0LayerParameter.BLOBS_FIELD_NUMBER)
_LAYER_FORMATS = {
    NetParameter.LAYER_FIELD_NUMBER: _LayerFormat(
        LayerParameter.NAME_FIELD_NUMBER, LayerParameter.BLOBS_FIELD_NUMBER
    ),
    NetParameter.LAYERS_FIELD_NUMBER: _LayerFormat(
        V1LayerParameter.NAME_FIELD_NUMBER,
        V1LayerParameter.BLOBS_FIELD_NUMBER,
        V1LayerParameter.LAYER_FIELD_NUMBER,
    ),
}

_DATA, _DIFF = BlobProto.DATA_FIELD_NUMBER, BlobProto.DIFF_FIELD_NUMBER
_DOUBLE_DATA = BlobProto.DOUBLE_DATA_FIELD_NUMBER
_ARRAYS = (_DATA, _DIFF, _DOUBLE_DATA, BlobProto.DOUBLE_DIFF_FIELD_NUMBER)
_UNPACKED = ((_DATA, wire.FIXED32), (_DOUBLE_DATA, wire.FIXED64))
_LEGACY_AXES = ("num", "channels", "height", "width")

# How the files that get mistaken for weights begin.
_LOOKALIKES = {
    b"\x89HDF": "it is an HDF5 file",
    b"\x1f\x8b": "it is a gzip archive: unpack it first",
    b"PK\x03\x04": "it is a zip archive: unpack it first",
    b"version https://git-lfs": "it is a Git LFS pointer: fetch the file with `git lfs pull`",
    b"<": "it looks like a web page: download the file again",
    b"\x08": "it looks like a solver state or a mean file",
    b"name:": "it looks like a prototxt",
    b"layer": "it looks like a prototxt",
    b"#": "it looks like a prototxt",
}


@dataclass(frozen=True, eq=False)
class StoredBlob:
    """A blob from a file. A `legacy` one has four axes, whatever its layer's blob had."""

    array: NDArray[np.float32]
    legacy: bool = False

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether Caffe would load this blob into one of `shape`."""
        padding = (1,) * (4 - len(shape)) if self.legacy else ()
        return self.array.shape == (*padding, *shape)


def array_from_blob(blob: BlobProto) -> NDArray[np.float32]:
    """Return a blob's values as a new array of its shape, which is 4-D for a legacy blob."""
    try:
        return _decode_blob(blob).array
    except DecodeError as error:
        raise NetrunError(str(error)) from None


def blob_from_array(data: ArrayLike, diff: ArrayLike | None = None) -> BlobProto:
    """Return a float32 blob of `data`, with `diff` as its gradient."""
    blob = BlobProto()
    blob.shape.dim.extend(np.shape(data))
    for number, values in ((_DATA, data), (_DIFF, diff)):
        if values is not None:
            # Parsing packed floats is one memcpy; `extend` would box each of them.
            blob.MergeFromString(wire.delimited(number, np.ascontiguousarray(values, "<f4").data))
    return blob


def read_weights(path: str | os.PathLike[str]) -> dict[str, list[StoredBlob]]:
    """Return the blobs of each layer in a caffemodel, by name and in the file's order.

    A layer without blobs has an empty list. Of layers that share a name, the last with blobs wins.
    """
    weights: dict[str, list[StoredBlob]] = {}
    with _decoding(Path(path), "caffemodel") as file:
        for field in wire.fields(file, 0, file.seek(0, os.SEEK_END)):
            if field.number in _LAYER_FORMATS and field.wire_type == wire.DELIMITED:
                name, blobs = _read_layer(file, field, _LAYER_FORMATS[field.number])
                weights[name] = blobs or weights.get(name, [])
        if not weights:
            raise DecodeError("it holds no layers")
    return weights


def read_binary(path: str | os.PathLike[str], message_type: type[M]) -> M:
    """Return the message in a binary file, such as a solver state or a mean image."""
    with _decoding(Path(path), f"binary {message_type.__name__}") as file:
        message = message_type.FromString(file.read())
        if not message.ListFields():
            raise DecodeError("it holds none of the fields")
    return message


def write_binary(path: str | os.PathLike[str], message: Message) -> None:
    """Write a message as a binary file, atomically."""
    try:
        encoded = message.SerializeToString()
    except EncodeError as error:
        raise NetrunError(f"cannot write `{path}`: {error}") from None
    with atomic_write(path) as file:
        file.write(encoded)


@contextmanager
def _decoding(path: Path, what: str) -> Iterator[io.BufferedReader]:
    """Open a file, and turn a failure to read or decode it into an error that says what it is."""
    try:
        with path.open("rb") as file:
            head = file.peek()
            yield file
    except OSError as error:
        raise NetrunError(f"cannot read `{path}`: {error.strerror or error}") from None
    except DecodeError as error:
        guesses = (guess for start, guess in _LOOKALIKES.items() if head.startswith(start))
        help = next(guesses, "it may be cut short or damaged: copy or download it again")
        raise NetrunError(f"`{path}` is not a valid {what}: {error}", help=help) from None


def _read_layer(
    file: io.BufferedReader, layer: wire.Field, numbers: _LayerFormat
) -> tuple[str, list[StoredBlob]]:
    name, blobs = "", []
    for field in wire.fields(file, layer.start, layer.end):
        if field.wire_type != wire.DELIMITED:
            continue
        if field.number == numbers.v0_layer:
            return _read_layer(file, field, _V0)
        if field.number == numbers.name:
            name = wire.read(file, field.start, field.end).decode(errors="backslashreplace")
        elif field.number == numbers.blobs:
            try:
                blobs.append(_read_blob(file, field.start, field.end))
            except DecodeError as error:
                raise DecodeError(f"in layer {name!r}, {error}") from None
    return name, blobs


def _decode_blob(blob: BlobProto) -> StoredBlob:
    encoded = blob.SerializeToString()
    return _read_blob(io.BytesIO(encoded), 0, len(encoded))


def _read_blob(stream: io.BufferedReader | io.BytesIO, start: int, end: int) -> StoredBlob:
    """Read an encoded BlobProto: its values straight into an array, and the rest by protobuf."""
    header = BlobProto()
    runs: dict[int, list[wire.Field]] = {number: [] for number in _ARRAYS}
    position = start
    for field in wire.fields(stream, start, end):
        if (field.number, field.wire_type) in _UNPACKED:
            # Some writers tag every value. protobuf packs them far faster than this loop could.
            return _decode_blob(BlobProto.FromString(wire.read(stream, start, end)))
        if field.number in runs and field.wire_type == wire.DELIMITED:
            runs[field.number].append(field)
        else:
            header.MergeFromString(wire.read(stream, position, field.end))
        position = field.end

    number, dtype = (_DOUBLE_DATA, "<f8") if runs[_DOUBLE_DATA] else (_DATA, "<f4")
    legacy = any(header.HasField(axis) for axis in _LEGACY_AXES)
    shape = [getattr(header, axis) for axis in _LEGACY_AXES] if legacy else list(header.shape.dim)
    raw = _read_runs(stream, runs[number])
    count = raw.size / np.dtype(dtype).itemsize
    if count != math.prod(shape) or min(shape, default=0) < 0:
        raise DecodeError(f"a blob of shape {tuple(shape)} holds {count:.12g} values")
    try:
        array = raw.view(dtype).reshape(shape)
    except ValueError as error:
        raise DecodeError(f"a blob has an impossible shape: {error}") from None
    return StoredBlob(array.astype(np.float32, copy=False), legacy)


def _read_runs(stream: io.BufferedReader | io.BytesIO, runs: list[wire.Field]) -> NDArray[np.uint8]:
    raw = np.empty(sum(run.end - run.start for run in runs), np.uint8)
    filled = 0
    for run in runs:
        stream.seek(run.start)
        filled += stream.readinto(raw.data[filled : filled + run.end - run.start])
    if filled < raw.size:
        raise DecodeError("the file shrank while it was being read")
    return raw
