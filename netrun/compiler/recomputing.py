"""Computes cheap Values a second time for the backward pass, in place of keeping them for it.

Of a convolution's result, its normalised and rectified form, and that form padded or transformed
for the next convolution, only the first then has to outlast the forward pass.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import replace

from netrun.compiler.graph import Function, walk
from netrun.compiler.inlining import view_index
from netrun.compiler.primitives import Again, Constant, Iota, Map, Max, Scan, Transform
from netrun.compiler.scalar_ops import SCALAR_OPS
from netrun.compiler.value import Value

LARGE = 256 * 1024
"""Fewer elements are cheap to keep."""
LARGE_TOGETHER = 12 * 1024 * 1024
"""So is everything, if it is less than this in all."""
MOST_SOURCES, MOST_STEPS = 2, 12


def recompute_for_gradients(function: Function) -> Function:
    """The forward pass is what leads to the alarm, which in training looks at the loss."""
    values = function.values()
    # A recurrence's gradient finds what the forward pass has computed only by merging with it.
    if any(isinstance(value.primitive, Scan) for value in values):
        return function
    early = set(walk([] if function.alarm is None else [function.alarm]))
    # The places of maxima are found along with the maxima, and are small to keep.
    early |= {x for x in values if isinstance(x.primitive, Max) and x.operands[0] in early}
    late = [value for value in values if value not in early]
    wanted = {x for value in late for x in value.operands if x in early and x.size >= LARGE}
    if sum(_smallest_form(value).size for value in wanted) < LARGE_TOGETHER:
        return function
    lasting = set(function.inputs)
    copies: dict[Value, Value] = {}
    again: dict[Value, Value] = {}
    for value in filter(wanted.__contains__, values):
        steps, sources = _derivation(value, lasting)
        if len(sources) > MOST_SOURCES or not sources <= lasting:
            lasting.add(_smallest_form(value))
            steps, sources = _derivation(value, lasting)
        if steps:
            copies.update(
                (x, Value(Again(), (x,), x.shape, x.dtype)) for x in sources - copies.keys()
            )
            _copy(steps, copies)
            again[value] = copies[value]
    _copy(late, again)
    return function.with_values(
        {value: value if value in early else again[value] for value in values}
    )


def _derivation(value: Value, lasting: set[Value]) -> tuple[list[Value], set[Value]]:
    """Return the cheap steps that make `value`, in order, and the large Values that they need."""
    steps: dict[Value, None] = {}
    sources: set[Value] = set()

    def visit(x: Value, depth: int) -> None:
        if x in lasting or not _is_cheap(x) or depth > MOST_STEPS:
            sources.add(x)
        elif x not in steps:
            for operand in itertools.filterfalse(_is_spread, x.operands):
                visit(operand, depth + 1)
            steps[x] = None

    visit(value, 0)
    return list(steps), sources


def _smallest_form(value: Value) -> Value:
    """A window or a transform takes more memory than what it is made from."""
    while _is_cheap(value) and not isinstance(value.primitive, Map):
        (value,) = value.operands
    return value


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
