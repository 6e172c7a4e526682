"""A Function as machine code and the steps that call it: plain data, which the cache can hold."""

from __future__ import annotations

import itertools
from typing import Literal, NamedTuple

from netrun.backends.cpu import cache, jit
from netrun.backends.cpu.codegen import generate
from netrun.backends.cpu.errands import plan_errands
from netrun.backends.cpu.fetching import Stretch, as_stretches
from netrun.backends.cpu.kernel import Kernel, make_kernel
from netrun.backends.cpu.passes import plan_nests
from netrun.backends.cpu.relayout import Layouts
from netrun.backends.cpu.schedule import Turns, make_schedule
from netrun.backends.cpu.streams import share_streams
from netrun.backends.cpu.target import Target
from netrun.compiler.graph import Function
from netrun.compiler.nest import Buffer, Nest, Recurrence, Region
from netrun.compiler.stages import lay_out_memory, plan_memory
from netrun.memory import CACHE_LINE, round_up

PAGE, STAGGER = 4096, 5 * CACHE_LINE
"""Buffers that start at the same place in a page would compete for the same cache sets."""


class Place(NamedTuple):
    where: Literal["argument", "kept", "arena"]
    number: int
    """Of the array, or of the byte in the arena."""
    spacing: int = 0
    """The bytes from one thread's copy to the next."""


class Launch(NamedTuple):
    kernel: str
    tasks: int
    buffers: list[Place]
    flag: Place | None
    errands: list[tuple[Place, Stretch]]


class Section(NamedTuple):
    """Launches that run in turn, once for each of the times."""

    launches: list[Launch]
    times: range
    is_setup: bool
    is_chained: bool
    """Whether each task can go through all launches and times without waiting for the others."""


class Program(NamedTuple):
    sections: list[Section]
    objects: dict[str, bytes]
    arena_size: int
    kept_sizes: list[int]


class _Compiled(NamedTuple):
    name: str
    tasks: int
    turns: Turns
    code: bytes


def compile_program(function: Function, target: Target, threads: int) -> Program:
    name = cache.name_for(f"{target} {threads} {function}")
    return cache.remembered(name, lambda: _compile(function, target, threads))


def _compile(function: Function, target: Target, threads: int) -> Program:
    lanes = target.lanes
    nests, layouts = plan_nests(function, lanes, threads)
    shares, errands = share_streams(nests, lanes, threads), plan_errands(nests, layouts, lanes)
    places, arena_size, kept_sizes = _place_buffers(nests, layouts, lanes, threads)
    compiled: dict[Kernel, _Compiled] = {}

    def place(buffer: Buffer) -> Place:
        return places[buffer] if buffer.argument is None else Place("argument", buffer.argument)

    def launch(nest: Nest) -> Launch:
        kernel, buffers = make_kernel(nest, layouts, lanes, shares.get(nest), nest in errands)
        if (found := compiled.get(kernel)) is None:
            found = compiled[kernel] = _compile_kernel(kernel, target)
        name, tasks, turns, _ = found
        return Launch(
            name,
            nest.stage.time.extent if isinstance(nest.stage, Region) else tasks,
            list(map(place, buffers)),
            flag=place(nest.stores[0].access.buffer) if nest.halts else None,
            errands=[(place(b), row) for b, row in as_stretches(errands.get(nest, []), turns)],
        )

    sections = []
    for stage, group in itertools.groupby(nests, lambda nest: nest.stage):
        body, times = list(group), range(1)
        if isinstance(stage, Recurrence):
            times = stage.times
        is_chained = isinstance(stage, Region) or body[0] in shares
        sections.append(Section(list(map(launch, body)), times, stage == "setup", is_chained))
    objects = {kernel.name: kernel.code for kernel in compiled.values()}
    return Program(sections, objects, arena_size, kept_sizes)


def _place_buffers(
    nests: list[Nest], layouts: Layouts, lanes: int, threads: int
) -> tuple[dict[Buffer, Place], int, list[int]]:
    """Return where the scratch buffers lie, the size of the arena, and those of the kept ones."""
    local = {b for nest in nests if isinstance(nest.stage, Region) for b in nest.stage.local}

    def size(buffer: Buffer) -> int:
        exact = 4 * layouts[buffer].floats(buffer.size, lanes)
        return round_up(exact, CACHE_LINE) if exact < PAGE else round_up(exact, PAGE) + STAGGER

    memory = lay_out_memory(nests, lambda b: 0 if b in local else size(b))
    # Each thread has a zone of its own, whose lines never have to come from another's cache.
    offsets, zone = plan_memory(nests, {b: size(b) for b in memory.offsets if b in local})
    places = {b: Place("arena", at) for b, at in memory.offsets.items()}
    places |= {b: Place("arena", memory.size + at, zone) for b, at in offsets.items()}
    places |= {buffer: Place("kept", number) for number, buffer in enumerate(memory.kept)}
    return places, memory.size + threads * zone, list(memory.kept.values())


def _compile_kernel(kernel: Kernel, target: Target) -> _Compiled:
    name = cache.name_for(f"{target} {kernel}")

    def make() -> _Compiled:
        schedule = make_schedule(kernel, target)
        code = jit.compile_module(generate(name, kernel, schedule, target.lanes), target)
        return _Compiled(name, schedule.task_count, schedule.turns, code)

    return cache.remembered(name, make)
