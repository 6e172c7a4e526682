"""Records in arrays: NumPy, HDF5, IDX and CSV files."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from netrun.data.idx_folder import IdxPair, find_idx_set
from netrun.data.sets.base import (
    LABEL_WORDS,
    TEST_WORDS,
    TRAIN_WORDS,
    DataSet,
    Examples,
    Shape,
    Unlabelled,
    few,
    words,
)
from netrun.data.sources import Images
from netrun.data.tables import Table
from netrun.errors import NetrunError, did_you_mean
from netrun.formats.idx import read_idx

_INPUT_WORDS = ("x", "data", "image", "images", "features", "input", "inputs")
_ROW_NUMBERS = ("", "#", "id", "index", "unnamed: 0")


class Rows(Examples):
    """The rows of an array, which `take` fetches from memory or from disk."""

    def __init__(
        self, take: Callable[[np.ndarray], np.ndarray], size: int, labels: Any, what: str
    ) -> None:
        if not size:
            raise NetrunError(f"{what} has no rows")
        self._take, self.size, self._what = take, size, what
        self.labels = None if labels is None else _checked_labels(np.asarray(labels), size, what)
        self._shape = self._images(np.array([0])).shape[1:]

    @staticmethod
    def of(array: np.ndarray, labels: Any, what: str) -> Rows:
        return Rows(array.__getitem__, len(array) if array.ndim else 0, labels, what)

    def shape_of(self, record: int) -> Shape:
        return self._shape

    def read(self, records: np.ndarray, shape: Shape) -> Images:
        return self._fitted(self._images(records), records, shape)

    def describe(self, record: int) -> str:
        return f"row {record:,} of {self._what}"

    def contents(self) -> Iterator[bytes]:
        return (row.tobytes() for records in self._in_pieces() for row in self._take(records))

    def _images(self, records: np.ndarray) -> np.ndarray:
        rows = self._take(records)
        if rows.dtype.kind not in "biuf" or rows.ndim > 4 or not rows.size:
            raise NetrunError(
                f"{self._what} holds {rows.dtype} in rows of the shape {rows.shape[1:]}",
                help="give real numbers, as (N, features), (N, H, W), (N, C, H, W) or (N, H, W, C)",
            )
        if rows.dtype.kind == "f" and not np.isfinite(rows).all():
            bad = records[np.isfinite(rows).reshape(len(rows), -1).all(1).argmin()]
            raise NetrunError(f"{self.describe(bad)} holds NaN or infinity")
        return as_images(rows)


def as_images(rows: np.ndarray) -> np.ndarray:
    """Return an array of records as (N, channels, height, width), with colours as BGR."""
    if rows.ndim < 3:
        return rows.reshape(len(rows), -1, 1, 1)
    if rows.ndim == 3:
        return rows[:, None]
    if rows.shape[3] in (1, 3) and rows.shape[1] > 4 and rows.shape[2] > 1:
        # Channels last is Pillow's and Keras's layout, in which they are RGB.
        return rows.transpose(0, 3, 1, 2)[:, ::-1]
    return rows


def open_idx(folder: Path) -> DataSet:
    def read(pair: IdxPair) -> Rows:
        return Rows.of(read_idx(pair.images), read_idx(pair.labels), f"`{pair.images}`")

    files = find_idx_set(folder)
    return DataSet(read(files.train), read(files.test))


def open_npz(path: Path, label: str) -> DataSet:
    with _reading(path, "NumPy"), np.load(path) as archive:
        return _from_arrays(path, {name: np.asarray(x) for name, x in archive.items()}, label)


def open_npy(path: Path, files: Sequence[Path], label: str) -> DataSet:
    """Read the arrays in these files, which `path` stands for."""
    arrays = {}
    for file in files:
        with _reading(file, "NumPy"):
            arrays[file.stem] = np.asarray(np.load(file, mmap_mode="r"))
    return _from_arrays(path, arrays, label)


def open_hdf5(path: Path, files: Sequence[Path], label: str) -> DataSet:
    """Read one HDF5 file, or the several that `path` lists."""
    import h5py

    from netrun.data.hdf5 import MEMORY_BUDGET, Hdf5Loader, check_files_agree
    from netrun.data.hdf5_file import Hdf5File

    shapes: dict[str, Shape] = {}
    with _reading(files[0], "HDF5"), h5py.File(files[0], "r") as first:
        first.visititems(lambda name, x: shapes.update({name: getattr(x, "shape", None) or ()}))

    def read_labels(name: str) -> Iterator[np.ndarray]:
        for file in files:
            with _reading(file, "HDF5"), h5py.File(file, "r") as opened:
                labels = opened[name]
                is_text = h5py.check_string_dtype(labels.dtype)
                yield labels.asstr("utf-8")[()].astype(str) if is_text else labels[()]

    def read(inputs: str, labels: str | None) -> Rows:
        # Shuffled batches take rows from all the files, so all stay in memory or none does.
        opened = [Hdf5File(file, [inputs], MEMORY_BUDGET) for file in files]
        if sum(file.nbytes for file in opened) > MEMORY_BUDGET:
            opened = [Hdf5File(file, [inputs], 0) for file in files]
        check_files_agree(opened, [inputs])
        loader = Hdf5Loader(opened)
        return Rows(
            lambda records: loader.load(records, 0)[0],
            sum(file.rows for file in opened),
            labels and np.concatenate(list(read_labels(labels))),
            f"`{inputs}` in `{path}`",
        )

    return _from_names(path, shapes, label, read)


def open_table(table: Table, label: str, columns: Sequence[str]) -> DataSet:
    """Read `columns`, or all that hold numbers, with the labels in the column `label`."""
    filled = [n for n in range(len(table.names)) if table.sampled(n)]
    usable = [n for n in filled if table.names[n].casefold() not in _ROW_NUMBERS]
    if len(usable) < 2 - bool(columns):
        raise NetrunError(
            f"`{table.path}` is neither a list of images nor a table of two columns or more",
            help="a table has a column of labels, and columns of numbers, divided by commas",
        )
    if not any(map(table.holds_numbers, usable)):
        raise NetrunError(f"`{table.path}` has no rows of numbers")
    try:
        target = table.column(label) if label else _guess_label(table, usable)
    except NetrunError as error:
        raise Unlabelled(error.message, help=error.help) from None
    inputs = [table.column(name) for name in columns]
    notes = [] if label else [f"The labels are the column `{table.names[target]}`; see --label."]
    if not inputs:
        inputs = [n for n in usable if n != target and table.holds_numbers(n)]
        taken = {target, *inputs}
        if left := [name for n, name in enumerate(table.names) if name and n not in taken]:
            notes.append(f"Left out the column {few(left)}: text, gaps or row numbers.")
    if not inputs or target in inputs:
        raise NetrunError(f"`{table.path}` has no columns of numbers apart from its labels")
    names = [table.names[n] for n in inputs]
    rows = Rows.of(table.numbers(inputs), table.labels(target), f"`{table.path}`")
    return DataSet(rows, label_source=table.names[target], columns=names, notes=notes)


def _guess_label(table: Table, columns: list[int]) -> int:
    names = {table.names[n].casefold(): n for n in columns}
    # Beside an `x`, a `y` may be a coordinate.
    named = [names[x] for x in LABEL_WORDS if x in names and not (x == "y" and "x" in names)]
    if named:
        return named[0]
    texts = [n for n in columns if not table.holds_numbers(n)]
    # The table may be sorted by class, so its first rows do not tell.
    values: dict[int, set[str]] = {n: set() for n in (*texts, columns[-1])}
    for _, cells in table.rows():
        for number, seen in values.items():
            seen.add(cells[number])
    # Text that is the same in all rows, or differs in all, is no class.
    classes = [n for n in texts if 1 < len(values[n]) < len(table.lines)]
    first, *_, last = [n for n in columns if n in classes or n not in texts] * 2 or columns * 2
    # The last pixel of an image is often blank throughout.
    is_blank = len(columns) > 63 and len(values[columns[-1]]) == 1
    return first if is_blank or (first in classes and last not in classes) else last


def _from_arrays(path: Path, arrays: Mapping[str, np.ndarray], label: str) -> DataSet:
    def read(inputs: str, labels: str | None) -> Rows:
        return Rows.of(arrays[inputs], labels and arrays[labels], f"`{inputs}` in `{path}`")

    return _from_names(path, {name: array.shape for name, array in arrays.items()}, label, read)


def _from_names(
    path: Path, shapes: Mapping[str, Shape], label: str, read: Callable[[str, str | None], Rows]
) -> DataSet:
    """Tell inputs from labels, and training from testing, by the arrays' names and sizes."""
    arrays = [name for name, shape in shapes.items() if shape]

    def having(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
        return [name for name in names if set(words(name)) & set(wanted)]

    def choose(names: list[str]) -> tuple[str, str | None]:
        given = [name for name in names if label and set(words(label)) <= set(words(name))]
        if label and not given:
            raise Unlabelled(
                f"`{path}` has no array `{label}`",
                help=did_you_mean(label, names) or f"it has {few(names)}",
            )
        labels = [label] if label in names else given or having(names, LABEL_WORDS)
        inputs = [name for name in names if name not in labels]
        inputs = having(inputs, _INPUT_WORDS) or inputs
        if not labels and len(names) == 2 and len({shapes[name][0] for name in names}) == 1:
            by_size = sorted(names, key=lambda name: (name not in inputs, -np.prod(shapes[name])))
            inputs, labels = by_size[:1], by_size[1:]
        if len(inputs) == 1:
            labels = [name for name in labels if shapes[name][0] == shapes[inputs[0]][0]] or labels
        if len(inputs) != 1 or len(labels) > 1:
            raise NetrunError(
                f"cannot tell inputs from labels among {few(names) or 'nothing'} in `{path}`",
                help="name them `x` and `y`, or `x_train`, `y_train`, `x_test` and `y_test`",
            )
        return inputs[0], next(iter(labels), None)

    train = having(arrays, TRAIN_WORDS)
    test = next(filter(None, (having(arrays, [word]) for word in TEST_WORDS)), []) if train else []
    return DataSet(read(*choose(train or arrays)), read(*choose(test)) if test else None, (), label)


def _checked_labels(labels: np.ndarray, size: int, what: str) -> np.ndarray:
    if labels.shape[:1] != (size,) or not labels.size:
        raise NetrunError(f"{what} has {size:,} rows, but its labels have the shape {labels.shape}")
    labels = labels.ravel() if labels.size == size else labels
    if labels.dtype.kind in "SU" and labels.ndim == 1:
        return np.char.decode(labels, errors="replace") if labels.dtype.kind == "S" else labels
    if labels.dtype.kind not in "biuf" or not np.isfinite(labels).all():
        raise NetrunError(f"the labels for {what} are neither finite numbers nor names")
    return labels.astype(float) if labels.ndim == 1 else labels


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (NetrunError, MemoryError):
        raise
    # Damage reaches several parsers and decompressors, each with errors of its own.
    except Exception as error:
        pickled = "pickle" in str(error) or "Python objects" in str(error)
        cause = "it holds Python objects, and reading those would run code" if pickled else error
        raise NetrunError(
            f"cannot read `{path}` as a {kind} file: {cause}",
            help="save plain arrays of numbers or strings" if pickled else None,
        ) from None
