"""Caffe's binary files, and the arrays in them."""

import io
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, EncodeError, Message
from numpy.typing import ArrayLike, NDArray

from netrun.errors import NetrunError
from netrun.formats import wire
from netrun.formats.atomic import atomic_write
from netrun.formats.stored import Arrays, StoredBlob, Unread, Weights, change_detector
from netrun.proto.caffe_pb2 import (
    BlobProto,
    LayerParameter,
    NetParameter,
    V0LayerParameter,
    V1LayerParameter,
)

__all__ = [
    "StoredBlob",
    "array_from_blob",
    "blob_from_array",
    "encode_caffemodel",
    "read_binary",
    "read_weights",
    "write_binary",
    "write_pieces",
]

M = TypeVar("M", bound=Message)
Stream = io.BufferedReader | io.BytesIO
Reopen = Callable[[], AbstractContextManager[Stream]]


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

_HDF5_MAGIC = b"\x89HDF"
_USE_HDF5 = "use HDF5: `snapshot_format: HDF5` in a solver, or `net.save_hdf5`"

# How the files that get mistaken for weights begin.
_LOOKALIKES = {
    _HDF5_MAGIC: "it is an HDF5 file",
    b"\x1f\x8b": "it is a gzip archive: unpack it first",
    b"PK\x03\x04": "it is a zip archive: unpack it first",
    b"version https://git-lfs": "it is a Git LFS pointer: fetch the file with `git lfs pull`",
    b"<": "it looks like a web page: download the file again",
    b"\x08": "it looks like a solver state or a mean file",
    b"name:": "it looks like a prototxt",
    b"layer": "it looks like a prototxt",
    b"#": "it looks like a prototxt",
}


def array_from_blob(blob: BlobProto) -> NDArray[np.float32]:
    """Return a blob's values as a new array of its shape, which is 4-D for a legacy blob."""
    try:
        return _decode_blob(blob).array
    except DecodeError as error:
        raise NetrunError(str(error)) from None


def blob_from_array(data: ArrayLike, diff: ArrayLike | None = None) -> BlobProto:
    """Return a float32 blob of `data`, with `diff` as its gradient."""
    pieces = _encode_blob(data, diff)
    if wire.size_of(pieces) > wire.MAX_MESSAGE_BYTES:
        raise NetrunError(f"an array of shape {np.shape(data)} exceeds the 2 GB of a BlobProto")
    # Parsing packed floats is one memcpy; `extend` would box each of them.
    return BlobProto.FromString(b"".join(pieces))


def read_weights(path: str | os.PathLike[str]) -> Weights:
    """Return the blobs of each layer in a caffemodel, binary or HDF5, by the layer's name.

    A layer without blobs has an empty list. Of layers that share a name, the last with blobs wins.
    """
    path = Path(path)
    weights: Weights = {}
    with _decoding(path, "caffemodel") as file:
        if file.peek().startswith(_HDF5_MAGIC):
            from netrun.formats.hdf5_weights import read_hdf5_weights

            return read_hdf5_weights(path)
        reopen = partial(_reopen, path.absolute(), change_detector(path))
        for field in wire.fields(file, 0, file.seek(0, os.SEEK_END)):
            if field.number in _LAYER_FORMATS and field.wire_type == wire.DELIMITED:
                name, blobs = _read_layer(file, field, _LAYER_FORMATS[field.number], reopen)
                weights[name] = blobs or weights.get(name, [])
        if not weights:
            raise DecodeError("it holds no layers")
    return weights


def encode_caffemodel(
    name: str, layers: Iterable[tuple[LayerParameter, Sequence[Arrays]]]
) -> list[wire.Piece]:
    """Encode layers, which hold no blobs, with their params. The pieces are views of the arrays."""
    pieces: list[wire.Piece] = [NetParameter(name=name).SerializeToString()]
    for spec, params in layers:
        layer: list[wire.Piece] = [spec.SerializeToString()]
        for arrays in params:
            layer += wire.delimited(LayerParameter.BLOBS_FIELD_NUMBER, _encode_blob(*arrays))
        pieces += wire.delimited(NetParameter.LAYER_FIELD_NUMBER, layer)
    return pieces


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
    write_pieces(path, [encoded])


def write_pieces(path: str | os.PathLike[str], pieces: Sequence[wire.Piece]) -> None:
    """Write an encoded message as a binary file, atomically."""
    if (size := wire.size_of(pieces)) > wire.MAX_MESSAGE_BYTES:
        raise NetrunError(
            f"cannot write `{path}`: its {size:,} bytes exceed the 2 GB of Caffe's binary format",
            help=_USE_HDF5,
        )
    with atomic_write(path) as file:
        file.writelines(pieces)


def _encode_blob(data: ArrayLike, diff: ArrayLike | None = None) -> list[wire.Piece]:
    pieces: list[wire.Piece] = []
    for number, values in ((_DATA, data), (_DIFF, diff)):
        if values is not None and np.size(values):
            pieces += wire.delimited(number, [np.ascontiguousarray(values, "<f4").data])
    return [*pieces, BlobProto(shape={"dim": np.shape(data)}).SerializeToString()]


def _reopen(path: Path, check_unchanged: Callable[[], None]) -> AbstractContextManager[Stream]:
    check_unchanged()
    return _decoding(path, "caffemodel")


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
    file: Stream, layer: wire.Field, numbers: _LayerFormat, reopen: Reopen
) -> tuple[str, list[StoredBlob | None]]:
    name = ""
    blobs: list[StoredBlob | None] = []
    for field in wire.fields(file, layer.start, layer.end):
        if field.wire_type != wire.DELIMITED:
            continue
        if field.number == numbers.v0_layer:
            return _read_layer(file, field, _V0, reopen)
        if field.number == numbers.name:
            name = wire.read(file, field.start, field.end).decode(errors="backslashreplace")
        elif field.number == numbers.blobs:
            try:
                blobs.append(_read_blob(file, field.start, field.end, reopen))
            except DecodeError as error:
                raise DecodeError(f"in layer {name!r}, {error}") from None
    return name, blobs


def _decode_blob(blob: BlobProto) -> StoredBlob:
    encoded = blob.SerializeToString()
    stream = io.BytesIO(encoded)
    return _read_blob(stream, 0, len(encoded), lambda: nullcontext(stream))


def _read_blob(stream: Stream, start: int, end: int, reopen: Reopen) -> StoredBlob:
    """Read the shape of an encoded BlobProto, and note where its values lie."""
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
    count = sum(run.end - run.start for run in runs[number]) / np.dtype(dtype).itemsize
    if count != math.prod(shape) or min(shape, default=0) < 0:
        raise DecodeError(f"a blob of shape {tuple(shape)} holds {count:.12g} values")
    try:
        np.broadcast_to(np.float32(0), shape)
    except ValueError as error:
        raise DecodeError(f"a blob has an impossible shape: {error}") from None
    values = Unread(tuple(shape), partial(_read_values, reopen, runs[number], dtype))
    return StoredBlob(values, legacy)


def _read_values(reopen: Reopen, runs: list[wire.Field], dtype: str, out: np.ndarray) -> None:
    flat = out.reshape(-1)
    values = flat if flat.dtype == dtype else np.empty(flat.size, dtype)
    raw, filled = values.view(np.uint8).data, 0
    with reopen() as stream:
        for run in runs:
            stream.seek(run.start)
            filled += stream.readinto(raw[filled : filled + run.end - run.start])
        if filled < raw.nbytes:
            raise DecodeError("the file shrank while it was being read")
    if values is not flat:
        flat[...] = values
