"""Symbolic arrays. Arithmetic on them builds a graph and computes nothing."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netrun.compiler.affine import Affine, Index, Shape, axes, compose, fits
from netrun.compiler.primitives import (
    Constant,
    Contract,
    DType,
    Input,
    Iota,
    Map,
    Primitive,
    Reshape,
    Sum,
    View,
)


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Value:
    """The result of a primitive. Operators broadcast as NumPy's do, but `==` is identity."""

    primitive: Primitive
    operands: tuple[Value, ...]
    shape: Shape
    dtype: DType

    # Makes `np.float32(2) * value` come here and not into NumPy.
    __array_ufunc__ = None

    def __repr__(self) -> str:
        return f"<{self.primitive} {self.dtype.value}{list(self.shape)}>"

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth value while the graph is built: use `where`")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def at(self, *index: Affine | int) -> Indexed:
        """Name the elements that a contraction reads."""
        return Indexed(self, tuple(Affine() + entry for entry in index))

    def reshape(self, *shape: int) -> Value:
        """Return the same elements in another shape. One size may be -1."""
        if -1 in shape:
            rest = self.size // max(1, -math.prod(shape))
            shape = tuple(rest if size == -1 else size for size in shape)
        if math.prod(shape) != self.size:
            raise ValueError(f"cannot reshape {self.shape} to {shape}")
        return node(Reshape(), (self,), shape)

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return apply("subtract", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return apply("subtract", other, self)

    def __mul__(self, other: Operand) -> Value:
        return apply("multiply", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return apply("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return apply("divide", other, self)

    def __floordiv__(self, other: Operand) -> Value:
        """Divide integers that are not negative."""
        return apply("quotient", self, other)

    def __neg__(self) -> Value:
        return apply("negate", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __lt__(self, other: Operand) -> Value:
        return apply("less", self, other, dtype=DType.BOOL)

    def __le__(self, other: Operand) -> Value:
        return apply("less_equal", self, other, dtype=DType.BOOL)

    def __gt__(self, other: Operand) -> Value:
        return apply("less", other, self, dtype=DType.BOOL)

    def __ge__(self, other: Operand) -> Value:
        return apply("less_equal", other, self, dtype=DType.BOOL)

    def __and__(self, other: Operand) -> Value:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return apply("xor", self, other)

    def __invert__(self) -> Value:
        return apply("xor", self, True)

    def __rshift__(self, bits: int) -> Value:
        """Shift zeros in from the left."""
        return apply("shift_right", self, bits)

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Value | float


class Indexed(NamedTuple):
    value: Value
    index: Index  # type: ignore[assignment]


def placeholder(name: str, shape: Shape, dtype: DType = DType.FLOAT) -> Value:
    return Value(Input(name), (), shape, dtype)


def full(shape: Shape, number: float, dtype: DType = DType.FLOAT) -> Value:
    if dtype is not DType.FLOAT and number != int(number):
        raise TypeError(f"{number} is not of type {dtype.value}: use `to_float`")
    return Value(Constant(float(number) if dtype is DType.FLOAT else int(number)), (), shape, dtype)


def is_constant(value: Value, number: float) -> bool:
    return isinstance(value.primitive, Constant) and value.primitive.number == number


def view(x: Value, index: Index, shape: Shape, fill: float = 0) -> Value:
    """Return `out[i] = x[index(i)]`, with `index` written in `axes(*shape)`."""
    return node(View(index, 0 if fits(index, x.shape) else fill), (x,), shape)


def broadcast(x: Value, shape: Shape) -> Value:
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    if x.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(f"cannot broadcast {x.shape} to {shape}")
    trailing = zip(axes(*shape)[len(shape) - x.ndim :], x.shape, strict=True)
    return view(x, tuple(axis if size > 1 else Affine() for axis, size in trailing), shape)


def apply(op: str, *operands: Operand, dtype: DType | None = None) -> Value:
    """Apply a scalar op to each element. Numbers take the type of the Values beside them."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    shape = values[0].shape
    if any(value.shape != shape for value in values):
        shape = np.broadcast_shapes(*(value.shape for value in values))
    # The condition of `where` has no say in the type.
    typed = {value.dtype for value in (values[1:] if op == "where" else values)} or {DType.FLOAT}
    if len(typed) > 1:
        raise TypeError(f"`{op}` mixes {' and '.join(sorted(t.value for t in typed))}")
    common = typed.pop()

    def widen(operand: Operand) -> Value:
        if not isinstance(operand, Value):
            return full(shape, operand, common)
        return operand if operand.shape == shape else broadcast(operand, shape)

    return node(Map(op), tuple(map(widen, operands)), shape, dtype or common)


def node(
    primitive: Primitive, operands: tuple[Value, ...], shape: Shape, dtype: DType | None = None
) -> Value:
    """Make a Value, or a simpler one that equals it. The type defaults to the first operand's."""
    value = Value(primitive, operands, shape, dtype or operands[0].dtype)
    if 0 in shape:
        return full(shape, 0, value.dtype)
    match primitive:
        case Map(op):
            return _simplify_map(value, op)
        case View():
            return _simplify_view(value, primitive)
        case Reshape():
            return _simplify_reshape(value)
        case Sum() | Contract() if any(is_constant(x, 0) or not x.size for x in operands):
            return full(shape, 0, value.dtype)
        case Sum(index) if (inverse := _invert(index, operands[0].shape, shape)) is not None:
            return view(operands[0], inverse, shape)
    return value


def _simplify_map(value: Value, op: str) -> Value:
    neutral = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}.get(op)
    if neutral is not None:
        first, second = value.operands
        if is_constant(second, neutral):
            return first
        if is_constant(first, neutral) and op in ("add", "multiply"):
            return second
    return value


def _simplify_view(value: Value, outer: View) -> Value:
    (x,) = value.operands
    if not x.size:
        return full(value.shape, outer.fill, x.dtype)
    if x.shape == value.shape and outer.index == axes(*x.shape):
        return x
    if not fits(outer.index, x.shape):
        return full(value.shape, outer.fill, x.dtype) if is_constant(x, outer.fill) else value
    match x.primitive:
        case Constant(number):
            return full(value.shape, number, x.dtype)
        case Iota(entry):
            return Value(Iota(*compose((entry,), x.shape, outer.index)), (), value.shape, x.dtype)
        case View(index, fill):
            return view(x.operands[0], compose(index, x.shape, outer.index), value.shape, fill)
    return value


def _simplify_reshape(value: Value) -> Value:
    (x,) = value.operands
    if x.shape == value.shape:
        return x
    match x.primitive:
        case Constant(number):
            return full(value.shape, number, x.dtype)
        case Reshape():
            return x.operands[0].reshape(*value.shape)
    return value


def _invert(index: Index, source: Shape, target: Shape) -> Index | None:
    """Return the View index that equals a Sum which only moves elements: transpose, pad, crop."""
    inverse: dict[int, Affine] = {}
    unit_axes = [number for number, size in enumerate(source) if size == 1]
    for place, (entry, position) in enumerate(zip(index, axes(*target), strict=True)):
        moved = position - entry.offset
        if len(entry.terms) == 1 and entry.terms[0][1] == 1:
            number = entry.axes[0].number
        elif entry.terms or (moved != Affine() and not unit_axes):
            return None
        elif moved == Affine():
            continue
        else:
            number = unit_axes.pop(unit_axes.index(place) if place in unit_axes else 0)
        if inverse.setdefault(number, moved) is not moved:
            return None
    if any(size > 1 and number not in inverse for number, size in enumerate(source)):
        return None
    return tuple(inverse.get(number, Affine()) for number in range(len(source)))
