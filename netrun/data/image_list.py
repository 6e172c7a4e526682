"""Lists of image files with a label each, as ImageData and `convert_imageset` read them."""

import logging
import math
import os
from pathlib import Path
from typing import NamedTuple

from netrun.data.text_lines import numbered_lines
from netrun.errors import NetrunError
from netrun.formats.diagnostics import Place

log = logging.getLogger("netrun")

LINE_FORMAT = "each line is a path, a space and one number, such as `cats/1.jpg 0`"


class ListedImage(NamedTuple):
    line: int
    name: str
    label: float


def read_image_list(path: Path) -> list[ListedImage]:
    """Return the images of a list. Lines that are blank or start with `# ` are skipped.

    A list of bare paths gives every image the label 0.
    """
    lines = [(n, *_split(line)) for n, line in numbered_lines(path) if line.split()[0] != "#"]
    if not lines:
        raise NetrunError(f"`{path}` lists no images", help=LINE_FORMAT)
    unlabelled = [(number, name) for number, name, label in lines if label is None]
    if len(unlabelled) == len(lines):
        log.warning("The lines of `%s` do not end in a number, so every label is 0", path)
    elif unlabelled:
        number, line = unlabelled[0]
        raise NetrunError(
            f"line {number} of `{path}` does not end in a label: {line!r}", help=LINE_FORMAT
        )
    return [ListedImage(number, name, label or 0) for number, name, label in lines]


def _split(line: str) -> tuple[str, float | None]:
    try:
        name, text = line.rsplit(None, 1)
        label = float(text)
    except ValueError:
        return _unquoted(line), None
    return (_unquoted(name), label) if math.isfinite(label) else (line, None)


def _unquoted(name: str) -> str:
    return name[1:-1] if name[0] == name[-1] == '"' else name


class ImageFiles:
    """The files that a list names. As in Caffe, `root` goes before each name, with no slash added.

    A relative path starts at the working directory or, if the first image is not there, at the
    folder of the prototxt or of the list.
    """

    def __init__(self, root: str, listing: Path, first_name: str, place: Place) -> None:
        self._root, self._listing = root, listing
        folders = [Path.cwd(), *(x.absolute().parent for x in (place.file, listing) if x)]
        holders = (x for x in folders if os.path.exists(x / (root + first_name)))  # noqa: PTH110
        self._folder = next(holders, folders[0])
        if self._folder != folders[0]:
            log.info("Found the images of %s in %s", listing, self._folder)

    def describe(self, name: str, line: int) -> str:
        return f"the image `{self._root}{name}` (line {line} of `{self._listing}`)"

    def read(self, name: str) -> bytes:
        """Return a file's content. Errors speak of the file as "it"."""
        try:
            return (self._folder / (self._root + name)).read_bytes()
        except OSError as error:
            raise NetrunError(error.strerror or str(error), help=self._advice(name)) from None

    def _advice(self, name: str) -> str:
        if self._root and os.path.exists(self._folder / self._root / name):  # noqa: PTH110
            return f"end the root folder with a slash: `{self._root}/`"
        return f"tried {self._folder / (self._root + name)}; {LINE_FORMAT}"
