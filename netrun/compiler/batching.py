"""Adding a leading axis to a computation, and taking it away again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from netrun.compiler.affine import Affine, Axis, Index, axes_in
from netrun.compiler.graph import walk
from netrun.compiler.primitives import Concat, Contract, Gather, Primitive, Scatter, Sum, View
from netrun.compiler.value import Value, broadcast, node


def batch(roots: Sequence[Value], stacks: Mapping[Value, Value], count: int) -> list[Value]:
    """Return `count` versions of each root, stacked, given the stacks of some of their inputs."""
    stacked = dict(stacks)

    def stack_of(value: Value) -> Value:
        return stacked[value] if value in stacked else broadcast(value, (count, *value.shape))

    for value in walk(roots, stop=stacks):
        varying = [operand in stacked for operand in value.operands]
        if value not in stacks and any(varying):
            if isinstance(value.primitive, Contract):
                operands = tuple(stacked.get(operand, operand) for operand in value.operands)
            else:
                operands = tuple(map(stack_of, value.operands))
            primitive = _with_leading_axis(value.primitive, Affine.of(Axis(0, count)), varying)
            stacked[value] = node(primitive, operands, (count, *value.shape), value.dtype)
    return [stack_of(root) for root in roots]


def _with_leading_axis(primitive: Primitive, leading: Affine, varying: list[bool]) -> Primitive:
    def shift(index: Index, lead: bool = True) -> Index:
        renumbered = {a: Affine.of(Axis(a.number + 1, a.extent)) for a in axes_in(index)}
        shifted = tuple(entry.substitute(renumbered) for entry in index)
        return (leading, *shifted) if lead else shifted

    match primitive:
        case View(index, fill):
            return View(shift(index), fill)
        case Sum(index):
            return Sum(shift(index))
        case Contract(left, right, out):
            return Contract(shift(left, varying[0]), shift(right, varying[1]), shift(out))
        case Concat(axis) | Gather(axis) | Scatter(axis):
            return type(primitive)(axis + 1)
    return primitive


def stacked_operands(value: Value) -> list[bool]:
    """For a Value that `batch` made, say which of its operands have the leading axis too."""
    if isinstance(value.primitive, Contract):
        left, right, out = value.primitive.left, value.primitive.right, value.primitive.out
        return [left[:1] == out[:1], right[:1] == out[:1]]
    return [True] * len(value.operands)


def one_slice(value: Value, operands: tuple[Value, ...]) -> Value:
    """Restate a Value that `batch` made on operands whose leading axis has one entry."""

    def pinned(index: Index) -> Index:
        return tuple(entry.without(Axis(0, value.shape[0])) for entry in index)

    primitive = value.primitive
    match primitive:
        case View(index, fill):
            primitive = View(pinned(index), fill)
        case Sum(index):
            primitive = Sum(pinned(index))
        case Contract(left, right, out):
            primitive = Contract(pinned(left), pinned(right), pinned(out))
    return node(primitive, operands, (1, *value.shape[1:]), value.dtype)
