"""Reverse-mode differentiation: one rule for each primitive."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce

from netrun.compiler.affine import axes
from netrun.compiler.graph import substitute, walk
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
    States,
    Sum,
    View,
)
from netrun.compiler.scalar_ops import SCALAR_OPS
from netrun.compiler.scan import Loop, new_carry
from netrun.compiler.value import Value, full, node, view


def gradients(seeds: Iterable[tuple[Value, Value]], sources: Sequence[Value]) -> list[Value]:
    """Return the gradient of each source, given (result, its gradient) pairs."""
    parts: defaultdict[Value, list[Value]] = defaultdict(list)
    for result, seed in seeds:
        parts[result].append(seed)
    leaves = set(sources)
    order, active = walk(parts, stop=leaves), set(leaves)
    for value in order:
        if value.dtype is DType.FLOAT and not active.isdisjoint(value.operands):
            active.add(value)

    state_gradients: defaultdict[Value, dict[int, Value]] = defaultdict(dict)
    for value in reversed([x for x in order if x in active and x not in leaves]):
        passed: Iterable[tuple[Value, Value | None]] = ()
        if value in state_gradients:
            passed = _pull_back_scan(Loop.of(value), state_gradients[value])
        elif value in parts and isinstance(value.primitive, States):
            state_gradients[value.operands[0]][value.primitive.number] = _total(parts[value])
        elif value in parts:
            passed = zip(value.operands, _pull_back(value, _total(parts[value])), strict=True)
        for operand, part in passed:
            if part is not None and operand in active:
                parts[operand].append(part)
    return [_total(parts[x]) if x in parts else full(x.shape, 0) for x in sources]


def _pull_back_scan(loop: Loop, given: dict[int, Value]) -> Iterable[tuple[Value, Value]]:
    """Run a scan the other way, whose states are the gradients that later steps pass back."""
    count, frontier = len(loop.carries), loop.frontier()
    later = [new_carry(carry.shape) for carry in loop.carries]
    seeds = [given[n] + carry if n in given else carry for n, carry in enumerate(later)]
    results = gradients(zip(loop.following, seeds, strict=True), [*loop.carries, *frontier])

    outside = {value: value for value in (*frontier, *given.values())}
    states = dict(zip(loop.carries, loop.states("before"), strict=True))
    results = substitute(results, outside | states)
    zeros = [full(x.shape, 0) for x in loop.initial]
    back = Loop.close(later, zeros, results[:count], reverse=not loop.reverse)

    first = loop.value.shape[0] - 1 if loop.reverse else 0
    of_initial = [narrow(stack, 0, first, 1) for stack in back.states("after")]
    outside |= {value: value for value in states.values()}
    passed_back = dict(zip(later, back.states("before"), strict=True))
    of_frontier = substitute(results[count:], outside | passed_back)
    return zip([*loop.initial, *frontier], of_initial + of_frontier, strict=True)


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
