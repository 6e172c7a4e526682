"""Computes cheap Values a second time for the backward pass, in place of keeping them for it.

Of a convolution's result, its normalised and rectified form, and that form padded or transformed
for the next convolution, only the first then has to outlast the forward pass.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from netrun.compiler.graph import Function, walk
from netrun.compiler.inlining import view_index
from netrun.compiler.primitives import Again, Constant, Iota, Map, Max, Scan, Transform
from netrun.compiler.scalar_ops import SCALAR_OPS
from netrun.compiler.value import Value

LARGE = 256 * 1024
"""Fewer elements are cheap to keep."""


def recompute_for_gradients(function: Function) -> Function:
    """The forward pass is what leads to the alarm, which in training looks at the loss."""
    # A recurrence's gradient finds what the forward pass has computed only by merging with it.
    if any(isinstance(value.primitive, Scan) for value in function.values()):
        return function
    early = set(walk([] if function.alarm is None else [function.alarm]))
    # The places of maxima are found along with the maxima, and are small to keep.
    early |= {
        x for x in function.values() if isinstance(x.primitive, Max) and x.operands[0] in early
    }
    late = [value for value in function.values() if value not in early]
    families: defaultdict[Value, list[list[Value]]] = defaultdict(list)
    for kept in dict.fromkeys(x for value in late for x in value.operands if x in early):
        line = _lineage(kept)
        if line[0].size >= LARGE:
            families[line[0]].append(line)

    again: dict[Value, Value] = {}
    for lines in families.values():
        shared = [first for first, *others in zip(*lines, strict=False) if {*others} <= {first}]
        # A window or a transform takes more memory than what it is made from.
        while len(shared) > 1 and not isinstance(shared[-1].primitive, Map):
            shared.pop()
        anchor = shared[-1]
        copies = {anchor: Value(Again(), (anchor,), anchor.shape, anchor.dtype)}
        _copy((value for line in lines for value in line[len(shared) :]), copies)
        again.update((line[-1], copies[line[-1]]) for line in lines if line[-1] is not anchor)
    _copy(late, again)
    return function.with_values(
        {value: value if value in early else again[value] for value in function.values()}
    )


def _lineage(value: Value) -> list[Value]:
    """Return the cheap steps, each with one large operand, that end in `value`."""
    line = [value]
    while _is_cheap(line[-1]):
        large = {x for x in line[-1].operands if not _is_spread(x)}
        if len(large) != 1:
            break
        line.append(large.pop())
    return line[::-1]


def _is_cheap(value: Value) -> bool:
    if isinstance(value.primitive, Map):
        return not SCALAR_OPS[value.primitive.op].costly
    return isinstance(value.primitive, Transform) or view_index(value) is not None


def _is_spread(value: Value) -> bool:
    if isinstance(value.primitive, Constant | Iota):
        return True
    return view_index(value) is not None and value.operands[0].size * 64 <= value.size


def _copy(values: Iterable[Value], copies: dict[Value, Value]) -> None:
    for value in values:
        if value not in copies:
            operands = tuple(copies.get(x, x) for x in value.operands)
            is_same = operands == value.operands
            copies[value] = value if is_same else replace(value, operands=operands)
