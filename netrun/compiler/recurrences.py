"""Prepares scans for loop nests: each state becomes one array that the loop reads and extends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from netrun.compiler.graph import merger, rewrite
from netrun.compiler.ops import narrow
from netrun.compiler.primitives import History, Scan, States
from netrun.compiler.scan import Loop
from netrun.compiler.value import Value


@dataclass(eq=False)
class OpenLoop:
    """A scan whose body reads `histories`: the initial state and the state after each step."""

    histories: list[Value]
    before: list[Value]
    initial: Sequence[Value]
    following: list[Value]
    reverse: bool


def open_loops(roots: Sequence[Value]) -> tuple[dict[Value, Value], list[OpenLoop]]:
    """Restate the graph on histories. Return its loops, and a map from old Values to new.

    What a gradient recomputes from a scan's states thereby merges with the scan's own body.
    """
    merge = merger()
    loops: dict[Value, OpenLoop] = {}

    def rule(value: Value) -> Value:
        match value.primitive:
            case States(number, side):
                loop = loops[value.operands[0]]
                return (loop.before if side == "before" else loop.following)[number]
            case Scan(reverse) if (value := merge(value)) not in loops:
                scan = Loop.of(value)
                # As operands, the loop's inputs come before it in every walk.
                needs = (*scan.initial, *scan.frontier())
                histories = [
                    Value(History(), needs, (x.shape[0] + 1, *x.shape[1:]), x.dtype)
                    for x in scan.carries
                ]
                before = [merge(narrow(x, 0, int(reverse), value.shape[0])) for x in histories]
                known = {x: x for x in needs} | dict(zip(scan.carries, before, strict=True))
                body = rewrite(scan.following, merge, known)
                following = [body[x] for x in scan.following]
                loops[value] = OpenLoop(histories, before, scan.initial, following, reverse)
        return merge(value)

    return rewrite(roots, rule), list(loops.values())
