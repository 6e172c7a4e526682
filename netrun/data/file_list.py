"""Reads a text file that names other files."""

from contextlib import suppress
from pathlib import Path

from netrun.data.settings import find_either, reported_at
from netrun.data.text_lines import numbered_lines
from netrun.errors import NetrunError
from netrun.formats.diagnostics import Place


def read_file_list(name: str, place: Place) -> list[Path]:
    """Return the files listed in `name`, which the prototxt gives at `place`.

    Blank lines and lines that start with `#` are skipped. A listed file is looked for like any
    that the prototxt names, and then beside the list.
    """
    path = place.find(name, "list file")
    with reported_at(place):
        lines = list(numbered_lines(path))
    files = []
    for number, line in lines:
        if not line.startswith("#"):
            what = f"file that line {number} of `{path}` calls"
            files += _find_files(line, path.parent, what, place)
    if not files:
        raise place.error(f"`{path}` lists no files", help="write one path on each line")
    return files


def _find_files(line: str, folder: Path, what: str, place: Place) -> list[Path]:
    """Return the file that the line names or, as Caffe reads it, one file for each word."""

    def find(name: str) -> Path:
        name = name.strip('"')
        return find_either(name, str(folder.absolute() / name), what, place)

    try:
        return [find(line)]
    except NetrunError:
        with suppress(NetrunError):
            return [find(word) for word in line.split()]
        raise
