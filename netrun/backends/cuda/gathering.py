"""Turns `out[index(i)] += x[i]` inside out, so that each thread adds up one element.

Atomic additions would be simpler, but their order, and so their result, changes from run to run.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from netrun.compiler.affine import Affine, Axis, axes_in, colliding_axes, overlapping_axes
from netrun.compiler.nest import (
    PICKED,
    TIME,
    Access,
    Body,
    Inside,
    Nest,
    Store,
    Term,
    Total,
    is_zeroing,
)
from netrun.compiler.primitives import Constant, DType, Iota, Map

INT, BOOL = DType.INT, DType.BOOL


def is_scatter(nest: Nest) -> bool:
    """Whether the places to which a nest adds come from data."""
    return bool(nest.stores[0].arguments)


def without_zeroing(nests: Sequence[Nest]) -> list[Nest]:
    """Drop the nests that clear a sum's buffer. Gathered, or in a library, a sum fills it all."""
    filled = {b for nest in nests if nest.accumulates and not is_scatter(nest) for b in nest.writes}
    return [n for n in nests if n.accumulates or not (is_zeroing(n) and n.writes <= filled)]


def gathered(nest: Nest) -> Nest:
    return _Gatherer(nest).nest() if nest.accumulates and not is_scatter(nest) else nest


class _Gatherer:
    """Works out from an element's position, and from a few looped axes, the other axes' values."""

    def __init__(self, nest: Nest) -> None:
        self._body = Body()
        self._conditions: list[int] = []
        self._solved: dict[Axis, int] = {}
        self._copy = functools.cache(self._restate)
        self._spare = max((axis.number for axis in nest.axes), default=0) + 1
        index = nest.stores[0].access.index
        flips = {a: a.extent - 1 - Affine.of(a) for e in index for a, scale in e.terms if scale < 0}
        self._source = self._split_windows(nest.substitute(flips))

    def nest(self) -> Nest:
        source = self._source
        (store,) = source.stores
        index, shape = store.access.index, store.access.shape
        self._looped = source.reduced | overlapping_axes(index)
        place = [
            entry if TIME in (a.number for a in entry.axes) else Affine.of(self._new_axis(size))
            for entry, size in zip(index, shape, strict=True)
        ]
        # An entry that overlaps itself can only be checked, once the others have fixed its axes.
        for n in sorted(
            range(len(index)), key=lambda n: not self._unknown(index[n]).is_injective()
        ):
            self._solve(index[n], place[n])

        valid = self._constant(1, BOOL)
        for condition in self._conditions + [self._copy(n) for n in self._window_checks]:
            valid = self._apply("and", valid, condition, dtype=BOOL)
        dtype = store.access.buffer.dtype
        total = self._apply("where", valid, self._summand(), self._constant(0, dtype), dtype=dtype)
        if self._looped:
            total = self._body.add(Term(Total("sum"), (total,), dtype))
        domain = {axis for axis in axes_in(place) if axis.number != TIME} | self._looped
        return replace(
            source,
            axes=tuple(sorted(domain)),
            terms=tuple(self._body.terms),
            stores=(Store(replace(store.access, index=tuple(place)), total),),
            reduced=frozenset(self._looped),
            accumulates=False,
        )

    def _split_windows(self, nest: Nest) -> Nest:
        """In `2*y + r`, write r as `2*a + b`. Only a then needs a loop."""
        self._window_checks: list[int] = []
        for entry in nest.stores[0].access.index:
            if len(entry.terms) != 2 or not colliding_axes((entry,)):
                continue
            (tap, dilation), (_, stride) = sorted(entry.terms, key=lambda term: term[1])
            if dilation == 1 and 1 < stride < tap.extent:
                strides = Affine.of(self._new_axis(math.ceil(tap.extent / stride)))
                position = strides * stride + Affine.of(self._new_axis(stride))
                check = Term(Inside(Affine.of(tap), tap.extent), (), BOOL)
                self._window_checks.append(len(nest.terms))
                nest = replace(nest, terms=(*nest.terms, check)).substitute({tap: position})
        return nest

    def _solve(self, entry: Affine, position: Affine) -> None:
        """Read the unknown axes of `entry` off `position`, as the digits of a number."""
        unknown = self._unknown(entry)
        rest = self._index(position - (entry - unknown))
        for axis, scale in sorted(unknown.terms, key=lambda term: -term[1]):
            digit = self._apply("quotient", rest, self._constant(scale))
            inside = self._apply(
                "and",
                self._apply("less_equal", self._constant(0), rest, dtype=BOOL),
                self._apply("less", digit, self._constant(axis.extent), dtype=BOOL),
                dtype=BOOL,
            )
            self._conditions.append(inside)
            # Loads happen even where the term does not count, so they must stay in range.
            self._solved[axis] = self._apply("where", inside, digit, self._constant(0))
            rest = self._apply("subtract", rest, self._times(digit, scale))
        self._conditions.append(self._apply("equal", rest, self._constant(0), dtype=BOOL))

    def _unknown(self, entry: Affine) -> Affine:
        known = self._looped | self._solved.keys()
        return Affine(tuple(t for t in entry.terms if t[0] not in known and t[0].number != TIME))

    def _summand(self) -> int:
        what, arguments, dtype = self._source.terms[number := self._source.stores[0].term]
        if not isinstance(what, Total):
            return self._copy(number)
        factors = [self._copy(argument) for argument in arguments]
        return factors[0] if what.kind == "sum" else self._apply("multiply", *factors, dtype=dtype)

    def _restate(self, number: int) -> int:
        """Restate one of the source's terms on the solved axes."""
        what, old, dtype = self._source.terms[number]
        arguments = tuple(map(self._copy, old))
        match what:
            case Iota(entry):
                return self._index(entry)
            case Inside(entry, size):
                low = self._apply("less_equal", self._constant(0), self._index(entry), dtype=BOOL)
                high = self._apply("less", self._index(entry), self._constant(size), dtype=BOOL)
                return self._apply("and", low, high, dtype=BOOL)
            case Access() if solved := [a for a in axes_in(what.index) if a in self._solved]:
                first = PICKED - len(arguments)
                picked = {a: Affine.of(Axis(first - n, a.extent)) for n, a in enumerate(solved)}
                what = what.substitute(picked)
                arguments += tuple(self._solved[axis] for axis in solved)
        return self._body.add(Term(what, arguments, dtype))

    def _index(self, entry: Affine) -> int:
        loops = Affine(tuple(t for t in entry.terms if t[0] not in self._solved), entry.offset)
        total = self._body.add(Term(Iota(loops), (), INT))
        for axis, scale in entry.terms:
            if axis in self._solved:
                total = self._apply("add", total, self._times(self._solved[axis], scale))
        return total

    def _new_axis(self, extent: int) -> Axis:
        self._spare += 1
        return Axis(self._spare, extent)

    def _times(self, term: int, factor: int) -> int:
        return self._apply("multiply", term, self._constant(factor))

    def _constant(self, number: int, dtype: DType = INT) -> int:
        return self._body.add(Term(Constant(number), (), dtype))

    def _apply(self, op: str, *terms: int, dtype: DType = INT) -> int:
        return self._body.add(Term(Map(op), terms, dtype))
