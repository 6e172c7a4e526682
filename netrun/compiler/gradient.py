"""Reverse-mode differentiation: one rule for each primitive."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce

from netrun.compiler.affine import axes
from netrun.compiler.graph import walk
from netrun.compiler.ops import concat, equal, iota, narrow, where
from netrun.compiler.primitives import (
    Concat,
    Contract,
    DType,
    Gather,
    Map,
    Max,
    Proxy,
    Reshape,
    Scatter,
    Sum,
    View,
)
from netrun.compiler.scalar_ops import SCALAR_OPS
from netrun.compiler.value import Value, full, node, view


def gradients(seeds: Iterable[tuple[Value, Value]], sources: Sequence[Value]) -> list[Value]:
    """Return the gradient of each source, given (result, its gradient) pairs."""
    parts: defaultdict[Value, list[Value]] = defaultdict(list)
    for result, seed in seeds:
        parts[result].append(seed)
    order = walk(parts)
    active = set(sources)
    for value in order:
        if value.dtype is DType.FLOAT and not active.isdisjoint(value.operands):
            active.add(value)
    for value in reversed(order):
        if value in active and value in parts and value.operands:
            passed = _pull_back(value, _total(parts[value]))
            for operand, part in zip(value.operands, passed, strict=True):
                if part is not None and operand in active:
                    parts[operand].append(part)
    return [_total(parts[x]) if x in parts else full(x.shape, 0) for x in sources]


def _pull_back(y: Value, g: Value) -> Sequence[Value | None]:
    """Return the gradient of each operand of y, given the gradient g of y."""
    x = y.operands[0]
    match y.primitive:
        case Map(op):
            rule = SCALAR_OPS[op].gradient
            return rule(g, y, *y.operands) if rule else [None] * len(y.operands)
        case View(index):
            return [node(Sum(index), (g,), x.shape)]
        case Sum(index):
            return [view(g, index, x.shape)]
        case Reshape():
            return [g.reshape(*x.shape)]
        case Concat(axis):
            sizes = [part.shape[axis] for part in y.operands]
            ends = itertools.accumulate(sizes)
            return [narrow(g, axis, end - n, n) for end, n in zip(ends, sizes, strict=True)]
        case Max(rank):
            winner = node(Max(rank, "position"), (x,), y.shape, DType.INT)
            leading = axes(*x.shape)[: y.ndim]
            won = equal(iota(x.shape[y.ndim :]), view(winner, leading, x.shape))
            return [where(won, view(g, leading, x.shape), 0)]
        case Contract(left, right, out):
            w = y.operands[1]
            return [
                node(Contract(out, right, left), (g, w), x.shape),
                node(Contract(out, left, right), (g, x), w.shape),
            ]
        case Gather(axis):
            return [node(Scatter(axis), (g, y.operands[1]), x.shape), None]
        case Scatter(axis):
            return [node(Gather(axis), (g, y.operands[1]), x.shape), None]
        case Proxy():
            return [None, g][: len(y.operands)]
    raise TypeError(f"{y.primitive} has no gradient")


def _total(parts: list[Value]) -> Value:
    """Add gradients. Those of slices that tile their source are joined, which is far less work."""
    placed = [_placement(part) for part in parts]
    slices = sorted(filter(None, placed), key=lambda placement: placement[:2])
    if len(slices) > 1:
        axis = slices[0][0]
        ends = [0, *itertools.accumulate(piece.shape[axis] for _, _, piece in slices)]
        starts = [(axis, end) for end in ends[:-1]]
        if [s[:2] for s in slices] == starts and ends[-1] == parts[0].shape[axis]:
            others = [part for part, place in zip(parts, placed, strict=True) if place is None]
            parts = [concat([piece for _, _, piece in slices], axis), *others]
    return reduce(Value.__add__, parts)


def _placement(part: Value) -> tuple[int, int, Value] | None:
    """Return (axis, start, piece) if `part` is a piece with zeros around it along one axis."""
    if not isinstance(part.primitive, View) or part.primitive.fill:
        return None
    (piece,) = part.operands
    index, position = part.primitive.index, axes(*part.shape)
    if [entry.terms for entry in index] != [entry.terms for entry in position]:
        return None
    moved = [n for n in range(part.ndim) if index[n].offset or piece.shape[n] != part.shape[n]]
    return (moved[0], -index[moved[0]].offset, piece) if len(moved) == 1 else None
