"""Line charts over the iterations, as SVG."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element

import numpy as np

from netrun.runs.report.markup import MUTED, RULE, shorten, svg, tag

Series = Sequence[tuple[int, float]]

_WIDTH, _HEIGHT = 360, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 342, 10, 186
_COLOURS = ("#2563eb", "#f97316", "#16a34a", "#9333ea", "#db2777", "#0891b2")
_MOST_POINTS, _MOST_DOTS = 400, 40


def chart(
    title: str, lines: Mapping[str, Series], may_be_logarithmic: bool = False
) -> Element | None:
    """Return a figure with a legend, or None if there is no finite point."""
    drawn = {name: points for name, line in lines.items() if len(points := _thinned(line))}
    if not drawn:
        return None
    xs, ys = np.concatenate(list(drawn.values())).T
    x_axis = _Axis(0, max(xs.max(), 1), (_LEFT, _RIGHT), ends_on_ticks=False)
    logarithmic = may_be_logarithmic and 0 < 30 * ys.min() < ys.max()
    y_axis = _Axis(ys.min(), ys.max(), (_BOTTOM, _TOP), logarithmic=logarithmic)
    picture = svg(_WIDTH, _HEIGHT, tag("g", *_grid(x_axis, y_axis), fill=MUTED, font_size=11))
    legend = []
    for (name, points), colour in zip(drawn.items(), itertools.cycle(_COLOURS)):
        places = [(x_axis.place(x), y_axis.place(y)) for x, y in points]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        picture.append(tag("polyline", points=path, fill="none", stroke=colour, stroke_width=1.8))
        for (x, y), (n, value) in zip(places, points, strict=True):
            if len(points) <= _MOST_DOTS:
                tip = tag("title", f"{name} {value:.4g} at iteration {n:,.0f}")
                picture.append(tag("circle", tip, cx=x, cy=y, r=2.8, fill=colour))
        legend.append(tag("span", f"● {shorten(name, 32)}", style=f"color: {colour}"))
    return tag("figure", tag("figcaption", tag("b", title), *legend), picture)


class _Axis:
    def __init__(
        self,
        low: float,
        high: float,
        pixels: tuple[int, int],
        ends_on_ticks: bool = True,
        logarithmic: bool = False,
    ) -> None:
        self._pixels, self._is_logarithmic = pixels, logarithmic
        low, high = self._scaled(low), self._scaled(high)
        if high - low <= 1e-5 * abs(high):
            low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
        step = _round_step((high - low) / 5)
        if logarithmic or not ends_on_ticks:
            step = math.ceil(step)
        last = (math.ceil if ends_on_ticks else math.floor)(round(high / step, 6))
        marks = [n * step for n in range(math.floor(round(low / step, 6)), last + 1)]
        self._low, self._high = marks[0], max(marks[-1], high)
        self.ticks = [10.0**mark for mark in marks] if logarithmic else marks

    def place(self, value: float) -> float:
        start, end = self._pixels
        return start + (end - start) * (self._scaled(value) - self._low) / (self._high - self._low)

    def _scaled(self, value: float) -> float:
        return math.log10(value) if self._is_logarithmic else float(value)


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least * 0.999)


def _grid(x_axis: _Axis, y_axis: _Axis) -> Iterator[Element]:
    for tick in y_axis.ticks:
        y = y_axis.place(tick)
        yield tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, stroke=RULE)
        yield tag("text", f"{tick:g}", x=_LEFT - 6, y=y + 4, text_anchor="end")
    for tick in x_axis.ticks:
        text = f"{tick / 1000:g}k" if tick and x_axis.ticks[-1] >= 10_000 else f"{tick:g}"
        yield tag("text", text, x=x_axis.place(tick), y=_BOTTOM + 17, text_anchor="middle")


def _thinned(line: Series) -> np.ndarray:
    """Return the finite points, as means of neighbours if there are more than can be seen."""
    points = np.array([point for point in line if math.isfinite(point[1])], float)
    if len(points) <= _MOST_POINTS:
        return points
    return np.array([part.mean(axis=0) for part in np.array_split(points, _MOST_POINTS)])
