"""IDX, the array format of MNIST: a type code, the shape, then big-endian values in C order."""

import gzip
import math
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from netrun.errors import NetrunError

_DTYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_MAX_AXES = 32
_PIECE_BYTES = 1 << 20
_DAMAGED = "the file is incomplete or damaged; get a new copy"


def read_idx(path: Path) -> np.ndarray:
    """Return the array in an IDX file, gzipped or not, in the file's own element type."""
    try:
        with path.open("rb") as file:
            # The name does not tell: some browsers unpack a download and leave it called `.gz`.
            gzipped = file.peek().startswith(_GZIP_MAGIC)
            stream = gzip.GzipFile(fileobj=file) if gzipped else file
            dtype, shape = _read_header(stream, path)
            return _read_values(stream, path, dtype, shape)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise NetrunError(f"cannot unpack `{path}`: {error}", help=_DAMAGED) from error
    except OSError as error:
        raise NetrunError(f"cannot read `{path}`: {error.strerror}") from error


def write_idx(path: Path, array: np.ndarray) -> None:
    """Write an array of bytes, gzipped if the name says so, with no time or name in the header."""
    content = struct.pack(f">HBB{array.ndim}I", 0, 0x08, array.ndim, *array.shape)
    content += array.astype(np.uint8, casting="safe").tobytes()
    with path.open("wb") as file:
        is_gzip = path.suffix == ".gz"
        with gzip.GzipFile("", "wb", fileobj=file, mtime=0) if is_gzip else file as stream:
            stream.write(content)


def _read_header(stream: BufferedIOBase, path: Path) -> tuple[np.dtype, tuple[int, ...]]:
    zeros, type_code, axes = _unpack(">HBB", stream, path)
    if zeros != 0 or type_code not in _DTYPES or not 1 <= axes <= _MAX_AXES:
        start = struct.pack(">HBB", zeros, type_code, axes)
        raise NetrunError(f"`{path}` is not an IDX file: it starts with {start!r}")
    shape = _unpack(f">{axes}I", stream, path)
    if 0 in shape:
        raise NetrunError(f"`{path}` is empty: its header gives the shape {shape}")
    return np.dtype(_DTYPES[type_code]), shape


def _unpack(layout: str, stream: BufferedIOBase, path: Path) -> tuple[int, ...]:
    try:
        return struct.unpack(layout, stream.read(struct.calcsize(layout)))
    except struct.error:
        raise NetrunError(f"`{path}` ends inside its IDX header", help=_DAMAGED) from None


def _read_values(
    stream: BufferedIOBase, path: Path, dtype: np.dtype, shape: tuple[int, ...]
) -> np.ndarray:
    promised = math.prod(shape) * dtype.itemsize
    # Piece by piece, so that memory follows what the file holds and not what its header claims.
    data = bytearray()
    while len(data) <= promised and (piece := stream.read(_PIECE_BYTES)):
        data += piece
    if len(data) != promised:
        held = f"only {len(data):,}" if len(data) < promised else "more"
        raise NetrunError(
            f"the header of `{path}` promises {promised:,} bytes for the shape {shape}, "
            f"but the file holds {held}",
            help=_DAMAGED,
        )
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
