"""Rewrites that leave a graph's results as they are, and make its loops cheaper."""

from __future__ import annotations

from collections import Counter

from netrun.compiler.affine import Affine, Axis, Index, Shape, axes, axes_in, positions
from netrun.compiler.ops import sqrt
from netrun.compiler.primitives import Constant, Contract, Map
from netrun.compiler.value import Value, node, view

MAX_EXTRA_WORK = 1.2


def roots_in_place_of_powers(value: Value) -> Value:
    """Two square roots cost a third of a logarithm and an exponential."""
    if value.primitive != Map("power"):
        return value
    x, exponent = value.operands[0], value.operands[1].primitive
    if not isinstance(exponent, Constant):
        return value
    root = abs(sqrt(x))  # The root of -0 is -0, but its powers are not negative.
    result = {0.25: sqrt(root), 0.5: root, 0.75: root * sqrt(root)}.get(abs(exponent.number))
    return value if result is None else result if exponent.number > 0 else 1 / result


def gather_in_place_of_scatter(value: Value) -> Value:
    """Turn `out[y + r] += a[y] * w[r]` into `out[h] = sum(a[h - r] * w[r])`.

    This is a convolution's gradient at stride 1. The second form writes each element once and can
    take an epilogue, but it multiplies by padding, so it is chosen only if there is little.
    """
    if not isinstance(value.primitive, Contract):
        return value
    left, right, out = value.primitive.left, value.primitive.right, value.primitive.out
    changes: dict[Axis, Affine] = {}
    extra_work = 1.0
    for entry, size in zip(out, value.shape, strict=True):
        if entry.is_injective():
            continue
        free = [
            a for a, scale in entry.terms if scale == 1 and _spans(a, left, value.operands[0].shape)
        ]
        if not free or size == 1:
            return value
        axis = max(free, key=lambda a: a.extent)
        changes[axis] = Affine.of(Axis(axis.number, size)) - entry.without(axis)
        extra_work *= size / axis.extent
    depth = positions(set(axes_in(left, right)).difference(axes_in(out)))
    # With few terms to a sum, the first form spends its time on loads and stores.
    if not changes or extra_work > MAX_EXTRA_WORK + 8 / depth or set(changes) & set(axes_in(right)):
        return value
    left, right, out = (tuple(e.substitute(changes) for e in index) for index in (left, right, out))
    return _with_filter_turned(Contract(left, right, out), value)


def _with_filter_turned(contraction: Contract, value: Value) -> Value:
    """Make `a[h - r] * w[r]` a plain convolution, which Winograd's method recognises."""
    left, right, out = contraction.left, contraction.right, contraction.out
    a, w = value.operands
    uses = Counter(axis for entry in (*right, *out) for axis in entry.axes)
    backward = {axis for entry in left for axis, scale in entry.terms if scale < 0}
    taps = [tap for tap in backward if uses[tap] == 1 and _spans(tap, right, w.shape)]
    turned = tuple(
        size - 1 - position if entry in map(Affine.of, taps) else position
        for entry, position, size in zip(right, axes(*w.shape), w.shape, strict=True)
    )
    flips = {tap: tap.extent - 1 - Affine.of(tap) for tap in taps}
    left = tuple(entry.substitute(flips) for entry in left)
    return node(Contract(left, right, out), (a, view(w, turned, w.shape)), value.shape)


def _spans(axis: Axis, index: Index, shape: Shape) -> bool:
    """Whether `axis` is a whole dimension of the operand, so that beyond it the operand is 0."""
    return (Affine.of(axis), axis.extent) in zip(index, shape, strict=True)
