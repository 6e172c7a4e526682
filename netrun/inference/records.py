"""Finds the records to predict on: in pictures, folders, tables and arrays."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from netrun.blob import describe_shape
from netrun.cell import Shape
from netrun.errors import NetrunError, did_you_mean
from netrun.formats.image import ENCODINGS

Inputs = str | os.PathLike[str] | np.ndarray | Mapping[str, Any] | Iterable[Any]

_TABLES = (".csv", ".tsv")
_ARRAYS = (".npy", ".npz")


@dataclass(frozen=True)
class Record:
    name: str
    content: Path | np.ndarray | dict[str, np.ndarray]
    """An image file, a (channels, height, width) array, or whole blobs by name."""
    short_name: Path
    """For files that are made of it: its path within the folder that was given, less the suffix."""

    @property
    def is_picture(self) -> bool:
        if isinstance(self.content, np.ndarray):
            return len(self.content) in (1, 3) and 1 not in self.content.shape[1:]
        return isinstance(self.content, Path)


def find_records(inputs: Inputs, shape: Shape | None, columns: Iterable[str]) -> Iterator[Record]:
    """Yield records of about this `shape`. With None, each array is a whole blob."""
    single = not isinstance(inputs, list | tuple | Iterator)
    given: Any = [inputs] if single else inputs
    for number, item in enumerate(given):
        if hasattr(item, "getbands"):  # An image of Pillow's, in any mode.
            item = item.convert("L" if shape and shape[0] == 1 else "RGB")
        if not isinstance(item, str | os.PathLike):
            name = "array" if single else f"array{number}"
            yield from _in_arrays(item, name, name, shape)
        elif (path := Path(item)).is_dir():
            yield from _in_folder(path)
        elif not path.exists():
            others = map(str, path.parent.glob("*"))
            raise NetrunError(f"cannot find `{path}`", help=did_you_mean(str(path), others))
        elif path.suffix.lower() in _TABLES:
            yield from _in_table(path, shape, list(columns))
        elif path.suffix.lower() in _ARRAYS:
            yield from _in_array_file(path, shape)
        else:
            yield Record(str(path), path, Path(path.stem))


def read_arrays(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            content = np.load(file)
            return content if isinstance(content, np.ndarray) else dict(content)
    # NumPy passes on whatever zipfile, zlib and its own parser raise.
    except Exception as error:
        raise NetrunError(f"cannot read `{path}` as NumPy's arrays: {error}") from None


def _in_folder(folder: Path) -> Iterator[Record]:
    files = [
        file
        for file in sorted(path.relative_to(folder) for path in folder.rglob("*.*"))
        if file.suffix[1:].lower() in ENCODINGS
        and not any(part.startswith(".") for part in file.parts)
    ]
    if not files:
        raise NetrunError(f"there are no pictures in `{folder}`")
    return (Record(str(folder / file), folder / file, file.with_suffix("")) for file in files)


def _in_table(path: Path, shape: Shape | None, columns: list[str]) -> Iterator[Record]:
    from netrun.data.tables import read_columns

    if not columns:
        raise NetrunError(
            f"`{path}` is a table, but the net was not trained on one",
            help="save the rows with `numpy.save`",
        )
    rows = read_columns(path, columns)
    return _in_arrays(rows.reshape(len(rows), -1), str(path), path.stem, shape)


def _in_array_file(path: Path, shape: Shape | None) -> Iterator[Record]:
    """Of an archive's arrays, take those that hold records, and so not the labels."""
    arrays = read_arrays(path)
    if shape is None or not isinstance(arrays, dict):
        return _in_arrays(arrays, str(path), path.stem, shape)
    records: list[Record] = []
    errors = []
    for number, (key, array) in enumerate(arrays.items()):
        try:
            records += _in_arrays(array, f"{path}:{key}", f"{path.stem}-{number}", shape)
        except NetrunError as error:
            errors.append(error)
    if not records:
        raise errors[0] if errors else NetrunError(f"`{path}` holds no arrays")
    return iter(records)


def _in_arrays(arrays: Any, name: str, stem: str, shape: Shape | None) -> Iterator[Record]:
    if isinstance(arrays, Mapping) or shape is None:
        named = arrays.items() if isinstance(arrays, Mapping) else [("", arrays)]
        yield Record(name, {key: _numbers(array, name) for key, array in named}, Path(stem))
        return
    records, is_batch = _as_records(_numbers(arrays, name), shape, name)
    for n, record in enumerate(records):
        names = (f"{name}[{n}]", f"{stem}-{n}") if is_batch else (name, stem)
        yield Record(names[0], record, Path(names[1]))


def _numbers(array: Any, name: str) -> np.ndarray:
    if (values := np.asarray(array)).dtype.kind not in "biuf" or not values.size:
        raise NetrunError(f"`{name}` holds no numbers")
    return values


def _as_records(array: np.ndarray, shape: Shape, name: str) -> tuple[np.ndarray, bool]:
    """Return an array as (records, channels, height, width), and whether it was a batch."""
    size = math.prod(shape)
    if len(shape) == 3 and min(shape[1:]) > 1 and array.shape[-1:] != (size,):
        if pictures := _as_pictures(array, shape[0]):
            return pictures
    elif (is_batch := array.ndim > 0 and math.prod(array.shape[1:]) == size) or array.size == size:
        return array.reshape(-1, *(shape if len(shape) == 3 else (1, 1, size))), is_batch
    raise NetrunError(
        f"`{name}` is {describe_shape(array.shape)}, "
        f"but the net takes records of {describe_shape(shape)}"
    )


def _as_pictures(array: np.ndarray, channels: int) -> tuple[np.ndarray, bool] | None:
    """Tell one picture from a batch. The layout is then read as `--data` reads it."""
    from netrun.data.sets.arrays import as_images

    if not (array.ndim in (3, 4) or (array.ndim == 2 and channels == 1)):
        return None
    has_channels = len(array) == channels or array.shape[-1] <= 4
    is_batch = array.ndim == 4 or (array.ndim == 3 and not has_channels)
    batch = array if is_batch else array[None]
    if batch.ndim == 3 or batch.shape[1] != channels:
        batch = as_images(batch)
    fits = batch.shape[1] == channels or {batch.shape[1], channels} == {1, 3}
    return (batch, is_batch) if fits else None
