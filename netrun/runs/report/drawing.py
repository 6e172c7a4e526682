"""Draws a net as SVG. A long one goes on in further columns, like the text of a newspaper."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import pairwise
from xml.etree.ElementTree import Element

from netrun.runs.report.cards import Card, ShapedLayer, make_cards
from netrun.runs.report.layout import Spot, arrange
from netrun.runs.report.markup import INK, MUTED, shorten, svg, tag

Row = list[Spot]

_MARGIN, _GUTTER, _TURN = 24, 44, 10
_ONE_COLUMN_HEIGHT, _ASPECT = 1300, 1.4
_LONGEST_LINE = 44
_LINES = "#94a3b8"
_COLOURS = {
    ("Loss", "Accuracy"): ("#ffe4e6", "#f43f5e"),
    ("Data", "Input"): ("#dcfce7", "#22c55e"),
    ("onvolution",): ("#dbeafe", "#3b82f6"),
    ("Pooling", "SubSampling"): ("#fef3c7", "#f59e0b"),
    ("InnerProduct", "Embed", "LSTM", "RNN", "GRU"): ("#ede9fe", "#8b5cf6"),
    ("Eltwise", "Concat", "Slice"): ("#ccfbf1", "#14b8a6"),
    ("",): ("#f1f5f9", _LINES),
}
"""The fill and the border, by a part of the layer's type."""


def draw(layers: Iterable[ShapedLayer]) -> Element:
    """Return an `svg` element that needs no other file."""
    return _Drawing(make_cards(layers)).element()


class _Drawing:
    def __init__(self, cards: list[Card]) -> None:
        self._cards = cards
        widths = (_text_width(text, size) for card in cards for text, size in _lines(card))
        self._rows = arrange([card.inputs for card in cards], max(widths, default=0) + 16)
        self._tops: dict[Spot, float] = {}
        self._bottoms: dict[Spot, float] = {}
        self._row_ends: dict[Spot, float] = {}
        self._gutters: dict[Spot, float] = {}
        """For the last spot of each column, where its line goes up to the next."""

    def element(self) -> Element:
        width, height = self._position(self._columns())
        spots = [spot for row in self._rows for spot in row]
        lines = " ".join(part for spot in spots for part in self._lines_from(spot))
        arrows = " ".join(
            f"M{spot.x:.1f} {self._tops[spot]:.0f}l-4 -6h8z"
            for spot in spots
            if spot.above and spot.box is not None
        )
        return svg(
            width,
            height,
            tag("rect", width="100%", height="100%", fill="white"),
            tag("path", d=lines, fill="none", stroke=_LINES, stroke_width=1.4),
            tag("path", d=arrows, fill=_LINES),
            *(self._card(self._cards[spot.box], spot) for spot in spots if spot.box is not None),
        )

    def _columns(self) -> list[list[Row]]:
        """Break after rows of a single box, since only one line then leads to the next column."""
        heights = [self._height(row) + _space_below(row) for row in self._rows]
        left, right = _extent(self._rows)
        count = round(math.sqrt(_ASPECT * sum(heights) / (right - left + _GUTTER)))
        if sum(heights) <= _ONE_COLUMN_HEIGHT or count < 2:
            return [self._rows]
        ends = {n + 1: sum(heights[: n + 1]) for n, row in enumerate(self._rows) if len(row) == 1}
        goals = [sum(heights) * n / count for n in range(1, count) if ends]
        cuts = {min(ends, key=lambda end: abs(ends[end] - goal)) for goal in goals}
        bounds = sorted({0, len(self._rows), *cuts})
        return [self._rows[start:end] for start, end in pairwise(bounds)]

    def _position(self, columns: list[list[Row]]) -> tuple[float, float]:
        """Move the columns side by side, and return the size of the picture."""
        x, height = float(_MARGIN), 0.0
        for number, rows in enumerate(columns):
            left, right = _extent(rows)
            y = float(_MARGIN + 36 * bool(number))
            for row in rows:
                for spot in row:
                    spot.x += x - left
                    self._tops[spot], self._bottoms[spot] = y, y + self._height([spot])
                    self._row_ends[spot] = y + self._height(row)
                y += self._height(row) + _space_below(row)
            x, height = x + right - left + _GUTTER, max(height, y)
            if rows is not columns[-1]:
                self._gutters[rows[-1][0]] = x - _GUTTER / 2
        return math.ceil(x - _GUTTER + _MARGIN), height + 4

    def _height(self, row: Row) -> int:
        cards = (self._cards[spot.box] for spot in row if spot.box is not None)
        return max((12 + 14 * len(_lines(card)) for card in cards), default=0)

    def _lines_from(self, spot: Spot) -> Iterator[str]:
        if not spot.below:
            return
        x, y = spot.x, self._row_ends[spot]
        yield f"M{x:.1f} {self._bottoms[spot]:.0f}V{y:.0f}"
        if spot in self._gutters:
            r, goal = _TURN, sum(other.x for other in spot.below) / len(spot.below)
            yield f"v4q0 {r} {r} {r}H{self._gutters[spot] - r:.1f}q{r} 0 {r} {-r}V{_MARGIN + r}"
            yield f"q0 {-r} {r} {-r}H{goal - r:.1f}q{r} 0 {r} {r}"
            x, y = goal, _MARGIN + r
        for other in spot.below:
            # The last stretch is straight, for the arrow.
            end = self._tops[other] - 6 * (other.box is not None)
            middle = (y + end) / 2
            yield f"M{x:.1f} {y:.0f}C{x:.1f} {middle} {other.x:.1f} {middle} {other.x:.1f} {end}"

    def _card(self, card: Card, spot: Spot) -> Element:
        fill, border = next(
            c for parts, c in _COLOURS.items() if any(p in card.type for p in parts)
        )
        top, height = self._tops[spot], self._height([spot])
        box = tag("rect", x=spot.x - spot.width / 2, y=top, width=spot.width, height=height, rx=7)
        box.attrib |= {"fill": fill, "stroke": border}
        texts = [
            tag("text", text, x=spot.x, y=top + 17 + 14 * n, font_size=size)
            for n, (text, size) in enumerate(_lines(card))
        ]
        texts[0].attrib |= {"fill": INK, "font-weight": "600"}
        title = tag("title", " · ".join([card.name, card.detail, *card.notes]))
        return tag("g", title, box, *texts, text_anchor="middle", fill=MUTED)


def _lines(card: Card) -> list[tuple[str, float]]:
    """Return a card's lines of text, with their sizes."""
    notes = [(" + ".join(card.notes), 10.5)] if card.notes else []
    lines = [(card.name, 12.5), (card.detail, 10.5), *notes]
    return [(shorten(text, _LONGEST_LINE), size) for text, size in lines]


def _text_width(text: str, size: float) -> float:
    """An estimate on the wide side, since the font is the viewer's."""
    return size * sum(1 if unicodedata.east_asian_width(c) in "WF" else 0.56 for c in text)


def _space_below(row: Row) -> int:
    """Lines that fan out or come together need more room."""
    fans = any(len(spot.below) > 2 or len(other.above) > 2 for spot in row for other in spot.below)
    return 40 if fans else 24


def _extent(rows: list[Row]) -> tuple[float, float]:
    sides = [spot.x + side * spot.width / 2 for row in rows for spot in row for side in (-1, 1)]
    return min(sides, default=0), max(sides, default=0)
