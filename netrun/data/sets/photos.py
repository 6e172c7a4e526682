"""Image files: in a folder for each class, or named by a list."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from netrun.data.prefetch import stop_if_unwanted
from netrun.data.sets.base import LABEL_WORDS, DataSet, Examples, Shape, Unlabelled, as_text, few
from netrun.data.sources import Images, blaming
from netrun.data.tables import IMAGE_NAME, Table
from netrun.data.text_lines import numbered_lines
from netrun.errors import NetrunError
from netrun.formats.image import decode_fitted, starts_like_image, stored_shape

_LITTER = re.compile(r"\..*|__MACOSX|Thumbs\.db|desktop\.ini|@eaDir")
_LISTED = re.compile(rf'"?(.*{IMAGE_NAME.pattern})"?(?:[\s,;|]+"?(?P<label>.*?)"?)?', re.IGNORECASE)


class Photos(Examples):
    decodes = True

    def __init__(self, folder: Path, names: Sequence[str], labels: np.ndarray | None) -> None:
        self._folder, self._absolute, self._names = folder, folder.absolute(), names
        self.size, self.labels = len(names), labels

    def shape_of(self, record: int) -> Shape:
        with self._content(record) as content:
            return stored_shape(content)

    def read(self, records: np.ndarray, shape: Shape) -> Images:
        if shape[0] not in (1, 3):
            raise NetrunError(f"images have 1 channel or 3, but the net takes {shape[0]}")
        images = []
        for record in records:
            stop_if_unwanted()
            with self._content(record) as content:
                images.append(decode_fitted(content, shape))
        return images

    def describe(self, record: int) -> str:
        return f"the image `{self._folder / self._names[record]}`"

    def contents(self) -> Iterator[bytes]:
        # A file's size and its middle tell it apart without the cost of reading it all.
        for name in self._names:
            try:
                with (self._absolute / name).open("rb") as file:
                    size = file.seek(0, os.SEEK_END)
                    file.seek(max(size // 2 - 2048, 0))
                    yield b"%d %b" % (size, file.read(4096))
            except OSError:
                yield os.fsencode(name)

    def lots(self) -> np.ndarray:
        # Going by name, few images change sides when others are added or removed.
        sums = np.array([zlib.crc32(os.fsencode(name)) for name in self._names], np.uint32)
        return sums * np.uint32(2654435761)

    @contextmanager
    def _content(self, record: int) -> Iterator[bytes]:
        with blaming(self.describe(record)):
            try:
                yield (self._absolute / self._names[record]).read_bytes()
            except OSError as error:
                raise NetrunError(error.strerror or str(error)) from None
            except NetrunError as error:
                raise NetrunError(error.message, help="remove or replace the file") from None


def entries(folder: Path) -> list[Path]:
    """List a folder, without the hidden files that systems leave in it."""
    try:
        return sorted(path for path in folder.iterdir() if not _LITTER.fullmatch(path.name))
    except OSError as error:
        raise NetrunError(f"cannot list the folder `{folder}`: {error.strerror}") from None


def open_folder(folder: Path) -> DataSet:
    """Each folder inside `folder` is a class. Without any, the images have no labels."""
    images: list[str] = []
    others: list[str] = []
    for name in _files(folder):
        (images if _is_image(folder / name) else others).append(name)
    if not images:
        raise NetrunError(
            f"found no data in `{folder}`" + f", which holds {few(others)}" * bool(others),
            help="give a folder with a folder of images for each class, or a list of images, "
            "IDX files, a NumPy, CSV or HDF5 file, or a database",
        )
    notes = [f"Left out {few(others)}: not images of a known format."] if others else []
    sorted_in = [name for name in images if "/" in name]
    if not sorted_in:
        return DataSet(Photos(folder, images, None), notes=notes)
    if loose := [name for name in images if "/" not in name]:
        notes.append(f"Left out {few(loose)}: not in a class's folder.")
    labels = _as_labels([name.partition("/")[0] for name in sorted_in])
    return DataSet(Photos(folder, sorted_in, labels), notes=notes)


def open_list(table: Table, label: str) -> DataSet:
    """Read a table with a column of image files, or lines of a path, spaces and a label."""
    columns = [n for n in range(len(table.names)) if table.sampled(n)]
    paths = [n for n in columns if all(map(_is_image_name, table.sampled(n)))]
    # Paths and labels may hold spaces, so those do not divide columns.
    if paths and len(columns) > 1 and table.separator != " ":
        usual = [n for n in columns if table.names[n].casefold() in LABEL_WORDS]
        last = [n for n in columns if n != paths[0]][-1]
        column = table.column(label) if label else [*usual, last][0]
        listed = [(line, cells[paths[0]].strip()) for line, cells in table.rows()]
        labels: np.ndarray | None = table.labels(column)
    else:
        listed, labels = _read_lines(table.path)
    names = [name.replace("\\", "/") for _, name in listed]
    folder = _find_folder(table.path, names)
    for (line, _), name in zip(listed, names, strict=True):
        if not os.path.isfile(folder / name):  # noqa: PTH113
            raise NetrunError(
                f"cannot find the image `{name}` (line {line} of `{table.path}`)",
                help=f"tried {(folder / name).absolute()}",
            )
    return DataSet(Photos(folder, names, labels))


def _read_lines(path: Path) -> tuple[list[tuple[int, str]], np.ndarray | None]:
    found: list[tuple[int, str, str]] = []
    for number, line in numbered_lines(path):
        if line.split()[0] == "#":
            continue
        if match := _LISTED.fullmatch(line):
            found.append((number, match[1], match["label"] or ""))
        # What comes before the first image is a title.
        elif found:
            raise NetrunError(f"line {number} of `{path}` names no image file: {line[:60]!r}")
    if not found:
        raise Unlabelled(f"`{path}` lists no images")
    listed = [(number, name) for number, name, _ in found]
    if not any(label for _, _, label in found):
        return listed, None
    for number, _, label in found:
        if not label or re.fullmatch(r"[-.\d]+([\s,;]+[-.\d]+)+", label):
            raise NetrunError(
                f"line {number} of `{path}` has {'several labels' if label else 'no label'}",
                help="each line is a path, a space and one number or name, such as `cats/1.jpg 0`",
            )
    return listed, _as_labels([label for _, _, label in found])


def _find_folder(listing: Path, names: Sequence[str]) -> Path:
    """Return where a list's paths start: beside it, here, or in a folder beside it."""
    beside = listing.parent
    for folder in (beside, Path(), beside / listing.stem, *filter(Path.is_dir, entries(beside))):
        if all(os.path.isfile(folder / name) for name in (names[0], names[-1])):  # noqa: PTH113
            return folder
    return beside if os.path.isfile(beside / names[0]) else Path()  # noqa: PTH113


def _files(folder: Path, visited: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield the paths of all files under a folder, from there. No link is followed in a circle."""
    if (real := folder.resolve()) not in visited:
        for path in entries(folder):
            if path.is_dir():
                yield from (f"{path.name}/{name}" for name in _files(path, (*visited, real)))
            else:
                yield path.name


def _is_image(path: Path) -> bool:
    with suppress(OSError):
        # Opening a pipe would wait for ever.
        if path.is_file():
            with path.open("rb", buffering=0) as file:
                return starts_like_image(file.read(12))
    return False


def _is_image_name(name: str) -> bool:
    return bool(IMAGE_NAME.fullmatch(os.path.splitext(name)[1]))  # noqa: PTH122


def _as_labels(texts: list[str]) -> np.ndarray:
    """Return numbers if that is what the texts are, and else names that a prototxt can hold."""
    distinct = set(texts)
    are_numbers = all(re.fullmatch(r"-?\d+(\.\d*)?(e[-+]?\d+)?", text) for text in distinct)
    if are_numbers and len(set(map(float, distinct))) == len(distinct):
        return np.array(texts, float)
    return np.array(list(map(as_text, texts)))
