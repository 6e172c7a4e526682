"""Gathers the factors that are the same for many elements, such as a channel's scale.

BatchNorm and Scale then cost one multiply-add together, and share the sums of their gradients.
"""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

from netrun.compiler.affine import Affine, Index, Shape, axes, axes_in
from netrun.compiler.primitives import Carry, Constant, DType, Map, States, Sum, View
from netrun.compiler.value import Value, apply, broadcast, full, node, view

LEAST_SPREAD = 16
"""Over how many elements a factor must be the same."""


class _Product(NamedTuple):
    core: Value
    factor: Value
    """It has the core's rank, and sizes of 1 where it is spread."""


class FactorGatherer:
    """A rule for `rewrite`. Shifts stay where they are: (x - m) * f must be 0 where x is m."""

    def __init__(self) -> None:
        self._products: dict[Value, _Product] = {}
        self._ages: dict[Value, int] = {}
        self._recurrent: set[Value] = set()

    def __call__(self, value: Value) -> Value:
        # A recurrence's body and its gradient's copy of it must stay alike, in order to merge.
        if isinstance(value.primitive, Carry | States) or not self._recurrent.isdisjoint(
            value.operands
        ):
            self._recurrent.add(value)
        if value.dtype is not DType.FLOAT or value in self._recurrent:
            return value
        match value.primitive, value.operands:
            case Map("negate"), (x,):
                return self._scaled(value, x, full((1,) * x.ndim, -1))
            case Map("multiply"), (a, b):
                return self._product(value, a, b)
            case Map("add"), (a, b):
                for x, other in ((a, b), (b, a)):
                    if x in self._products:
                        return apply("multiply_add", *x.operands, other)
            case Sum(index), (x,):
                if x in self._products:
                    core, factor = self._products[x]
                    if (outside := _on_the_result(factor, value)) is not None:
                        return _bare_sum(core, index, value.shape) * outside
                return _bare_sum(x, index, value.shape)
        return value

    def _product(self, value: Value, a: Value, b: Value) -> Value:
        for x, other in ((a, b), (b, a)):
            if (factor := _unspread(other)) is not None:
                return self._scaled(value, x, factor)
        if not (scaled := [self._products[x].factor for x in (a, b) if x in self._products]):
            return value
        cores = [self._products[x].core if x in self._products else x for x in (a, b)]
        # In a fixed order, so that equal products merge.
        cores.sort(key=lambda core: self._ages.setdefault(core, len(self._ages)))
        return self._scaled(value, cores[0] * cores[1], reduce(Value.__mul__, scaled))

    def _scaled(self, value: Value, x: Value, factor: Value) -> Value:
        """Return `value`, which is `x * factor`, with all its factors as one."""
        if x in self._products:
            x, factor = self._products[x].core, self._products[x].factor * factor
        if factor.size * LEAST_SPREAD > x.size:
            return value
        result = Value(Map("multiply"), (x, broadcast(factor, x.shape)), x.shape, x.dtype)
        self._products[result] = _Product(x, factor)
        return result


def _bare_sum(x: Value, index: Index, shape: Shape) -> Value:
    """Return a Sum made without axes of size 1, so that equal sums merge whatever their shapes."""
    kept = [n for n, size in enumerate(shape) if size > 1 or index[n] != Affine()]
    total = node(Sum(tuple(index[n] for n in kept)), (x,), tuple(shape[n] for n in kept))
    return total.reshape(*shape)


def _unspread(value: Value) -> Value | None:
    """Return a broadcast Value with sizes of 1 along the axes over which it is spread."""
    match value.primitive:
        case Constant(number):
            return full((1,) * value.ndim, number)
        case View(index, fill):
            kept = {axis.number for axis in axes_in(index)}
            shape = tuple(size if n in kept else 1 for n, size in enumerate(value.shape))
            small = view(value.operands[0], index, shape, fill)
            return small if small.size * LEAST_SPREAD <= value.size else None
    return None


def _on_the_result(factor: Value, total: Value) -> Value | None:
    """Return the factor as the elements of a Sum see it, if it is the same for all their terms."""
    assert isinstance(total.primitive, Sum)
    entries, position = total.primitive.index, axes(*total.shape)
    index = []
    for own, size in zip(axes(*factor.shape), factor.shape, strict=True):
        if size == 1:
            index.append(own)
        elif own in entries and total.shape[entries.index(own)] == size:
            index.append(position[entries.index(own)])
        else:
            return None
    return view(factor, tuple(index), total.shape)
