"""Tells what kind of data a path holds, and finds its test set and its class names."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from netrun.data.file_list import read_file_list
from netrun.data.idx_folder import has_idx_files
from netrun.data.sets import arrays, photos
from netrun.data.sets.base import (
    LABEL_WORDS,
    TEST_WORDS,
    TRAIN_WORDS,
    DataSet,
    Unlabelled,
    as_text,
    few,
    words,
)
from netrun.data.sets.databases import Records
from netrun.data.tables import IMAGE_NAME, Table
from netrun.data.text_lines import numbered_lines
from netrun.errors import NetrunError, did_you_mean
from netrun.formats.db import BACKENDS
from netrun.formats.diagnostics import Place
from netrun.formats.image import starts_like_image

CLASS_FILE = "classes.txt"

_SUFFIXES = (".csv", ".tsv", ".txt", ".npz", ".h5", ".hdf5")
_PACKED = re.compile(rb"PK\x03\x04|\x1f\x8b")
_in_use: WeakValueDictionary[Hashable, DataSet] = WeakValueDictionary()


def open_set(
    path: Path, label: str = "", columns: Sequence[str] = (), pairs: bool = True
) -> DataSet:
    """Return the data at `path`. Nets that read the same unchanged files share it.

    With `pairs`, a name such as `train.csv` brings a `val.csv` or `test.csv` beside it along.
    """
    if not os.path.exists(path):  # noqa: PTH110
        from netrun.data.downloads import how_to_fetch

        near = did_you_mean(str(path), map(str, path.parent.glob("*")))
        raise NetrunError(f"cannot find the data `{path}`", help=how_to_fetch(path) or near)
    files = path.absolute(), pairs, _last_change(path)
    if (data := _in_use.get((files, label, *columns))) is None:
        data = _open_with_test_set(path, label, columns, pairs)
        names = (path if path.is_dir() else path.parent) / CLASS_FILE
        if names.is_file() and names != path:
            data.class_names = [as_text(line) for _, line in numbered_lines(names)]
        for key in ((files, label, *columns), (files, data.label_source, *data.columns)):
            _in_use[key] = data
    return data


def _last_change(path: Path) -> int:
    """Return when the file, its neighbours or a class's folder last changed."""
    near = [*path.glob("*"), *path.glob("*/*/")] if path.is_dir() else path.parent.glob("*")
    latest = 0
    for each in (path, *near):
        with suppress(OSError):
            latest = max(latest, each.stat().st_mtime_ns * (each.name != "runs"))
    return latest


def _open_with_test_set(path: Path, label: str, columns: Sequence[str], pairs: bool) -> DataSet:
    inner = _train_part(path) if path.is_dir() and not _backend(path) else None
    path = inner or path
    data = _open(path, label, columns)
    for other in _test_parts(path) if data.test is None and (pairs or inner) else []:
        with suppress(Unlabelled):
            test = _open(other, data.label_source or label, data.columns)
            if test.train.labels is not None or data.train.labels is None:
                data.test = test.train
                data.notes += [f"The test set is `{other}`.", *test.notes]
                break
        data.notes.append(f"`{other}` has no labels, so it cannot be the test set.")
    return data


def _open(path: Path, label: str, columns: Sequence[str]) -> DataSet:
    if not path.is_dir():
        return _open_file(path, label, columns)
    if backend := _backend(path):
        return DataSet(Records(path, backend))
    if has_idx_files(path):
        return arrays.open_idx(path)
    inside = photos.entries(path)
    if files := [file for file in inside if file.suffix == ".npy"]:
        return arrays.open_npy(path, files, label)
    try:
        return photos.open_folder(path)
    except NetrunError as error:
        if meant := [x for x in inside if x.suffix in _SUFFIXES or _backend(x)]:
            error.help = f"did you mean `{meant[0]}`?"
        raise


def _open_file(path: Path, label: str, columns: Sequence[str]) -> DataSet:
    try:
        with path.open("rb") as file:
            start = file.read(12)
    except OSError as error:
        raise NetrunError(f"cannot read `{path}`: {error.strerror}") from None
    if start.startswith(b"\x93NUMPY"):
        return arrays.open_npy(path, [path, *_labels_beside(path)], label)
    if start.startswith(b"\x89HDF") or path.suffix in (".h5", ".hdf5"):
        return arrays.open_hdf5(path, [path], label)
    if path.suffix == ".npz":
        return arrays.open_npz(path, label)
    is_image = starts_like_image(start) and IMAGE_NAME.fullmatch(path.suffix)
    if is_image or path.suffix == ".mdb" or "idx" in words(path.name)[2:]:
        raise NetrunError(f"`{path}` is only a part of a data set", help="give the set's folder")
    if _PACKED.match(start):
        raise NetrunError(
            f"`{path}` is an archive or a workbook", help="unpack it, or save the sheet as CSV"
        )
    table = Table(path)
    line = table.lines[0][1]
    if line.strip('"').endswith((".h5", ".hdf5")):
        return arrays.open_hdf5(path, read_file_list(str(path), Place.nowhere()), label)
    if IMAGE_NAME.search(line):
        return photos.open_list(table, label)
    return arrays.open_table(table, label, columns)


def _backend(path: Path) -> str | None:
    return next((name for name, kind in BACKENDS.items() if (path / kind.telltale).is_file()), None)


def _train_part(folder: Path) -> Path | None:
    """Return the folder or the file in `folder` that is named for training, if there is one."""
    inside = photos.entries(folder)
    named = [path for path in inside if set(words(path.name)) & set(TRAIN_WORDS)]
    folders = list(filter(Path.is_dir, inside))
    # A folder of images beside others is a class: that of trains.
    sets = [
        path
        for path in filter(Path.is_dir, named)
        if _backend(path)
        or (
            any(map(Path.is_dir, photos.entries(path))) and (_test_parts(path) or folders == [path])
        )
    ]
    found = sets or [path for path in named if path.suffix in _SUFFIXES]
    if len(found) > 1:
        raise NetrunError(
            f"`{folder}` holds several sets: {few([x.name for x in found])}",
            help="give one of them",
        )
    return next(iter(found), None)


def _test_parts(train: Path) -> list[Path]:
    """Return the neighbours whose names differ from this one's by a word such as `test`."""
    own = words(train.name)
    if not set(own) & set(TRAIN_WORDS):
        return []
    wanted = [[word if each in TRAIN_WORDS else each for each in own] for word in TEST_WORDS]
    beside = photos.entries(train.parent)
    return [path for name in wanted for path in beside if words(path.name) == name]


def _labels_beside(inputs: Path) -> list[Path]:
    """For `x_train.npy`, find such as `y_train.npy`."""

    def part(path: Path) -> set[str]:
        return set(words(path.stem)) & {*TRAIN_WORDS, *TEST_WORDS}

    return [
        path
        for path in inputs.parent.glob("*.npy")
        if path != inputs
        and set(words(path.stem)) & set(LABEL_WORDS)
        and part(path) == part(inputs)
    ]
