"""Keeps strides out of products, and computes only what a stride does not skip.

A 1x1 convolution at stride 2 becomes a plain matrix product on a compact copy of every fourth
pixel. If nothing else reads the other pixels, the layers before it leave them out too.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from netrun.compiler.affine import Affine, Axis, Index, Shape, axes, axes_in, fits
from netrun.compiler.graph import Function, merger, rebuilt
from netrun.compiler.primitives import Contract, Map, Scan, Sum, View
from netrun.compiler.value import Value, node, view

MOST_DEPTH = 64
"""How many Values a stride is passed back through."""


def thin_strided_products(function: Function) -> Function:
    # A recurrence's body and its gradient's copy of it must stay alike, in order to merge.
    if any(isinstance(value.primitive, Scan) for value in function.values()):
        return function
    function = function.rewritten(_compacted, _spread_once, merger())
    values = function.values()
    readers = Counter([*function.outputs, *(x for value in values for x in set(value.operands))])
    new: dict[Value, Value] = {}
    sole: set[Value] = set()
    for value in values:
        new[value] = _passed_back(rebuilt(value, new), sole, MOST_DEPTH)
        if readers[value] == 1:
            sole.add(new[value])
    return function.with_values(new)


def skips_elements(value: Value) -> bool:
    """Whether a Value takes every nth element of its operand, along one or more dimensions."""
    if not isinstance(value.primitive, View):
        return False
    index, (x,) = value.primitive.index, value.operands
    strides = [_stride(entry) for entry in index]
    in_order = [entry.axes for entry in index] == [entry.axes for entry in axes(*value.shape)]
    return in_order and max(strides, default=1) > 1 and min(strides) > 0 and fits(index, x.shape)


def _stride(entry: Affine) -> int:
    return entry.terms[0][1] if len(entry.terms) == 1 else 1


class _Compact(NamedTuple):
    """The elements of an array that a strided index names."""

    inner: Index
    """That index, into these alone."""
    places: Index
    """Where they lie in the whole array."""
    shape: Shape

    @staticmethod
    def of(index: Index, shape: Shape) -> _Compact:
        strided = [n for n, entry in enumerate(index) if _stride(entry) > 1 and fits(index, shape)]
        inner, sizes = list(index), list(shape)
        for n in strided:
            (axis,) = index[n].axes
            inner[n], sizes[n] = Affine.of(axis), axis.extent
        places = list(axes(*sizes))
        for n in strided:
            places[n] = places[n] * _stride(index[n]) + index[n].offset
        return _Compact(tuple(inner), tuple(places), tuple(sizes))


def _compacted(value: Value) -> Value:
    if not isinstance(value.primitive, Contract):
        return value
    (a, b), shapes = value.operands, [x.shape for x in (*value.operands, value)]
    left, right, out = map(_Compact.of, value.primitive.indexes, shapes)
    if [left.shape, right.shape, out.shape] == shapes:
        return value
    operands = view(a, left.places, left.shape), view(b, right.places, right.shape)
    product = node(Contract(left.inner, right.inner, out.inner), operands, out.shape)
    return node(Sum(out.places), (product,), value.shape)


def _spread_once(value: Value) -> Value:
    """Add two compact gradients before they are spread out."""
    if value.primitive == Map("add"):
        a, b = value.operands
        if isinstance(a.primitive, Sum) and a.primitive == b.primitive:
            (x,), (y,) = a.operands, b.operands
            if x.shape == y.shape and x.size < value.size:
                return node(a.primitive, (x + y,), value.shape)
    return value


def _thinned(x: Value, skipping: View, shape: Shape, sole: set[Value], depth: int) -> Value:
    """Return `skipping` of x, computing no more than that of the Values that have a sole reader."""
    if x in sole and depth:
        if isinstance(x.primitive, Map):
            thin = {y: _thinned(y, skipping, shape, sole, depth - 1) for y in set(x.operands)}
            return node(x.primitive, tuple(thin[y] for y in x.operands), shape, x.dtype)
        if (strided := _with_strides(x, skipping.index, shape)) is not None:
            product = _compacted(strided)
            assert isinstance(product.primitive, Contract)
            operands = tuple(
                y if y in x.operands else _passed_back(y, sole, depth - 1) for y in product.operands
            )
            return node(product.primitive, operands, shape)
    return view(x, skipping.index, shape)


def _passed_back(value: Value, sole: set[Value], depth: int) -> Value:
    if isinstance(value.primitive, View) and skips_elements(value):
        return _thinned(value.operands[0], value.primitive, value.shape, sole, depth)
    return value


def _with_strides(x: Value, index: Index, shape: Shape) -> Value | None:
    """Return the contraction that gives only these elements of x, if there is one."""
    if not isinstance(x.primitive, Contract):
        return None
    out = list(x.primitive.out)
    changes: dict[Axis, Affine] = {}
    for n, (entry, size) in enumerate(zip(index, shape, strict=True)):
        if size < x.shape[n]:
            named = out[n].axes
            is_plain = len(named) == 1 and out[n] == Affine.of(Axis(named[0].number, x.shape[n]))
            if not is_plain or named[0] in axes_in(out[:n], out[n + 1 :]):
                return None
            out[n] = Affine.of(Axis(named[0].number, size))
            changes[named[0]] = out[n] * _stride(entry) + entry.offset
    left, right = (
        tuple(entry.substitute(changes) for entry in own)
        for own in (x.primitive.left, x.primitive.right)
    )
    return node(Contract(left, right, tuple(out)), x.operands, shape)
