"""One error for all that a prototxt names and netrun does not know."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from netrun.errors import NetrunError
from netrun.formats.forks import likely_fork
from netrun.formats.source import SourceError, Span

MAX_LISTED = 200


class Unknown(NamedTuple):
    """One use of an unknown name. Finding its place and a suggestion is slow, so both wait."""

    kind: Literal["layer type", "field", "value"]
    name: str
    context: str
    span: Callable[[], Span | None]
    suggestion: Callable[[], str | None]


def advice(name: str, suggestion: Callable[[], str | None]) -> str | None:
    """Name the fork that an unknown name comes from or, failing that, suggest a correction."""
    return f"probably from {fork}" if (fork := likely_fork(name)) else suggestion()


def listing(uses: Iterable[Unknown]) -> NetrunError | None:
    """Return an error with a row for each distinct name, if there are several."""
    alike: dict[tuple[str, str, str], list[Unknown]] = {}
    for use in uses:
        alike.setdefault(use[:3], []).append(use)
    if len(groups := list(alike.values())) < 2:
        return None
    counts = Counter(first.kind for first, *_ in groups)
    *others, last = (f"{n} unknown {kind}{'s' * (n > 1)}" for kind, n in counts.items())
    span = groups[0][0].span()
    subject = f"`{span.source.name}`" if span else "the net"
    rows = [span.error("").excerpt] if span else []
    rows += map(_row, groups[:MAX_LISTED])
    if len(groups) > MAX_LISTED:
        rows.append(f"  and {len(groups) - MAX_LISTED:,} more")
    help = "`netrun.register_layer` adds a layer type, with its own `*_param` block, from Python"
    return SourceError(
        f"{subject} has {', '.join(others)}{' and ' * bool(others)}{last}",
        excerpt="\n".join(rows),
        help=help if "layer type" in counts else None,
    )


def _row(uses: list[Unknown]) -> str:
    kind, name, context, find, suggestion = uses[0]
    line = f"line {span.line}: " if (span := find()) else ""
    times = f" ({len(uses)} times)" if len(uses) > 1 else ""
    note = advice(name, suggestion)
    shown = name if name.isprintable() else ascii(name)
    return f"  {line}{kind} `{shown}`{context}{times}{f': {note}' if note else ''}"
