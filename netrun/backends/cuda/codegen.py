"""The one generator: nests and their mappings become the source of a CUDA kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from netrun.backends.cuda.expressions import C_TYPES, Code, Terms, literal, spell, variable
from netrun.backends.cuda.gathering import is_scatter
from netrun.backends.cuda.mapping import Mapping, map_to_block, map_to_grid
from netrun.compiler.affine import Axis, fits, positions
from netrun.compiler.nest import Buffer, Nest, Recurrence, Total
from netrun.compiler.primitives import DType

PERSISTENT_BLOCK = 512
FAN_IN = 16
"""How many partial results one thread combines between two barriers."""
LONGEST_UNROLLED = 32


class Kernel(NamedTuple):
    """It takes the queue's control words, a workspace, the time, and then its buffers."""

    source: str
    grid: tuple[int, int]
    block: int
    buffers: list[Buffer]
    workspace: int = 0
    """In bytes."""


def generate(nest: Nest, obeys_flag: bool) -> Kernel:
    code, buffers, mapping = Code(), _buffers([nest]), map_to_grid(nest)
    if obeys_flag:
        code.add("if (control[0]) return;")
    writer = _NestWriter(code, nest, buffers, mapping)
    writer.write(first_block="blockIdx.x")
    source = _function(code, buffers, nest.writes, mapping.block, "__restrict__ ")
    return Kernel(source, mapping.grid, mapping.block, buffers, writer.workspace)


def generate_persistent(body: Sequence[Nest], streams: dict[Nest, Axis]) -> Kernel:
    """Return a kernel in which each block takes one stream through all steps of a recurrence."""
    code, buffers, stage = Code(), _buffers(body), body[0].stage
    assert isinstance(stage, Recurrence)
    count = stage.time.extent
    steps = (
        f"time = {count - 1}; time >= 0; --" if stage.reverse else f"time = 0; time < {count}; ++"
    )
    with code.block(f"for ({steps}time)"):
        for nest in body:
            with code.block():
                code.add(f"const int {variable(streams[nest])} = blockIdx.x;")
                mapping = map_to_block(nest, streams[nest], PERSISTENT_BLOCK)
                _NestWriter(code, nest, buffers, mapping).write(first_block="0")
            code.add("__syncthreads();")
    written = {buffer for nest in body for buffer in nest.writes}
    # With `restrict`, the compiler could move a load across a barrier.
    source = _function(code, buffers, written, PERSISTENT_BLOCK, "")
    return Kernel(source, (streams[body[0]].extent, 1), PERSISTENT_BLOCK, buffers)


def _buffers(nests: Sequence[Nest]) -> list[Buffer]:
    return list(dict.fromkeys(access.buffer for nest in nests for access in nest.accesses))


def _function(
    code: Code, buffers: list[Buffer], written: set[Buffer], block: int, restrict: str
) -> str:
    parameters = ["unsigned* control", "float* workspace", "int time"] + [
        f"{C_TYPES[buffer.dtype]}* {restrict}b{n}"
        if buffer in written
        else f"const {C_TYPES[buffer.dtype]}* __restrict__ b{n}"
        for n, buffer in enumerate(buffers)
    ]
    head = f'extern "C" __global__ void __launch_bounds__({block}) KERNEL('
    return "\n".join([head, "    " + ",\n    ".join(parameters) + ") {", *code.lines, "}\n"])


class _Accumulator(NamedTuple):
    name: str
    dtype: DType
    start: float


class _NestWriter:
    def __init__(self, code: Code, nest: Nest, buffers: list[Buffer], mapping: Mapping) -> None:
        self._code, self._nest, self._buffers, self._mapping = code, nest, buffers, mapping
        totals = (n for n, term in enumerate(nest.terms) if isinstance(term.what, Total))
        self._totals = {number: self._accumulators_of(number) for number in totals}
        self._accumulators = [x for some in self._totals.values() for x in some]
        self.workspace = 0

    def write(self, first_block: str) -> None:
        code, mapping = self._code, self._mapping
        team, width, rounds = mapping.team, mapping.width, mapping.rounds
        member, slot = (
            (f"% {team}", f"/ {team}") if mapping.is_team_adjacent else (f"/ {width}", f"% {width}")
        )
        code.add(f"const unsigned member = threadIdx.x {member}, slot = threadIdx.x {slot};")
        if team > 1:
            for name, dtype, _ in self._accumulators:
                code.add(f"__shared__ {C_TYPES[dtype]} {name}_shared[{mapping.block}];")
        with self._loop("round", "0", rounds, 1):
            code.add(
                f"const unsigned result = ({first_block} * {rounds} + round) * {width} + slot;"
            )
            # Spare threads repeat the last result, so that all of them reach the barriers.
            self._decode(mapping.results, f"min(result, {mapping.count - 1}u)")
            if is_scatter(self._nest):
                self._scatter()
            else:
                self._reduce()
                self._store()

    def _scatter(self) -> None:
        """Each place belongs to one part, whose thread adds the terms in order."""
        mapping, (store,) = self._mapping, self._nest.stores
        with self._loop("step", "0", mapping.depth, 1):
            self._decode(mapping.summed, "step")
            terms = self._new_terms()
            picked = terms[store.arguments[0]]
            is_own = f"result < {mapping.count}u && {picked} % {mapping.parts} == blockIdx.y"
            with self._code.block(f"if ({is_own})"):
                self._code.add(f"{terms.element(store.access, [picked])} += {terms[store.term]};")

    def _reduce(self) -> None:
        if not self._totals:
            return
        code, mapping = self._code, self._mapping
        for name, dtype, start in self._accumulators:
            code.add(f"{C_TYPES[dtype]} {name} = {literal(start, dtype)};")
        first = "member" + f" + blockIdx.y * {mapping.team}" * (mapping.parts > 1)
        with self._loop("step", first, mapping.depth, mapping.team * mapping.parts):
            self._decode(mapping.summed, "step")
            terms = self._new_terms()
            for number in self._totals:
                operands = [terms[argument] for argument in self._nest.terms[number].arguments]
                self._include(number, operands)
        self._combine_team()
        if mapping.parts > 1:
            self._combine_parts()

    def _combine_team(self) -> None:
        """Leave the team's totals with its first member."""
        code, mapping = self._code, self._mapping
        spacing, left = 1 if mapping.is_team_adjacent else mapping.width, mapping.team
        while left > 1:
            fan_in = min(left, FAN_IN)
            left //= fan_in
            code.add(*(f"{x.name}_shared[threadIdx.x] = {x.name};" for x in self._accumulators))
            code.add("__syncthreads();")
            with code.block(f"if (member < {left})"), self._loop("other", "1", fan_in, 1):
                place = f"threadIdx.x + other * {left * spacing}"
                self._include_all(f"shared[{place}]")
            code.add("__syncthreads();")

    def _combine_parts(self) -> None:
        """Each block leaves its totals in the workspace, and the last to finish adds them up."""
        code, mapping = self._code, self._mapping
        slots = mapping.grid[0] * mapping.width
        for x in self._accumulators:
            pointer = f"volatile {C_TYPES[x.dtype]}*"
            code.add(f"{pointer} {x.name}_parts = ({pointer})workspace + {self.workspace // 4};")
            code.add(f"if (member == 0) {x.name}_parts[blockIdx.y * {slots} + result] = {x.name};")
            code.add(f"{x.name} = {literal(x.start, x.dtype)};")
            self.workspace += 4 * slots * mapping.parts
        last = mapping.parts - 1
        code.add("__shared__ int is_last;", "__threadfence();", "__syncthreads();")
        with code.block("if (threadIdx.x == 0)"):
            # The count wraps round to 0, ready for the next kernel.
            code.add(f"is_last = atomicInc(control + 1 + blockIdx.x, {last}u) == {last}u;")
        code.add("__syncthreads();", "if (!is_last) return;", "__threadfence();")
        with self._loop("part", "member", mapping.parts, mapping.team):
            self._include_all(f"parts[part * {slots} + result]")
        self._combine_team()

    def _store(self) -> None:
        code, nest, terms = self._code, self._nest, self._new_terms()
        terms.names.update((number, some[-1].name) for number, some in self._totals.items())
        # All loads come first, because a nest may work in place.
        with code.block(f"if (member == 0 && result < {self._mapping.count}u)"):
            values = [terms[store.term] for store in nest.stores]
            for store, value in zip(nest.stores, values, strict=True):
                # Generated code has no other bounds checks than the guards of its loads.
                assert fits(store.access.index, store.access.shape), store
                if nest.halts:
                    code.add(f"if ({value} != 0) control[0] = 1;")
                else:
                    code.add(f"{terms.element(store.access)} = {value};")

    def _accumulators_of(self, number: int) -> list[_Accumulator]:
        what, arguments, dtype = self._nest.terms[number]
        own = _Accumulator(f"total{number}", dtype, 0)
        if what in (Total("sum"), Total("dot")):
            return [own]
        searched = self._nest.terms[arguments[0]].dtype
        lowest = -math.inf if searched is DType.FLOAT else -(2**31)
        best = _Accumulator(f"best{number}", searched, lowest)
        return [best, own] if what == Total("argmax") else [best]

    def _include_all(self, element: str) -> None:
        for number, accumulators in self._totals.items():
            for x in accumulators:
                self._code.add(f"const {C_TYPES[x.dtype]} {x.name}_other = {x.name}_{element};")
            self._include(number, [f"{x.name}_other" for x in accumulators])

    def _include(self, number: int, values: list[str]) -> None:
        what, (first, *others) = self._nest.terms[number].what, self._totals[number]
        if others:
            best, place, (x, position) = first.name, others[0].name, values
            wins = f"{x} > {best} || ({x} == {best} && {position} < {place})"
            self._code.add(f"if ({wins}) {best} = {x}, {place} = {position};")
        else:
            op = "maximum" if what == Total("max") else "multiply_add" if values[1:] else "add"
            self._code.add(f"{first.name} = {spell(op, first.dtype, *values, first.name)};")

    @contextmanager
    def _loop(self, name: str, first: str, end: int, step: int) -> Iterator[None]:
        is_short = first.isdecimal() and end <= LONGEST_UNROLLED
        self._code.add("#pragma unroll" if is_short else "#pragma unroll 4")
        with self._code.block(
            f"for (unsigned {name} = {first}; {name} < {end}u; {name} += {step})"
        ):
            yield

    def _decode(self, axes: list[Axis], number: str) -> None:
        for n, axis in enumerate(axes):
            digit = f"{number} / {positions(axes[n + 1 :])}u" + f" % {axis.extent}u" * (n > 0)
            self._code.add(f"const int {variable(axis)} = {digit};")

    def _new_terms(self) -> Terms:
        return Terms(self._code, self._nest, self._buffers, self._mapping.merged)
