"""Predictions as text: a table for people, or CSV."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from netrun.blob import describe_shape
from netrun.formats.source import printable
from netrun.inference.results import Box, Prediction

Row = dict[str, str | int | float]

_MOST_VALUES = 10
_FORMATS = {"score": ".4f", "left": ".0f", "top": ".0f", "right": ".0f", "bottom": ".0f"}


def as_table(predictions: Iterable[Prediction]) -> str:
    """Return aligned columns, in which a large array is summed up."""
    rows: list[Row] = []
    for prediction in predictions:
        found = list(_findings(prediction)) or [{"name": "nothing"}] * (prediction.boxes == [])
        found += [{"blob": name, "values": _summary(x)} for name, x in prediction.values.items()]
        rows += [{"source": "" if n else prediction.source} | row for n, row in enumerate(found)]
    columns = []
    for title in _titles(rows):
        cells = [title, *(_cell(row.get(title, ""), title) for row in rows)]
        width, side = max(map(len, cells)), ">" if title in ("label", *_FORMATS) else "<"
        columns.append([f"{cell:{side}{width}}" for cell in cells])
    return "".join("  ".join(line).rstrip() + "\n" for line in zip(*columns, strict=True))


def as_csv(predictions: Iterable[Prediction]) -> str:
    """Return a row for each class or box, and a column for each value of the other outputs."""
    rows: list[Row] = []
    for prediction in predictions:
        values: Row = {
            name if array.size == 1 else f"{name}[{n}]": value
            for name, array in prediction.values.items()
            for n, value in enumerate(array.ravel().tolist())
        }
        found = list(_findings(prediction)) or [dict.fromkeys(Box._fields, "")] * (not values)
        rows += [{"source": prediction.source} | values | row for row in found or [{}]]
    text, titles = io.StringIO(), _titles(rows)
    lines: list[Sequence[str | float]] = [
        titles,
        *([row.get(title, "") for title in titles] for row in rows),
    ]
    csv.writer(text, lineterminator="\n").writerows(map(_field, line) for line in lines)
    return text.getvalue()


def _findings(prediction: Prediction) -> Iterator[Row]:
    return (finding._asdict() for finding in (*prediction.classes, *(prediction.boxes or ())))


def _titles(rows: list[Row]) -> list[str]:
    titles = dict.fromkeys(title for row in rows for title in row)
    return list({name: None for name in ("source", *Box._fields) if name in titles} | titles)


def _summary(array: np.ndarray) -> str:
    if array.size <= _MOST_VALUES:
        return " ".join(f"{value:.5g}" for value in array.flat)
    return f"{describe_shape(array.shape)}, from {array.min():.5g} to {array.max():.5g}"


def _cell(value: str | int | float, title: str) -> str:
    return printable(value) if isinstance(value, str) else format(value, _FORMATS.get(title, ""))


def _field(value: str | int | float) -> str:
    if not isinstance(value, str):
        return f"{value:.9g}"
    # A spreadsheet would run such a name as a formula.
    return "'" * value.startswith(("=", "+", "-", "@")) + printable(value)
