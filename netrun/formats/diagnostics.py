"""Places in a prototxt, for errors that point at the user's own text."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from netrun.errors import NetrunError
from netrun.formats.outline import Entry, outline
from netrun.formats.source import Source, SourceError, Span

log = logging.getLogger("netrun")

Steps = tuple[str | int, ...]


@dataclass(frozen=True, slots=True)
class Place:
    """A field of a prototxt, as the steps that lead to it from the top of the file.

    A place costs next to nothing: its line and column are looked up only for an error.
    """

    source: Source | None
    steps: Steps = ()
    origins: Mapping[Steps, Steps] | None = field(default=None, compare=False, repr=False)
    """For a message that was upgraded from an old format: where each field was in the text."""

    @staticmethod
    def nowhere() -> "Place":
        """Return the place of a message that was built in code, and so has no text."""
        return Place(None)

    @property
    def file(self) -> Path | None:
        """The prototxt's absolute path, if the text came from a file."""
        return self.source.file if self.source else None

    def at(self, *steps: str | int) -> "Place":
        """Step inside by field names and indices of repeated fields: `at("layer", 3, "top", 0)`."""
        return Place(self.source, self.steps + steps, self.origins)

    def upgraded(self, origins: Mapping[Steps, Steps]) -> "Place":
        """Return this place, for a message whose fields have moved from `origins` within it."""
        moves = {self.steps + new: self.steps + old for new, old in origins.items()}
        return Place(self.source, self.steps, {**(self.origins or {}), **moves})

    def error(
        self, message: str, *, label: str | None = None, help: str | None = None
    ) -> NetrunError:
        """Return an error that underlines this field or, if it is absent, the block around it."""
        if span := self.span():
            return span.error(message, label=label, help=help)
        lines = [f" --> {self.source.name}"] if self.source else []
        if label:
            lines.append(f"  = note: {label}")
        return SourceError(message, excerpt="\n".join(lines), help=help)

    def warn(self, message: str, *, help: str | None = None) -> None:
        """Log a warning that underlines this field."""
        log.warning("%s", self.error(message, help=help))

    def find(self, path: str, what: str) -> Path:
        """Return the file or folder that this field names; `what` describes it, as "mean file".

        As in Caffe, a relative path starts at the working directory. Failing that, it starts at
        the prototxt's folder.
        """
        if not path:
            raise self.error(f"no path is given for the {what}")
        # Unlike Path.exists, os.path.exists never raises, however odd the name.
        if os.path.exists(path):  # noqa: PTH110
            return Path(path)
        tried = [Path(path).absolute()]
        if self.file and (beside := self.file.parent / path) not in tried:
            if os.path.exists(beside):  # noqa: PTH110
                log.info("Found %s beside the prototxt, at %s", path, beside)
                return beside
            tried.append(beside)
        if not path.isprintable():
            help = "a backslash starts an escape such as \\t: write paths with `/` or `\\\\`"
            raise self.error(f"cannot find the {what} {path!r}", help=help)
        help = "tried " + " and ".join(map(str, tried))
        raise self.error(f"cannot find the {what} `{path}`", help=help)

    def span(self) -> Span | None:
        """Return the text of this field or, if it is absent, the name of the block around it."""
        if self.source is None:
            return None
        found: Entry | None = None
        children = outline(self.source)
        for name, index in self._fields():
            namesakes = [entry for entry in children if entry.name.text == name]
            if not -len(namesakes) <= index < len(namesakes):
                break
            found = namesakes[index]
            children = found.children or []
        if found is None:
            return None
        return found.value if found.children is None else found.name

    def _fields(self) -> list[tuple[str, int]]:
        """Pair each name with the index that follows it, or else with 0."""
        steps = self._steps_in_text()
        return [
            (step, following if isinstance(following, int) else 0)
            for step, following in zip(steps, (*steps[1:], 0), strict=False)
            if isinstance(step, str)
        ]

    def _steps_in_text(self) -> Steps:
        for length in range(len(self.steps), 0, -1):
            if self.origins and self.steps[:length] in self.origins:
                return self.origins[self.steps[:length]] + self.steps[length:]
        return self.steps
