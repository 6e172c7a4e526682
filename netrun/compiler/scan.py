"""Recurrences.

The body of a scan is not a graph of its own. It is stated for all steps at once, on arrays with
time as their first axis, in the same graph as everything else. So what does not depend on the
carried state runs outside the loop, as one large operation, without any pass having to move it:
the input's product on the way forward, and the gradients of the weights on the way back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from netrun.compiler.batching import batch
from netrun.compiler.graph import substitute, walk
from netrun.compiler.ops import concat, narrow, with_gradient
from netrun.compiler.primitives import Carry, DType, Scan, States
from netrun.compiler.value import Value, placeholder

Step = Callable[[list[Value], list[Value]], tuple[Sequence[Value], Sequence[Value]]]


def scan(
    step: Step, initial: Sequence[Value], sequences: Sequence[Value]
) -> tuple[list[Value], list[Value]]:
    """Run `states, outputs = step(states, entries)` along the first axis of the sequences.

    Return the states after each step and the outputs of each step, stacked. `step` is called once.
    """
    count = sequences[0].shape[0]
    states = [placeholder("state", x.shape) for x in initial]
    entries = [placeholder("entry", x.shape[1:], x.dtype) for x in sequences]
    following, outputs = step(states, entries)
    firsts = [x.reshape(1, *x.shape) for x in initial]
    carries = firsts if count == 1 else [new_carry((count, *x.shape)) for x in initial]
    stacks = dict(zip(states + entries, [*carries, *sequences], strict=True))
    stacked = batch([*following, *outputs], stacks, count)
    following, outputs = stacked[: len(states)], stacked[len(states) :]
    if count == 1 or not states:
        return following, outputs

    loop = Loop.close(carries, firsts, following, reverse=False)
    after = loop.states("after")
    before = [
        with_gradient(x, of=concat([first, narrow(stack, 0, 0, count - 1)], 0))
        for x, first, stack in zip(loop.states("before"), firsts, after, strict=True)
    ]
    known = dict(zip([*following, *carries], [*after, *before], strict=True))
    return after, substitute(outputs, known)


def new_carry(shape: tuple[int, ...]) -> Value:
    return Value(Carry(), (), shape, DType.FLOAT)


class Loop(NamedTuple):
    """The parts of a Scan value."""

    value: Value
    carries: Sequence[Value]
    initial: Sequence[Value]
    following: Sequence[Value]
    reverse: bool

    @staticmethod
    def of(value: Value) -> Loop:
        assert isinstance(value.primitive, Scan)
        n, parts = len(value.operands) // 3, value.operands
        return Loop(value, parts[:n], parts[n : 2 * n], parts[2 * n :], value.primitive.reverse)

    @staticmethod
    def close(
        carries: Sequence[Value],
        initial: Sequence[Value],
        following: Sequence[Value],
        reverse: bool,
    ) -> Loop:
        operands = (*carries, *initial, *following)
        return Loop.of(Value(Scan(reverse), operands, carries[0].shape[:1], carries[0].dtype))

    def states(self, side: Literal["before", "after"]) -> list[Value]:
        return [
            Value(States(number, side), (self.value,), carry.shape, carry.dtype)
            for number, carry in enumerate(self.carries)
        ]

    def body(self) -> list[Value]:
        """Return the Values that have to be computed step by step, operands first."""
        return dependents(self.carries, self.following)

    def frontier(self) -> list[Value]:
        """Return the Values from outside that the loop reads, apart from the initial states."""
        body = self.body()
        inside = {*body, *self.carries}
        read = [*(operand for value in body for operand in value.operands), *self.following]
        return [value for value in dict.fromkeys(read) if value not in inside]


def dependents(sources: Sequence[Value], roots: Sequence[Value]) -> list[Value]:
    """Return what lies on the way from `sources` to `roots`, without the sources."""
    reached = set(sources)
    found = []
    for value in walk(roots, stop=set(sources)):
        if value not in reached and not reached.isdisjoint(value.operands):
            reached.add(value)
            found.append(value)
    return found
