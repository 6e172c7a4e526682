"""Reads the text files that list a data set."""

from collections.abc import Iterator
from pathlib import Path

from netrun.errors import NetrunError


def numbered_lines(path: Path, margin: str | None = None) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, numbered, and stripped of `margin` or else spaces."""
    try:
        # Bytes that are not UTF-8 are harmless in a comment, and in a path they stay as they are.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(file, start=1):
                if "\0" in line:
                    raise NetrunError(
                        f"`{path}` is not a list of files or a table: "
                        "it holds binary data or UTF-16",
                        help="give a text file, saved as UTF-8",
                    )
                if not line.isspace():
                    yield number, line.strip(margin)
    except OSError as error:
        raise NetrunError(f"cannot read `{path}`: {error.strerror}") from error
