"""Decides which Values get memory. All others are recomputed inside the loops that use them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from netrun.compiler.affine import Index, axes, axes_in, colliding_axes, fits, split_index
from netrun.compiler.primitives import (
    Again,
    Constant,
    Contract,
    DType,
    Gather,
    History,
    Iota,
    Map,
    Reshape,
    View,
)
from netrun.compiler.scalar_ops import SCALAR_OPS
from netrun.compiler.thinning import skips_elements
from netrun.compiler.value import Value

MAX_DEPTH = 48
"""Longer chains of inlined Values are cut, which bounds both code size and recursion."""


def view_index(value: Value) -> Index | None:
    """Return where a Value that only looks at its operand finds its elements."""
    match value.primitive:
        case View(index):
            return index
        case Reshape() | Again():
            return split_index(value.operands[0].shape, value.shape)
    return None


def is_alias(value: Value) -> bool:
    """Whether it merges axes. No index can express that, so it reads its operand from memory."""
    return isinstance(value.primitive, Reshape) and view_index(value) is None


def choose_stored(values: Sequence[Value], roots: Iterable[Value]) -> set[Value]:
    """Return those of `values` (operands first) that need a buffer, `roots` among them."""
    stored = set(roots)
    repeatable = _cheap_to_repeat(values)
    # A use names a loop nest and the views on the way from it: each use computes the Value anew.
    uses: defaultdict[Value, set[Hashable]] = defaultdict(set)
    reread: set[Value] = set()
    depth: defaultdict[Value, int] = defaultdict(int)
    for value in reversed(values):
        if value not in stored and not uses[value]:
            continue
        index = view_index(value)
        if isinstance(value.primitive, Map | Gather):
            shared = len(uses[value]) > 1 and value not in repeatable
            if shared or (value in reread and not _is_trivial(value, repeatable)):
                stored.add(value)
        elif index is None and not isinstance(value.primitive, Constant | Iota | Reshape):
            stored.add(value)
        if depth[value] > MAX_DEPTH:
            stored.add(value)
        if value in stored:
            uses[value], depth[value] = {value}, 0
            reread.discard(value)

        stored.update(_read_from_memory(value))
        # The operands of a History only put it in its place in the order.
        for operand in () if isinstance(value.primitive, History) else value.operands:
            depth[operand] = max(depth[operand], depth[value] + 1)
            if isinstance(value.primitive, View):
                uses[operand].update((use, index) for use in uses[value])
            elif (
                index is None and value in stored and not isinstance(value.primitive, Map | Gather)
            ):
                uses[operand].add((value, operand))
            else:
                uses[operand].update(uses[value])
            if value in reread or (index is not None and _rereads(index, value)):
                reread.add(operand)
    return stored


def _read_from_memory(value: Value) -> list[Value]:
    if isinstance(value.primitive, Contract):
        # Beyond a slice lie its neighbours, and not the zeros that a padded read must give.
        indexed = zip(value.operands, (value.primitive.left, value.primitive.right), strict=True)
        return [_viewed(x) if fits(index, x.shape) else x for x, index in indexed]
    if isinstance(value.primitive, Gather):
        return [_viewed(value.operands[0])]
    return [value.operands[0]] if is_alias(value) or _pads_twice(value) else []


def _pads_twice(value: Value) -> bool:
    """Each of the many loads of a tile would have to pass the guards of both views."""
    if not isinstance(value.primitive, View) or not _rereads(value.primitive.index, value):
        return False
    (x,) = value.operands
    return isinstance(x.primitive, View) and not fits(x.primitive.index, x.operands[0].shape)


def _viewed(value: Value) -> Value:
    """Return the Value that `value` is a view of, with no padding and no elements skipped."""
    while (index := view_index(value)) is not None and fits(index, value.operands[0].shape):
        if skips_elements(value):
            break
        value = value.operands[0]
    return value.operands[0] if is_alias(value) else value


def _rereads(index: Index, value: Value) -> bool:
    """Whether a view reads some elements more than once, as a broadcast and most windows do."""
    return bool(colliding_axes(index)) or axes_in(index) != axes_in(axes(*value.shape))


def _is_trivial(value: Value, repeatable: dict[Value, int]) -> bool:
    return value in repeatable and (value.size == 1 or repeatable[value] == 0)


def _cheap_to_repeat(values: Sequence[Value]) -> dict[Value, int]:
    """Return the Values that cost no more to recompute than to load, with the loads they take."""
    loads: dict[Value, int] = {}
    for value in values:
        if isinstance(value.primitive, Constant | Iota):
            loads[value] = 0
        elif (index := view_index(value)) is not None:
            is_broadcast = value.operands[0].size * 4 <= value.size and not colliding_axes(index)
            loads[value] = 0 if is_broadcast else loads.get(value.operands[0], 1)
        elif isinstance(value.primitive, Map) and not SCALAR_OPS[value.primitive.op].costly:
            count = sum(loads.get(operand, 1) for operand in set(value.operands))
            if count <= 1 or value.dtype is DType.BOOL or value.size == 1:
                loads[value] = min(count, 1)
    return loads
