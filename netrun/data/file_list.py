"""Reads a text file that names other files."""

from contextlib import suppress
from pathlib import Path

from netrun.data.settings import find_either
from netrun.errors import NetrunError
from netrun.formats.diagnostics import Place


def read_file_list(name: str, place: Place) -> list[Path]:
    """Return the files listed in `name`, which the prototxt gives at `place`.

    Blank lines and lines that start with `#` are skipped. A listed file is looked for like any
    that the prototxt names, and then beside the list.
    """
    path = place.find(name, "list file")
    files = []
    for number, line in enumerate(_read_lines(path, place), start=1):
        if line and not line.startswith("#"):
            what = f"file that line {number} of `{path}` calls"
            files += _find_files(line, path.parent, what, place)
    if not files:
        raise place.error(f"`{path}` lists no files", help="write one path on each line")
    return files


def _read_lines(path: Path, place: Place) -> list[str]:
    try:
        # Bytes that are not UTF-8 are harmless in a comment, and in a path they stay as they are.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            lines = []
            for line in file:
                if "\0" in line:
                    raise place.error(
                        f"`{path}` is not a list of files: it holds binary data or UTF-16",
                        help="`source` names a UTF-8 text file with one data file's path a line",
                    )
                lines.append(line.strip())
            return lines
    except OSError as error:
        raise place.error(f"cannot read `{path}`: {error.strerror}") from error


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
