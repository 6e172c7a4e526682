"""Rewrites that leave a graph's results as they are, and make its loops cheaper."""

from __future__ import annotations

import math

from netrun.compiler.affine import Affine, Axis, Index, Shape, axes_in
from netrun.compiler.primitives import Contract
from netrun.compiler.value import Value, node

MAX_EXTRA_WORK = 1.2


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
    depth = math.prod(a.extent for a in set(axes_in(left, right)).difference(axes_in(out)))
    # With few terms to a sum, the first form spends its time on loads and stores.
    if not changes or extra_work > MAX_EXTRA_WORK + 8 / depth or set(changes) & set(axes_in(right)):
        return value
    changed = (tuple(entry.substitute(changes) for entry in index) for index in (left, right, out))
    return node(Contract(*changed), value.operands, value.shape)


def _spans(axis: Axis, index: Index, shape: Shape) -> bool:
    """Whether `axis` is a whole dimension of the operand, so that beyond it the operand is 0."""
    return (Affine.of(axis), axis.extent) in zip(index, shape, strict=True)
