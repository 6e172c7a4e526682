"""`metrics.csv`, which has a row for each iteration that was displayed or tested."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path

from netrun.formats.atomic import atomic_write
from netrun.logs import log
from netrun.net.assembly import Assembly

ITERATION, RATE, TRAIN_LOSS = "iteration", "learning_rate", "train_loss"

Rows = dict[int, dict[str, float]]


def columns_of_test(number: int, net: Assembly) -> dict[str | None, str]:
    """Name a column for the net's whole loss, under None, and for each other single number.

    The prefix also keeps a spreadsheet from taking a blob's name for a formula.
    """
    prefix, losses = f"test{number or ''}_", [blob for blob, _ in net.losses()]
    columns: dict[str | None, str] = {None: f"{prefix}loss"} if losses else {}
    for name in net.outputs:
        if net.blobs[name].count == 1 and losses != [net.blobs[name]]:
            columns[name] = prefix + ("output_loss" if name == "loss" and losses else name)
    return columns


class Metrics:
    """The rows so far, which start with those up to `iteration` in a run that is resumed."""

    def __init__(self, path: Path, columns: Sequence[str], iteration: int) -> None:
        self.columns = columns
        self.rows: Rows = {n: row for n, row in _read(path).items() if n <= iteration}
        self._path = path
        self._ends: list[int] = []
        """Where each line of the file ends."""

    def series(self, column: str) -> list[tuple[int, float]]:
        return [(n, row[column]) for n, row in self.rows.items() if column in row]

    def add(self, iteration: int, values: Mapping[str, float]) -> None:
        """Add values to the last row, or start a row for a later iteration."""
        if iteration in self.rows:
            del self._ends[len(self.rows) :]
        self.rows.setdefault(iteration, {}).update(values)
        if not self._ends:
            self._write_all()
            return
        # After a failure the next row writes the file anew, as if it were the first.
        ends, self._ends = self._ends, []
        with self._path.open("r+b") as file:
            file.seek(ends[-1])
            file.write(self._row(iteration))
            ends.append(file.truncate())
        self._ends = ends

    def _write_all(self) -> None:
        lines = [_line([ITERATION, *self.columns]), *map(self._row, self.rows)]
        with atomic_write(self._path) as file:
            file.writelines(lines)
        self._ends = list(accumulate(map(len, lines)))

    def _row(self, iteration: int) -> bytes:
        row = self.rows[iteration]
        return _line([iteration, *(f"{row[c]:g}" if c in row else "" for c in self.columns)])


def _line(cells: Iterable[object]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue().encode()


def _read(path: Path) -> Rows:
    if not path.exists():
        return {}
    try:
        # A run that was killed may have left half a line.
        text = path.read_bytes().decode("utf-8-sig").rpartition("\n")[0]
        return {
            int(row.pop(ITERATION)): {name: float(cell) for name, cell in row.items() if cell}
            for row in csv.DictReader(io.StringIO(text, newline=""))
        }
    except (KeyError, TypeError, ValueError, csv.Error):
        aside = path.replace(path.with_suffix(".old.csv"))
        log.warning(
            "`%s` has been edited, so it is kept as `%s` and starts anew.", path, aside.name
        )
        return {}
