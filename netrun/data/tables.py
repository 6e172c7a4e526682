"""Tables of text, as spreadsheets and scripts save them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from netrun.data.text_lines import numbered_lines
from netrun.errors import NetrunError, did_you_mean

Row = tuple[int, list[str]]
"""A line's number, and its cells."""

IMAGE_NAME = re.compile(r"\.(jpe?g|jfif|png|bmp|p[bgp]m|tiff?|webp|gif|jp2)\b", re.IGNORECASE)

_SAMPLE = 200
_SEPARATORS = "\t;|, "
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_GAPS = {"", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
# Beside decimal commas a point may group thousands, so it must not pass as a number.
_FROM_DECIMAL_COMMA = str.maketrans(",.", ".!")


class Table:
    """The separator, the titles above the table and its header are told from its first lines.

    Columns without a header are named by their numbers, from 1.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines = [x for x in numbered_lines(path, " \r\n") if x[1].split()[:1] != ["#"]]
        self.separator = next(filter(self._divides_evenly, _SEPARATORS), ",")
        rows = list(self._split(self.lines[:_SAMPLE], self.separator))
        if not rows:
            raise NetrunError(f"`{path}` has no rows")
        width = _commonest_width(rows)[0]
        rows = list(itertools.dropwhile(lambda row: _is_title(row[1], width), rows)) or rows
        words = len(list(itertools.takewhile(lambda row: not any(map(_is_value, row[1])), rows)))
        headers = min(words, len(rows) - 1) or int(len(rows) > 1 and _is_header(rows))
        self.has_header = bool(headers)
        self.names = [str(number + 1) for number in range(width)]
        if headers:
            # The fullest row of words has the names. Others are titles above it, or units below.
            header = max(rows[:headers], key=lambda row: sum(map(bool, row[1])))
            names = self._checked(*header)[:width]
            self.names[: len(names)] = [name.strip() for name in names]
        self.sample = rows[headers:]
        self.lines = [line for line in self.lines if line[0] >= self.sample[0][0]]
        cells = (cell.strip() for _, row in self.sample for cell in row if "," in cell)
        self._has_decimal_commas = any(
            _NUMBER.fullmatch(cell) and (self.separator == ";" or not _THOUSANDS.fullmatch(cell))
            for cell in cells
        )

    def rows(self) -> Iterator[Row]:
        width = len(self.names)
        for line, cells in self._split(self.lines, self.separator):
            if any(map(str.strip, cells[width:])):
                raise NetrunError(
                    f"line {line} of `{self.path}` has {len(cells)} cells, and the others {width}",
                    help=f"put quotes around a cell that holds a {self.separator!r}",
                )
            yield line, cells + [""] * (width - len(cells))

    def column(self, name: str) -> int:
        """Return the number of the column with this name, in any letter case."""
        for names, wanted in ((self.names, name), (map(str.casefold, self.names), name.casefold())):
            found = [number for number, each in enumerate(names) if each == wanted]
            if len(found) == 1:
                return found[0]
            if found:
                raise NetrunError(f"`{self.path}` has several columns `{name}`", help="rename one")
        raise NetrunError(
            f"`{self.path}` has no column `{name}`",
            help=did_you_mean(name, self.names) or f"it has {', '.join(self.names[:12])}",
        )

    def sampled(self, column: int) -> list[str]:
        """Return the first cells of a column that are not empty."""
        cells = (row[column].strip() for _, row in self.sample if column < len(row))
        return list(filter(None, cells))

    def holds_numbers(self, column: int) -> bool:
        """Whether a column was meant for numbers, even if they are badly written."""
        return any(re.match(r"[-+−$€£]?[.,]?\d", cell) for cell in self.sampled(column))  # noqa: RUF001

    def numbers(self, columns: Sequence[int]) -> np.ndarray:
        """Return these columns as float32, with a row for each of the table's."""
        values = np.empty((len(self.lines), len(columns)), np.float32)
        count = 0
        with np.errstate(over="ignore"):
            for count, (line, row) in enumerate(self.rows(), 1):
                cells = [row[column] for column in columns]
                if not self._parse(cells, values[count - 1]):
                    bad = next(n for n in columns if not self._parse([row[n]], values[0, :1]))
                    raise self._not_a_number(line, bad, row[bad].strip())
        return values[:count]

    def labels(self, column: int) -> np.ndarray:
        """Return a column as numbers if that is what it holds, and else as text."""
        rows = [(line, self._checked(line, [row[column].strip()])[0]) for line, row in self.rows()]
        if all(_NUMBER.fullmatch(cell) or cell.casefold() in _GAPS for _, cell in rows):
            values = np.empty(len(rows))
            for number, (line, cell) in enumerate(rows):
                if not self._parse([cell], values[number : number + 1]):
                    raise self._not_a_number(line, column, cell)
            return values
        for line, cell in rows:
            if not cell:
                raise self._not_a_number(line, column, cell)
        return np.array([cell for _, cell in rows])

    def _parse(self, cells: list[str], out: np.ndarray) -> bool:
        if self._has_decimal_commas:
            cells = [cell.translate(_FROM_DECIMAL_COMMA) for cell in cells]
        try:
            out[:] = list(map(float, cells))
        except ValueError:
            return False
        return bool(np.isfinite(out).all())

    def _not_a_number(self, line: int, column: int, cell: str) -> NetrunError:
        where = f"line {line} of `{self.path}`"
        if cell.casefold() in _GAPS:
            return NetrunError(
                f"{where} has no value in the column `{self.names[column]}`",
                help="fill the gap, or remove the row",
            )
        mark = "comma" if self._has_decimal_commas else "point"
        return NetrunError(
            f"{where} has {cell[:40]!r} in the column `{self.names[column]}`, which is no number",
            help=f"write it with a decimal {mark}, and no unit or thousands separator",
        )

    def _checked(self, line: int, cells: list[str]) -> list[str]:
        if any(map(_STRAY_BYTE.search, cells)):
            raise NetrunError(f"line {line} of `{self.path}` is not UTF-8", help="save it as UTF-8")
        return cells

    def _divides_evenly(self, separator: str) -> bool:
        rows = list(self._split(self.lines[:_SAMPLE], separator))
        width, count = _commonest_width(rows)
        return width > 1 and 2 * count >= len(rows)

    def _split(self, lines: list[tuple[int, str]], separator: str) -> Iterator[Row]:
        reader = csv.reader(
            (f"{x}\n" for _, x in lines), delimiter=separator, skipinitialspace=True
        )
        start = 0
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield lines[start][0], cells
                start = reader.line_num
        except csv.Error as error:
            raise NetrunError(
                f"cannot read line {lines[start][0]} of `{self.path}`: {error}",
                help="is a quote left open?",
            ) from None


def read_columns(path: Path, names: Sequence[str]) -> np.ndarray:
    """Return the named columns of a table, as float32 (rows, columns)."""
    table = Table(path)
    if not table.has_header and len(table.names) == len(names):
        return table.numbers(range(len(names)))
    return table.numbers([table.column(name) for name in names])


def _commonest_width(rows: list[Row]) -> tuple[int, int]:
    widths = Counter(len(cells) for _, cells in reversed(rows))
    return widths.most_common(1)[0] if rows else (0, 0)


def _is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()) or IMAGE_NAME.search(cell))


def _is_title(cells: list[str], width: int) -> bool:
    """A title starts with a word, and leaves at least half of the row empty."""
    filled = [cell for cell in cells if cell.strip()]
    return not _is_value(filled[0]) and 2 * len(filled) <= width


def _is_header(rows: list[Row]) -> bool:
    """Whether a first row that has numbers names the columns, as years or pandas' 0, 1, 2 do."""
    first, second = ([cell.strip() for cell in cells] for _, cells in rows[:2])
    counted = list(filter(_is_value, first))
    if len(counted) > 2 and counted == list(map(str, range(len(counted)))):
        return True
    pairs = zip(first, second, strict=False)
    return any(
        a[:1].isalpha() and a.casefold() not in _GAPS and not _is_value(a) and _is_value(b)
        for a, b in pairs
    )
