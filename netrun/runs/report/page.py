"""`report.html`: one file, with no script and nothing to fetch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from google.protobuf import text_format

from netrun.formats.atomic import atomic_write
from netrun.proto.caffe_pb2 import SolverParameter
from netrun.runs.report.answers import Answers
from netrun.runs.report.best import Record
from netrun.runs.report.cards import shaped_layers
from netrun.runs.report.charts import chart
from netrun.runs.report.classes import confusion_matrix, worst_mistakes
from netrun.runs.report.drawing import draw
from netrun.runs.report.markup import tag
from netrun.runs.report.metrics import RATE, Metrics
from netrun.solver import Solver

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_MOST_TILES = 4


@dataclass
class Facts:
    solver: Solver
    status: str
    cause: str
    """Why the run has failed, if it has."""
    metrics: Metrics
    best: Record | None
    answers: tuple[int, Answers] | None
    """The latest whole test, with its iteration."""
    class_names: Sequence[str]


def write(path: Path, facts: Facts) -> None:
    solver, run = facts.solver, path.absolute().parent.name
    title = solver.net.assembly.name or run
    style = Element("style")
    style.text = Path(__file__).with_name("report.css").read_text("utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} · {run}"),
        style,
    )
    progress = (
        f"{facts.status} at iteration {solver.latest_iteration:,} of {solver.param.max_iter:,}"
    )
    body = tag(
        "body",
        tag("header", tag("h1", title), tag("p", f"{run} · {progress}")),
        tag("p", facts.cause, class_="failure") if facts.cause else None,
        tag("section", *_tiles(facts), class_="tiles"),
        tag("section", *_curves(facts.metrics)),
        *_classes(facts),
        tag("h2", "The net"),
        tag("section", _drawing(solver), _settings(solver.param), class_="net"),
    )
    html = tostring(tag("html", head, body, lang="en"), "unicode", method="html")
    with atomic_write(path) as file:
        file.write(f"<!DOCTYPE html>\n{html}\n".encode())


def _tiles(facts: Facts) -> Iterator[Element]:
    columns = sorted((c for c in facts.metrics.columns if c != RATE), key=_is_loss)
    latest = [(column, line[-1][1]) for column in columns if (line := facts.metrics.series(column))]
    tiles = [(f"{value:#.4g}", _spoken(column)) for column, value in latest[:_MOST_TILES]]
    if best := facts.best:
        tiles.append((f"{best.value:#.4g}", f"best {_spoken(best.metric)}, at {best.iteration:,}"))
    tiles.append((f"{sum(p.blob.count for p in facts.solver.net.assembly.params):,}", "parameters"))
    return (tag("div", tag("b", value), label) for value, label in tiles)


def _curves(metrics: Metrics) -> list[Element | None]:
    lines = {column: metrics.series(column) for column in metrics.columns}
    rate = lines.pop(RATE)
    losses = {_spoken(column): line for column, line in lines.items() if _is_loss(column)}
    others = {_spoken(column): line for column, line in lines.items() if not _is_loss(column)}
    return [
        chart("Loss", losses, may_be_logarithmic=True),
        chart("Scores", others),
        chart("Schedule", {_spoken(RATE): rate}, may_be_logarithmic=True),
    ]


def _is_loss(column: str) -> bool:
    return column.endswith("loss")


def _spoken(column: str) -> str:
    return column.replace("_", " ", 1)


def _classes(facts: Facts) -> Iterator[Element]:
    if facts.answers is None:
        return
    (iteration, answers), names = facts.answers, facts.class_names
    if any(map(len, answers.pairs)):
        ranks = facts.solver.team.size
        share = f": the share of the first of {ranks} ranks" if ranks > 1 else ""
        yield tag("h2", f"The test at iteration {iteration:,}{share}")
        figures = confusion_matrix(answers, names), worst_mistakes(answers, names)
        yield tag("section", *figures, class_="classes")


def _drawing(solver: Solver) -> Element:
    return tag("figure", draw(shaped_layers(solver.net.assembly)))


def _settings(param: SolverParameter) -> Element:
    """List the solver's fields, apart from whole messages such as nets."""
    lines = text_format.MessageToString(param, as_utf8=True).split("\n")
    pairs = (line.split(": ", 1) for line in lines if ": " in line and line[0] != " ")
    rows = (tag("tr", tag("th", name), tag("td", value)) for name, value in pairs)
    return tag(
        "figure", tag("figcaption", tag("b", "Solver")), tag("table", *rows, class_="fields")
    )
