"""Winograd's minimal filtering: a convolution in a fraction of the multiplications.

Along one axis, m results of an r-tap filter take m + r - 1 products in place of m * r:

    y = Aᵀ ((G w) * (Bᵀ x))

The identity is symmetric in x, w and y, so it serves the two gradients as well: whichever of the
three is the result takes the transpose of its matrix. The passes then share their transforms.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from enum import Enum, auto
from fractions import Fraction
from functools import cache, partial
from typing import NamedTuple

from netrun.compiler.affine import Affine, Axis, Index, Shape, axes, axes_in, positions
from netrun.compiler.phases import in_phases
from netrun.compiler.primitives import Contract, Matrix, Transform
from netrun.compiler.value import Value, node, view

# Where the polynomials are evaluated, besides infinity.
POINTS = tuple(map(Fraction, ("0", "1", "-1", "2", "-2", "1/2", "-1/2", "3/4", "-3/4")))
TILE_WIDTHS = {1: (4, 6, 8, 10), 2: (4, 6, 8)}
"""By the number of axes. These keep the relative error near 3e-6; the next would give 3e-5."""

SMALLEST_PRODUCT = 3e6
"""Multiplications. Below this there is little to gain, and the direct sum is more exact."""
# What one transformed element costs, in multiplications. The data's are used while in cache.
DATA_COST, FILTER_COST = 15, 30
READING_COST = 12
"""The same for a filter that only has to be read: a steady one, or that of a direct sum."""
LEAST_GAIN = 1.25


class _Role(Enum):
    SIGNAL = auto()
    FILTER = auto()
    RESPONSE = auto()


class _Slide(NamedTuple):
    """A filter axis `tap` that slides along `place`, cut into tiles of `width` signal positions."""

    place: Axis
    tap: Axis
    width: int = 0

    @property
    def step(self) -> int:
        return self.width - self.tap.extent + 1

    @property
    def tile(self) -> Axis:
        return Axis(self.place.number, math.ceil(self.place.extent / self.step))


class _Part(NamedTuple):
    """One of a contraction's three arrays, as the contraction indexes it."""

    entries: Index
    shape: Shape

    def spans(self, axis: Axis) -> bool:
        return (Affine.of(axis), axis.extent) in zip(self.entries, self.shape, strict=True)

    def transformed(self, slides: Sequence[_Slide]) -> _Part:
        """Return what follows the points in its transform: tiles for places, and no taps."""
        tiles = {slide.place: slide.tile for slide in slides}
        entries, shape = [], []
        for entry, size in zip(self.entries, self.shape, strict=True):
            if tile := next((tiles[axis] for axis in entry.axes if axis in tiles), None):
                entries.append(Affine.of(tile))
                shape.append(tile.extent)
            elif not any(slide.tap in entry.axes for slide in slides):
                entries.append(entry)
                shape.append(size)
        return _Part(tuple(entries), tuple(shape))

    def tiles(self, slides: Sequence[_Slide], lengths: Shape) -> _Part:
        """Return the index that finds each element of each tile, and the shape of all tiles."""
        shape = (*lengths, *self.transformed(slides).shape)
        within, rest = axes(*shape)[: len(slides)], iter(axes(*shape)[len(slides) :])
        entries = []
        for entry in self.entries:
            for slide, position in zip(slides, within, strict=True):
                if slide.place in entry.axes:
                    entries.append(next(rest) * slide.step + position + entry.offset)
                    break
                if entry.axes == [slide.tap]:
                    entries.append(position)
                    break
            else:
                entries.append(next(rest))
        return _Part(tuple(entries), shape)


def use_winograd(value: Value, steady: Container[Value] = ()) -> Value:
    if not isinstance(value.primitive, Contract):
        return value
    direct = positions(axes_in(*value.primitive.indexes))
    if direct < SMALLEST_PRODUCT:
        return value
    are_steady = [x in steady for x in (*value.operands, value)]
    product, placement = in_phases(value)
    faster = _if_cheaper(product, direct, are_steady)
    return value if faster is None else node(placement, (faster,), value.shape)


def _if_cheaper(value: Value, direct: int, steady: Sequence[bool]) -> Value | None:
    assert isinstance(value.primitive, Contract)
    parts = list(map(_Part, value.primitive.indexes, (x.shape for x in (*value.operands, value))))
    for roles in itertools.permutations(_Role):
        cast = dict(zip(roles, parts, strict=True))
        if found := list(_slides(*(cast[role] for role in _Role))):
            is_steady = steady[roles.index(_Role.FILTER)]
            cost = partial(
                _cost, parts=cast, filter_cost=READING_COST if is_steady else FILTER_COST
            )
            best = min(_tilings(found), key=cost, default=None)
            if best and cost(best) * LEAST_GAIN < direct + READING_COST * math.prod(
                cast[_Role.FILTER].shape
            ):
                return _transformed(value, parts, roles, best)
    return None


def _slides(signal: _Part, filter_: _Part, response: _Part) -> Iterator[_Slide]:
    """Yield the pairs of axes along which these are a signal, its filter and their response."""
    for entry in signal.entries:
        if [scale for _, scale in entry.terms] == [1, 1]:
            # The two are interchangeable. A fixed choice lets the passes share their transforms.
            place, tap = entry.axes
            apart = place not in axes_in(filter_.entries) and tap not in axes_in(response.entries)
            if apart and response.spans(place) and filter_.spans(tap):
                yield _Slide(place, tap)


def _tilings(slides: Sequence[_Slide]) -> Iterator[list[_Slide]]:
    """Yield each choice of tile widths, for two of the axes if that is possible."""
    rank = 2 if sum(slide.tap.extent < max(TILE_WIDTHS[2]) for slide in slides) > 1 else 1
    for chosen in itertools.combinations(slides, rank):
        widths = TILE_WIDTHS[rank]
        options = ([s._replace(width=n) for n in widths if n > s.tap.extent] for s in chosen)
        yield from map(list, itertools.product(*options))


def _cost(slides: Sequence[_Slide], parts: Mapping[_Role, _Part], filter_cost: float) -> float:
    points = math.prod(slide.width for slide in slides)
    after = {role: part.transformed(slides) for role, part in parts.items()}
    products = positions(axes_in(*(part.entries for part in after.values())))
    costs = {role: filter_cost if role is _Role.FILTER else DATA_COST for role in parts}
    return points * (products + sum(math.prod(after[x].shape) * costs[x] for x in parts))


def _transformed(
    value: Value, parts: Sequence[_Part], roles: Sequence[_Role], slides: Sequence[_Slide]
) -> Value:
    spare = max(axes_in(*(part.entries for part in parts))).number + 1
    points = [Affine.of(Axis(spare + n, slide.width)) for n, slide in enumerate(slides)]
    after = [part.transformed(slides) for part in parts]
    shapes = [(*(slide.width for slide in slides), *part.shape) for part in after]
    matrices = [tuple(_matrices(s.step, s.tap.extent)[role] for s in slides) for role in roles]
    tiles = [
        part.tiles(slides, tuple(len(matrix[0]) for matrix in own))
        for part, own in zip(parts, matrices, strict=True)
    ]
    factors = tuple(
        node(Transform(matrices[n], axes(*shapes[n])), (view(x, *tiles[n]),), shapes[n])
        for n, x in enumerate(value.operands)
    )
    product = node(Contract(*((*points, *part.entries) for part in after)), factors, shapes[2])
    transposes = tuple(tuple(zip(*matrix, strict=True)) for matrix in matrices[2])
    return node(Transform(transposes, tiles[2].entries), (product,), value.shape)


@cache
def _matrices(results: int, taps: int) -> dict[_Role, Matrix]:
    """Return Bᵀ, G and A by Toom and Cook's construction, each with one row for each point."""
    points = POINTS[: results + taps - 2]

    def with_roots(roots: Sequence[Fraction]) -> list[Fraction]:
        coefficients = [Fraction(1)]
        for root in roots:
            pairs = zip([Fraction(0), *coefficients], [*coefficients, Fraction(0)], strict=True)
            coefficients = [shifted - root * own for shifted, own in pairs]
        return coefficients + [Fraction(0)] * (len(points) - len(roots))

    def powers(count: int, divided: bool) -> list[list[Fraction]]:
        scales = [math.prod(p - q for q in points if q != p) if divided else 1 for p in points]
        rows = [
            [p**n / scale for n in range(count)] for p, scale in zip(points, scales, strict=True)
        ]
        return [*rows, [Fraction(n == count - 1) for n in range(count)]]

    exact = {
        _Role.SIGNAL: [with_roots([q for q in points if q != p]) for p in (*points, None)],
        _Role.FILTER: powers(taps, divided=True),
        _Role.RESPONSE: powers(results, divided=False),
    }
    return {role: tuple(tuple(map(float, row)) for row in rows) for role, rows in exact.items()}
