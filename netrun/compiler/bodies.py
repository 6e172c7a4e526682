"""The loop nests that compute one Value, with all that is inlined into it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

from netrun.compiler.affine import (
    Affine,
    Axis,
    Index,
    axes,
    axes_in,
    compose,
    covers,
    flatten,
    tiles,
)
from netrun.compiler.inlining import is_alias, view_index
from netrun.compiler.nest import (
    PICKED,
    Access,
    Body,
    Buffer,
    Inside,
    Nest,
    Store,
    Term,
    Total,
    zero_nest,
)
from netrun.compiler.primitives import (
    Concat,
    Constant,
    Contract,
    DType,
    Gather,
    Iota,
    Map,
    Max,
    Scatter,
    Sum,
    Transform,
    View,
)
from netrun.compiler.small_matrices import multiply
from netrun.compiler.value import Value


def nests_of(value: Value, buffers: dict[Value, Buffer]) -> Iterator[Nest]:
    """Yield the nests that fill the buffer of `value`."""
    if not value.size:
        return
    buffer, read = buffers[value], _Reader(buffers)
    match value.primitive, value.operands:
        case Concat(axis), parts:
            start = 0
            for part in parts:
                position, read = axes(*part.shape), _Reader(buffers)
                index = tuple(x + start if n == axis else x for n, x in enumerate(position))
                yield read.nest(position, Store(Access.to(buffer, index), read(part, position)))
                start += part.shape[axis]
        case Contract(left, right, out), (a, b):
            factors = read(a, left), read(b, right)
            yield from _summed(read, (*left, *right, *out), Access.to(buffer, out), factors)
        case Sum(index), (x,):
            position = axes(*x.shape)
            yield from _summed(read, position, Access.to(buffer, index), (read(x, position),))
        case Max(_, result), (x,):
            position = axes(*x.shape)
            kept, searched = position[: value.ndim], position[value.ndim :]
            term = Term(Total("max"), (read(x, position),), x.dtype)
            if result == "position":
                place = read.add(Iota(flatten(searched, x.shape[value.ndim :])), (), DType.INT)
                term = Term(Total("argmax"), (*term.arguments, place), DType.INT)
            nest = read.nest(position, Store(Access.to(buffer, kept), read.add(*term)))
            yield replace(nest, reduced=frozenset(axes_in(searched)))
        case Transform() as transform, (x,):
            yield from _transformed(read, transform, x, buffer)
        case Scatter(axis), (x, positions):
            position = axes(*x.shape)
            target = Access.to(buffer, _picking(position, axis, value.shape[axis]))
            store = Store(target, read(x, position), (read(positions, position),))
            yield zero_nest(Access.whole(buffer))
            yield replace(read.nest(position, store), accumulates=True)
        case _:
            position = axes(*value.shape)
            yield read.nest(position, Store(Access.whole(buffer), read.compute(value, position)))


def _summed(read: _Reader, domain: Index, target: Access, terms: tuple[int, ...]) -> Iterator[Nest]:
    reduced = frozenset(axes_in(domain)).difference(axes_in(target.index))
    total = read.add(Total("dot" if len(terms) == 2 else "sum"), terms, target.buffer.dtype)
    store = Store(target, total if reduced or len(terms) == 2 else terms[0])
    accumulates = not covers(target.index, target.shape)
    if accumulates:
        yield zero_nest(Access.whole(target.buffer))
    yield replace(read.nest(domain, store), reduced=reduced, accumulates=accumulates)


def _transformed(read: _Reader, transform: Transform, x: Value, buffer: Buffer) -> Iterator[Nest]:
    """Yield a nest whose body transforms one whole tile, so that it stays in registers."""
    rank = len(transform.matrices)
    rest = axes(*x.shape)[rank:]
    shape = (*map(len, transform.matrices), *x.shape[rank:])

    @cache
    def line(depth: int, others: tuple[int, ...]) -> list[int]:
        """Transform along axis `depth`. The axes before it have been transformed already."""
        places = [(*others[:depth], n, *others[depth:]) for n in range(x.shape[depth])]
        entries = [element(depth, place) for place in places]
        return multiply(read.body, transform.matrices[depth], entries)

    def element(depth: int, place: tuple[int, ...]) -> int:
        if depth == 0:
            return read(x, (*(Affine((), n) for n in place), *rest))
        return line(depth - 1, (*place[: depth - 1], *place[depth:]))[place[depth - 1]]

    stores = []
    for place in itertools.product(*map(range, shape[:rank])):
        index = compose(transform.index, shape, (*(Affine((), n) for n in place), *rest))
        stores.append(Store(Access.to(buffer, index), element(rank, place)))
    accumulates = not tiles(transform.index, buffer.shape)
    if accumulates:
        yield zero_nest(Access.whole(buffer))
    nest = Nest(tuple(axes_in(rest)), tuple(read.body.terms), tuple(stores))
    yield replace(nest, accumulates=accumulates, is_tiled=not accumulates)


def _picking(index: Index, axis: int, size: int) -> Index:
    return (*index[:axis], Affine.of(Axis(PICKED, size)), *index[axis + 1 :])


class _Reader:
    """Builds the body of one nest: loads the Values that are stored, and computes the others."""

    def __init__(self, buffers: dict[Value, Buffer]) -> None:
        self._buffers, self.body = buffers, Body()
        self._terms: dict[tuple[Value, Index], int] = {}
        self.add: Callable[..., int] = lambda *parts: self.body.add(Term(*parts))

    def nest(self, domain: Index, store: Store) -> Nest:
        return Nest(tuple(axes_in(domain)), tuple(self.body.terms), ()).keeping([store])

    def __call__(self, value: Value, index: Index, picked: tuple[int, ...] = ()) -> int:
        if picked or (value, index) not in self._terms:
            if value in self._buffers:
                term = self.add(Access.to(self._buffers[value], index), picked, value.dtype)
            else:
                term = self.compute(value, index, picked)
            self._terms[value, index] = term
        return self._terms[value, index]

    def compute(self, value: Value, index: Index, picked: tuple[int, ...] = ()) -> int:
        primitive, operands = value.primitive, value.operands
        if is_alias(value):
            access = Access(self._buffers[operands[0]], value.shape, index)
            return self.add(access, picked, value.dtype)
        if (viewed := view_index(value)) is not None:
            inner = compose(viewed, value.shape, index)
            term = self(operands[0], inner, picked)
            return self._padded(term, value, inner) if isinstance(primitive, View) else term
        match primitive:
            case Constant():
                return self.add(primitive, (), value.dtype)
            case Iota(entry):
                return self.add(Iota(*compose((entry,), value.shape, index)), (), DType.INT)
            case Map():
                return self.add(primitive, tuple(self(x, index) for x in operands), value.dtype)
            case Gather(axis):
                table, positions = operands
                picking = _picking(index, axis, table.shape[axis])
                return self(table, picking, (self(positions, index),))
        raise TypeError(f"cannot lower {value}")

    def _padded(self, term: int, value: Value, inner: Index) -> int:
        assert isinstance(value.primitive, View)
        (x,) = value.operands
        if x in self._buffers and not value.primitive.fill:
            return term
        for own, entry, size in zip(value.primitive.index, inner, x.shape, strict=True):
            if not own.fits(size):
                inside = self.add(Inside(entry, size), (), DType.BOOL)
                fill = self.add(Constant(value.primitive.fill), (), value.dtype)
                term = self.add(Map("where"), (inside, term, fill), value.dtype)
        return term
