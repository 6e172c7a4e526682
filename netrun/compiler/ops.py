"""The vocabulary in which layers and solver rules state their maths."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from netrun.compiler.affine import Affine, Shape, axes, flatten
from netrun.compiler.primitives import Concat, Contract, DType, Gather, Iota, Max, Proxy, Sum
from netrun.compiler.value import Indexed, Operand, Value, apply, full, node, view

Axes = int | Iterable[int] | None


def exp(x: Value) -> Value:
    return apply("exp", x)


def log(x: Value) -> Value:
    return apply("log", x)


def sqrt(x: Value) -> Value:
    return apply("sqrt", x)


def tanh(x: Value) -> Value:
    return apply("tanh", x)


def sigmoid(x: Value) -> Value:
    return apply("sigmoid", x)


def relu(x: Value) -> Value:
    return apply("relu", x)


def floor(x: Value) -> Value:
    return apply("floor", x)


def sign(x: Value) -> Value:
    return to_float(x > 0) - to_float(x < 0)


def power(x: Value, exponent: float) -> Value:
    """Return x ** exponent. As in C, a negative x needs a whole exponent."""
    if exponent in (0, 1, 2):
        return (full(x.shape, 1), x, x * x)[int(exponent)]
    if exponent == 0.5:
        return sqrt(x)
    if exponent != int(exponent):
        return apply("power", x, exponent)
    magnitude = apply("power", abs(x), exponent)
    return where(x < 0, -magnitude, magnitude) if exponent % 2 else magnitude


def maximum(a: Operand, b: Operand) -> Value:
    """Return the larger, or NaN if `a` is NaN. At a tie the gradient goes to `b`."""
    return apply("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """Return the smaller, or NaN if `a` is NaN. At a tie the gradient goes to `b`."""
    return apply("minimum", a, b)


def equal(a: Operand, b: Operand) -> Value:
    return apply("equal", a, b, dtype=DType.BOOL)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return apply("where", condition, a, b)


def to_float(x: Value) -> Value:
    return x if x.dtype is DType.FLOAT else apply("to_float", x, dtype=DType.FLOAT)


def to_int(x: Value) -> Value:
    """Round towards zero. NaN, and what is too large for an int32, becomes the lowest int32."""
    if x.dtype is DType.INT:
        return x
    x = to_float(x)
    return where(abs(x) < 2.0**31, apply("to_int", x, dtype=DType.INT), -(2**31))


def iota(shape: Shape, axis: int | None = None) -> Value:
    """Return each element's position along `axis`, or in the flattened array."""
    position = axes(*shape)
    entry = flatten(position, shape) if axis is None else position[axis]
    return node(Iota(entry), (), shape, DType.INT)


def uniform(shape: Shape, key: Value) -> Value:
    """Return numbers in [0, 1) that depend only on their position and on the int32 `key`."""
    bits = _scramble(_scramble(iota(shape) + key) ^ _scramble(key))
    return to_float(bits >> 8) * 2.0**-24


def _scramble(bits: Value) -> Value:
    # Xorshift-multiply rounds, with the constants of Wellons's `lowbias32`.
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * (0x846CA68B - 2**32)
    return bits ^ (bits >> 16)


def transpose(x: Value, order: Sequence[int]) -> Value:
    shape = tuple(x.shape[axis] for axis in order)
    position = dict(zip(order, axes(*shape), strict=True))
    return view(x, tuple(position[axis] for axis in range(x.ndim)), shape)


def narrow(x: Value, axis: int, start: int, length: int) -> Value:
    """Return `length` entries of `axis` from `start`. Entries outside x are zero."""
    axis %= x.ndim
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    index = tuple(entry + start if n == axis else entry for n, entry in enumerate(axes(*shape)))
    return view(x, index, shape)


def concat(parts: Sequence[Value], axis: int) -> Value:
    first = parts[0]
    axis %= first.ndim
    if len({(*part.shape[:axis], *part.shape[axis + 1 :]) for part in parts}) > 1:
        raise ValueError(f"cannot join {[part.shape for part in parts]} along axis {axis}")
    parts = [part for part in parts if part.shape[axis]] or [first]
    shape = (*first.shape[:axis], sum(p.shape[axis] for p in parts), *first.shape[axis + 1 :])
    return parts[0] if len(parts) == 1 else node(Concat(axis), tuple(parts), shape)


def _axis_set(x: Value, axis: Axes) -> set[int]:
    if axis is None:
        return set(range(x.ndim))
    return {n % x.ndim for n in ([axis] if isinstance(axis, int) else axis)}


def reduce_sum(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    reduced, position = _axis_set(x, axis), axes(*x.shape)
    kept = [n for n in range(x.ndim) if keepdims or n not in reduced]
    index = tuple(Affine() if n in reduced else position[n] for n in kept)
    return node(Sum(index), (x,), tuple(1 if n in reduced else x.shape[n] for n in kept))


def reduce_mean(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    return reduce_sum(x, axis, keepdims) / math.prod(x.shape[n] for n in _axis_set(x, axis))


def reduce_max(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """Return the maximum. Its gradient goes to the first element that reaches it."""
    reduced = _axis_set(x, axis)
    return _maximum(x, reduced, keepdims, Max(len(reduced), "value"), x.dtype)


def argmax(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """Return the position of the first maximum, flattened over the reduced axes."""
    reduced = _axis_set(x, axis)
    return _maximum(x, reduced, keepdims, Max(len(reduced), "position"), DType.INT)


def _maximum(x: Value, reduced: set[int], keepdims: bool, primitive: Max, dtype: DType) -> Value:
    kept = [n for n in range(x.ndim) if n not in reduced]
    moved = transpose(x, kept + sorted(reduced))
    result = node(primitive, (moved,), moved.shape[: len(kept)], dtype)
    if not keepdims:
        return result
    return result.reshape(*(1 if n in reduced else size for n, size in enumerate(x.shape)))


def contract(
    left: Indexed, right: Indexed, out: Sequence[Affine], shape: Shape | None = None
) -> Value:
    """Sum products over the axes that `out` lacks. A matrix product is:

        m, n, k = axes(rows, columns, depth)
        contract(a.at(m, k), b.at(k, n), out=(m, n))

    Reads outside an operand give zero. `shape` defaults to what `out` reaches, and must be given
    if an extent can be 0.
    """
    if shape is None:
        shape = tuple(entry.highest + 1 for entry in out)
    return node(Contract(left.index, right.index, tuple(out)), (left.value, right.value), shape)


def gather(x: Value, positions: Value, axis: int) -> Value:
    """Pick along `axis`, as NumPy's `take_along_axis` does. Positions are clamped to x."""
    axis %= x.ndim
    shape = (*x.shape[:axis], positions.shape[axis], *x.shape[axis + 1 :])
    inside = minimum(maximum(positions, 0), x.shape[axis] - 1) + full(shape, 0, DType.INT)
    return node(Gather(axis), (x, inside), shape)


def stop_gradient(x: Value) -> Value:
    return node(Proxy(), (x,), x.shape)


def with_gradient(x: Value, *, of: Value) -> Value:
    """Return x, differentiated as if it were `of`. The value of `of` is never computed."""
    if of.shape != x.shape:
        raise ValueError(f"a value of shape {x.shape} cannot borrow the gradient of {of.shape}")
    return node(Proxy(), (x, of), x.shape)
