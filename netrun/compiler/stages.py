"""Passes over a whole program of nests: what need not run every time, and where buffers live."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from netrun.compiler.affine import Affine
from netrun.compiler.nest import TIME, Access, Buffer, Nest, Recurrence


def steady_buffers(nests: list[Nest], inputs: set[Buffer]) -> set[Buffer]:
    """Return the steady inputs, and the scratch buffers that follow from them alone."""
    steady = inputs | {b for nest in nests for b in nest.writes if b.argument is None}
    shrinking = True
    while shrinking:
        shrinking = False
        for nest in nests:
            varies = nest.halts or isinstance(nest.stage, Recurrence) or not nest.reads <= steady
            if varies and not steady.isdisjoint(nest.writes):
                steady -= nest.writes
                shrinking = True
    return steady


def hoist_steady_work(nests: list[Nest], inputs: set[Buffer]) -> list[Nest]:
    """Move the nests that depend on steady inputs alone, such as packing weights, to the front."""
    steady = steady_buffers(nests, inputs)
    setup = [replace(nest, stage="setup") for nest in nests if nest.writes <= steady]
    return setup + [nest for nest in nests if not nest.writes <= steady]


def shrink_step_buffers(nests: list[Nest]) -> dict[Buffer, Buffer]:
    """Return a one-step replacement for each buffer that no step of its loop leaves to another."""
    users: defaultdict[Buffer, set[object]] = defaultdict(set)
    for nest in nests:
        for access in nest.accesses:
            now = isinstance(nest.stage, Recurrence) and access.index[:1] == (
                Affine.of(nest.stage.time),
            )
            users[access.buffer].add(nest.stage if now else None)
    return {
        buffer: Buffer((1, *buffer.shape[1:]), buffer.dtype)
        for buffer, stages in users.items()
        if len(stages) == 1 and None not in stages and buffer.argument is None
    }


def in_one_step(access: Access, replacements: Mapping[Buffer, Buffer]) -> Access:
    if access.buffer not in replacements:
        return access
    assert access.index[0].axes[0].number == TIME
    return Access(
        replacements[access.buffer], (1, *access.shape[1:]), (Affine(), *access.index[1:])
    )


def plan_memory(nests: list[Nest], sizes: Mapping[Buffer, int]) -> tuple[dict[Buffer, int], int]:
    """Return the offset of each buffer of `sizes` in one arena, and the size of the arena.

    Two buffers share bytes only if their lifetimes are disjoint.
    """
    loops: dict[object, list[int]] = {}
    for position, nest in enumerate(nests):
        if isinstance(nest.stage, Recurrence):
            loops.setdefault(nest.stage, [position, position])[1] = position
    born: dict[Buffer, int] = {}
    dies: dict[Buffer, int] = {}
    for position, nest in enumerate(nests):
        first, last = loops.get(nest.stage, (position, position))
        for buffer in (access.buffer for access in nest.accesses):
            born.setdefault(buffer, first)
            dies[buffer] = last

    offsets: dict[Buffer, int] = {}
    # Largest first, so that small buffers fill the gaps between large ones.
    for buffer in sorted(sizes, key=lambda b: (-sizes[b], born[b])):
        rivals = (b for b in offsets if born[b] <= dies[buffer] and born[buffer] <= dies[b])
        offset = 0
        for start, size in sorted((offsets[b], sizes[b]) for b in rivals):
            if offset + sizes[buffer] <= start:
                break
            offset = max(offset, start + size)
        offsets[buffer] = offset
    return offsets, max((offsets[b] + sizes[b] for b in offsets), default=0)
