"""Walking and rewriting graphs of Values, and the Function that a back end is given."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from netrun.compiler.primitives import Input, Proxy
from netrun.compiler.value import Value, node


def walk(roots: Iterable[Value], stop: Container[Value] = ()) -> list[Value]:
    """Return what `roots` are computed from, operands first. Values in `stop` count as leaves."""
    order: list[Value] = []
    seen: set[Value] = set()
    # A stack in place of recursion, because graphs are deeper than Python allows.
    stack: list[tuple[Value | None, Iterator[Value]]] = [(None, iter(list(roots)))]
    while stack:
        parent, operands = stack[-1]
        for value in operands:
            if value not in seen:
                seen.add(value)
                if value in stop or seen.issuperset(value.operands):
                    order.append(value)
                    continue
                stack.append((value, iter(value.operands)))
                break
        else:
            stack.pop()
            if parent is not None:
                order.append(parent)
    return order


def rewrite(
    roots: Iterable[Value],
    rule: Callable[[Value], Value] = lambda value: value,
    replacements: Mapping[Value, Value] | None = None,
) -> dict[Value, Value]:
    """Rebuild a graph from the leaves up, passing each Value through `rule`. Map old to new."""
    new = dict(replacements or {})
    for value in walk(roots, stop=new):
        if value not in new:
            new[value] = rule(rebuilt(value, new))
    return new


def rebuilt(value: Value, new: Mapping[Value, Value]) -> Value:
    """Return a Value on the new forms of its operands."""
    operands = tuple([new[operand] for operand in value.operands])
    if operands == value.operands:
        return value
    return node(value.primitive, operands, value.shape, value.dtype)


def substitute(roots: Sequence[Value], replacements: Mapping[Value, Value]) -> list[Value]:
    new = rewrite(roots, replacements=replacements)
    return [new[root] for root in roots]


def merger() -> Callable[[Value], Value]:
    """Return a rule that drops gradient proxies and merges Values that compute the same thing."""
    known: dict[object, Value] = {}

    def merge(value: Value) -> Value:
        if isinstance(value.primitive, Proxy):
            return value.operands[0]
        return known.setdefault((value.primitive, value.operands, value.shape, value.dtype), value)

    return merge


def simplify(roots: Iterable[Value]) -> dict[Value, Value]:
    return rewrite(roots, merger())


@dataclass(frozen=True)
class Function:
    """A pure computation, ready for a back end. Its Values have been through `simplify`."""

    inputs: Sequence[Value]
    outputs: Sequence[Value]

    overwrites: Mapping[int, int] = field(default_factory=dict)
    """For each output that is written over an input: output number -> input number."""

    alarm: Value | None = None
    """A scalar that must be 0. If it is not, the run stops before any input is overwritten."""

    steady: frozenset[int] = frozenset()
    """Inputs that seldom change, so that work on them alone is worth keeping between runs."""

    order: Sequence[Value] = ()
    """Values in the order in which they are best computed, which keeps lifetimes short."""

    def values(self) -> list[Value]:
        """Return every Value that the run needs, in order. The alarm comes as soon as it can."""
        return list(self._values)

    @cached_property
    def _values(self) -> list[Value]:
        alarm = [] if self.alarm is None else [self.alarm]
        live = set(walk([*alarm, *self.outputs]))
        preferred = [value for value in walk(self.order) if value in live]
        before_alarm = set(walk(alarm))
        early = [value for value in preferred if value in before_alarm]
        return walk([*early, *alarm, *preferred, *self.outputs])

    def with_values(self, new: Mapping[Value, Value]) -> Function:
        """Return the function after a rewrite of `values()`."""
        return replace(
            self,
            outputs=[new[value] for value in self.outputs],
            alarm=None if self.alarm is None else new[self.alarm],
            order=[new[value] for value in self.values()],
        )

    def rewritten(self, *rules: Callable[[Value], Value]) -> Function:
        function = self
        for rule in rules:
            function = function.with_values(rewrite(function.values(), rule))
        return function

    def __str__(self) -> str:
        """Functions that print alike compute the same, and compile to the same."""
        names: dict[Value | None, str] = {None: "none"}
        lines: list[str] = []
        for value in walk([*self.inputs, *self.values()]):
            names[value] = f"%{len(lines)}"
            operands = " ".join(names[operand] for operand in value.operands)
            lines.append(f"{names[value]} = {value!r} {operands}".rstrip())
        lines.append("return " + " ".join(names[x] for x in self.outputs))
        lines.append(f"overwrites {self.overwrites}, steady {sorted(self.steady)}")
        return "\n".join([*lines, f"alarm {names[self.alarm]}"])


def inputs_of(roots: Iterable[Value]) -> list[Value]:
    return [value for value in walk(roots) if isinstance(value.primitive, Input)]
