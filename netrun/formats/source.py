"""The text of a user's file, and errors that quote it in the manner of rustc."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from netrun.errors import NetrunError

# Characters of a long line that are quoted on each side of where the caret starts.
CONTEXT = 100


class SourceError(NetrunError):
    """An error whose `excerpt` shows where in a file it lies."""

    def __init__(self, message: str, *, excerpt: str = "", help: str | None = None) -> None:
        super().__init__(message, help=help)
        self.excerpt = excerpt

    def __str__(self) -> str:
        lines = [self.message, self.excerpt, self.help and self._remark("help", self.help)]
        return "\n".join(filter(None, lines))

    def note(self, text: str) -> None:
        """Add a fact below the excerpt."""
        self.excerpt = "\n".join(filter(None, [self.excerpt, self._remark("note", text)]))

    def _remark(self, kind: str, text: str) -> str:
        gutter = " " * max(self.excerpt.find("-->"), 1)
        return f"{gutter} = {kind}: {text}"


@dataclass(frozen=True, eq=False)
class Source:
    """Some text, the name that errors give it, and the file that it came from, if any."""

    text: str = field(repr=False)
    name: str
    file: Path | None = None

    def offset(self, line: int, column: int) -> int:
        """Return the index in `text` of a line and column, both counted from 1."""
        return sum(len(earlier) + 1 for earlier in self.text.split("\n")[: line - 1]) + column - 1


class Span(NamedTuple):
    """The characters `source.text[start:end]`."""

    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def before(self) -> str:
        """What precedes the span on its line."""
        text = self.source.text
        return text[text.rfind("\n", 0, self.start) + 1 : self.start]

    def error(
        self, message: str, *, label: str | None = None, help: str | None = None
    ) -> SourceError:
        """Return an error that underlines this span, with `label` beside the carets."""
        return SourceError(message, excerpt=self._excerpt(label), help=help)

    def _excerpt(self, label: str | None) -> str:
        from rich.cells import cell_len

        before = self.before
        column = len(before) + 1
        rest = self.source.text[self.start :].partition("\n")[0].rstrip()
        marked = printable(rest[: min(self.end - self.start, CONTEXT)])
        before = printable(before if len(before) <= CONTEXT else "..." + before[-CONTEXT:])
        rest = printable(rest if len(rest) <= CONTEXT else rest[:CONTEXT] + "...")
        carets = " " * cell_len(before) + "^" * max(cell_len(marked), 1)
        gutter = " " * len(str(self.line))
        return (
            f"{gutter}--> {self.source.name}:{self.line}:{column}\n"
            f"{gutter} |\n"
            f"{self.line} | {before}{rest}\n"
            f"{gutter} | {carets} {label or ''}"
        ).rstrip()


def printable(text: str) -> str:
    """Replace whatever would move a terminal's cursor away from the carets."""
    return "".join(char if char.isprintable() else "?" for char in text.replace("\t", "    "))
