"""Index arithmetic: sums of loop axes with constant coefficients, such as `2*y + r - 1`."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Shape = tuple[int, ...]


class Axis(NamedTuple):
    """A loop variable that runs over `range(extent)`."""

    number: int
    extent: int

    def __repr__(self) -> str:
        return f"i{self.number}<{self.extent}>"


@dataclass(frozen=True, slots=True)
class Affine:
    """`offset + sum(coefficient * axis)`. Terms are sorted, so equal sums compare equal."""

    terms: tuple[tuple[Axis, int], ...] = ()
    offset: int = 0

    @staticmethod
    def of(axis: Axis) -> Affine:
        # An axis with one position is always 0, and leaving it out simplifies every pass.
        return Affine(((axis, 1),) if axis.extent > 1 else ())

    def __add__(self, other: Affine | int) -> Affine:
        if not isinstance(other, Affine):
            return Affine(self.terms, self.offset + other)
        if not self.terms or not other.terms:
            return Affine(self.terms or other.terms, self.offset + other.offset)
        return _combination(((self, 1), (other, 1)))

    def __mul__(self, factor: int) -> Affine:
        terms = tuple((axis, coefficient * factor) for axis, coefficient in self.terms)
        return Affine(terms if factor else (), self.offset * factor)

    def __sub__(self, other: Affine | int) -> Affine:
        return self + other * -1

    def __rsub__(self, other: int) -> Affine:
        return self * -1 + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        parts = [repr(axis) if scale == 1 else f"{scale}*{axis!r}" for axis, scale in self.terms]
        return "+".join([*parts, str(self.offset)] if self.offset or not parts else parts)

    @property
    def axes(self) -> list[Axis]:
        return [axis for axis, _ in self.terms]

    @property
    def lowest(self) -> int:
        return self.offset + sum(scale * (a.extent - 1) for a, scale in self.terms if scale < 0)

    @property
    def highest(self) -> int:
        return self.offset + sum(scale * (a.extent - 1) for a, scale in self.terms if scale > 0)

    def coefficient(self, axis: Axis | None) -> int:
        for other, coefficient in self.terms:
            if other == axis:
                return coefficient
        return 0

    def without(self, axis: Axis | None) -> Affine:
        return Affine(tuple(term for term in self.terms if term[0] != axis), self.offset)

    def fits(self, size: int) -> bool:
        """Whether every value lies in `range(size)`."""
        low = high = self.offset
        for axis, scale in self.terms:
            if scale > 0:
                high += scale * (axis.extent - 1)
            else:
                low += scale * (axis.extent - 1)
        return low >= 0 and high < size

    def is_injective(self) -> bool:
        """Whether different positions of the axes always give different values."""
        reach = 0
        for axis, coefficient in sorted(self.terms, key=lambda term: abs(term[1])):
            if abs(coefficient) <= reach:
                return False
            reach += abs(coefficient) * (axis.extent - 1)
        return True

    def substitute(self, replacements: Mapping[Axis, Affine]) -> Affine:
        if not self.terms or not any(axis in replacements for axis, _ in self.terms):
            return self
        parts = [(replacements.get(axis) or Affine.of(axis), scale) for axis, scale in self.terms]
        return _combination(parts, self.offset)


def _combination(parts: Iterable[tuple[Affine, int]], offset: int = 0) -> Affine:
    terms: dict[Axis, int] = {}
    for part, factor in parts:
        offset += part.offset * factor
        for axis, coefficient in part.terms:
            terms[axis] = terms.get(axis, 0) + coefficient * factor
    return Affine(tuple(sorted(filter(operator.itemgetter(1), terms.items()))), offset)


Index = tuple[Affine, ...]


@functools.lru_cache(4096)
def axes(*extents: int) -> Index:
    """Return one fresh loop variable for each extent, numbered from 0."""
    return tuple(Affine.of(Axis(number, extent)) for number, extent in enumerate(extents))


def axes_in(*indexes: Iterable[Affine]) -> list[Axis]:
    """Return the axes that the indexes mention, in order of their numbers."""
    return sorted({axis for index in indexes for entry in index for axis, _ in entry.terms})


def positions(some: Iterable[Axis]) -> int:
    """Return how many combinations of values some axes have."""
    return math.prod(axis.extent for axis in some)


@functools.lru_cache(16384)
def compose(index: Index, shape: Shape, position: Index) -> Index:
    """Evaluate `index`, which is written in `axes(*shape)`, at `position`."""
    replacements = {Axis(n, extent): position[n] for n, extent in enumerate(shape)}
    return tuple(entry.substitute(replacements) for entry in index)


def flatten(index: Sequence[Affine], shape: Sequence[int]) -> Affine:
    """Return the offset of `index` in a C-ordered array."""
    strides = itertools.accumulate(shape[:0:-1], operator.mul, initial=1) if shape else ()
    return _combination(zip(index[::-1], strides, strict=True))


def fits(index: Index, shape: Shape) -> bool:
    return all(itertools.starmap(Affine.fits, zip(index, shape, strict=True)))


def colliding_axes(index: Index) -> set[Axis]:
    """Return the axes of `index` along which two positions may name the same element."""
    distinct = axes_in(entry for entry in index if entry.is_injective())
    return set(axes_in(index)).difference(distinct)


def overlapping_axes(index: Index) -> set[Axis]:
    """Return few and short axes that, held still, leave `index` free of collisions."""
    held: set[Axis] = set()
    while colliding := colliding_axes(index):
        shortest = min(colliding, key=lambda axis: (axis.extent, axis.number))
        held.add(shortest)
        index = tuple(entry.without(shortest) for entry in index)
    return held


def covers(index: Index, shape: Shape) -> bool:
    """Whether `index` names every element of `shape`, each at one position of its axes."""
    is_complete = positions(axes_in(index)) == math.prod(shape)
    return is_complete and fits(index, shape) and not colliding_axes(index)


def tiles(index: Index, shape: Shape) -> bool:
    """As `covers`, but `index` may also run on past the end of `shape`."""
    reach = tuple(entry.highest + 1 for entry in index)
    return all(map(operator.ge, reach, shape)) and covers(index, reach)


def split_index(source: Shape, target: Shape) -> Index | None:
    """Return the index that reads `source` as `target`, if the reshape only splits axes."""
    remaining = [Axis(number, size) for number, size in enumerate(target) if size > 1]
    index = []
    for size in source:
        entry, covered = Affine(), 1
        while covered < size:
            axis = remaining.pop(0)
            entry, covered = entry * axis.extent + Affine.of(axis), covered * axis.extent
        if covered != size:
            return None
        index.append(entry)
    return tuple(index)
