"""From a Function to a list of loop nests, one or a few for each Value that gets memory."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from netrun.compiler.affine import Affine, Axis
from netrun.compiler.bodies import nests_of
from netrun.compiler.graph import Function, inputs_of, walk
from netrun.compiler.inlining import choose_stored
from netrun.compiler.nest import (
    TIME,
    Access,
    Buffer,
    Nest,
    Recurrence,
    copy_nest,
)
from netrun.compiler.primitives import (
    Input,
    Map,
    Scatter,
)
from netrun.compiler.recurrences import OpenLoop, open_loops
from netrun.compiler.scan import dependents
from netrun.compiler.value import Value


@dataclass
class Program:
    nests: list[Nest]
    state: set[Buffer]
    """The inputs that are overwritten."""
    steady: set[Buffer]


def lower(function: Function) -> Program:
    """Return the nests of a function whose padding is explicit.

    Results go to scratch memory and are copied out at the end. That is right whatever they
    overwrite, and fusion removes each copy that can safely be done sooner.
    """
    new, loops = open_loops(function.values())
    function = function.with_values(new)
    alarm = [] if function.alarm is None else [function.alarm]
    values = walk([*function.values(), *(x for loop in loops for x in loop.following)])
    state_values = [x for loop in loops for x in (*loop.initial, *loop.following)]
    increments = _increments(function, values)
    results = [increments.get(number, x) for number, x in enumerate(function.outputs)]
    stored = choose_stored(values, [*results, *alarm, *state_values])
    arguments = [Buffer(x.shape, x.dtype, n) for n, x in enumerate(function.inputs)]
    buffers = {value: Buffer(value.shape, value.dtype) for value in stored}
    buffers.update(zip(function.inputs, arguments, strict=True))

    nests: list[Nest] = []
    loop_of = {history: loop for loop in loops for history in loop.histories}
    done = set(increments.values())
    for value in values:
        if value in done or value not in stored or isinstance(value.primitive, Input):
            continue
        if value in loop_of:
            loop = loop_of[value]
            body = [x for x in dependents(loop.histories, loop.following) if x in stored]
            nests += _loop_nests(loop, body, buffers)
            done.update(body, loop.histories)
        else:
            nests += nests_of(value, buffers)
        if value is function.alarm:
            source, flag = Access.whole(buffers[value]), Access.whole(Buffer((), value.dtype))
            nests.append(replace(copy_nest(source, flag), halts=True))

    targets = [
        arguments[function.overwrites[n]]
        if n in function.overwrites
        else Buffer(x.shape, x.dtype, len(arguments) + n)
        for n, x in enumerate(results)
    ]
    nests += _delivery(results, targets, set(increments.values()), buffers)
    state = {arguments[number] for number in function.overwrites.values()}
    return Program(nests, state, {arguments[number] for number in function.steady})


def _increments(function: Function, values: list[Value]) -> dict[int, Value]:
    """Return the Scatter of each output that is `input + Scatter`, written over that input.

    Adding it in place touches only the rows that it names, of what may be a large table.
    """
    readers = Counter([*function.outputs, *(x for value in values for x in value.operands)])
    overwritten = {function.inputs[number] for number in function.overwrites.values()}
    found = {}
    for output, number in function.overwrites.items():
        total = function.outputs[output]
        if total.primitive == Map("add") and total.operands[0] is function.inputs[number]:
            added = total.operands[1]
            alone = isinstance(added.primitive, Scatter) and readers[added] == readers[total] == 1
            if alone and overwritten.isdisjoint(inputs_of([added])):
                found[output] = added
    return found


def _delivery(
    results: list[Value], targets: list[Buffer], added: set[Value], buffers: dict[Value, Buffer]
) -> list[Nest]:
    """Return the nests that bring the results into the caller's arrays."""
    first, last = [], []
    for result, target in zip(results, targets, strict=True):
        source = buffers[result]
        if result in added:
            last += [
                nest for nest in nests_of(result, buffers | {result: target}) if nest.accumulates
            ]
        elif source.size:
            if source.argument is not None:
                # It is an input, which another copy may be about to overwrite.
                original, source = source, Buffer(source.shape, source.dtype)
                first.append(copy_nest(Access.whole(original), Access.whole(source)))
            last.append(copy_nest(Access.whole(source), Access.whole(target)))
    return first + last


def _loop_nests(loop: OpenLoop, body: list[Value], buffers: dict[Value, Buffer]) -> list[Nest]:
    count = loop.before[0].shape[0]
    stage = Recurrence(Axis(TIME, count), loop.reverse)
    before: list[Nest] = []
    steps = [nest for value in body for nest in nests_of(value, buffers)]
    for history, initial, following in zip(
        loop.histories, loop.initial, loop.following, strict=True
    ):
        target = buffers.setdefault(history, Buffer(history.shape, history.dtype))
        for nests, value, start in (
            (before, initial, count if loop.reverse else 0),
            (steps, following, 0 if loop.reverse else 1),
        ):
            source = Access.whole(buffers[value])
            shifted = (source.index[0] + start, *source.index[1:])
            nests.append(copy_nest(source, Access.to(target, shifted)))
    to_time = {Axis(0, count): Affine.of(stage.time)}
    return before + [replace(nest.substitute(to_time), stage=stage) for nest in steps]
