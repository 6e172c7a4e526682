"""Passes over a whole program of nests: what need not run every time, and where buffers live."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from netrun.compiler.affine import Affine, covers, flatten
from netrun.compiler.nest import Access, Buffer, Nest, Recurrence, Region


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


def read_from_copies(nests: list[Nest], alike: Callable[[Buffer, Buffer], bool]) -> list[Nest]:
    """Where a nest stores a result and a copy of it, let the readers of the one use the other."""
    writers = Counter(buffer for nest in nests for buffer in nest.writes)
    reshaped = {a.buffer for nest in nests for a in nest.loads if a.shape != a.buffer.shape}
    moves: dict[Buffer, tuple[Buffer, int]] = {}
    for nest in nests:
        for (first, term, _), (second, same, _) in itertools.combinations(nest.stores, 2):
            old, new = first.buffer, second.buffer
            movable = old.argument is None and writers[old] == 1 and old not in reshaped
            shift = _shift_between(first, second) if term == same and movable else None
            if shift is not None and alike(old, new):
                moves.setdefault(old, (new, shift))

    def moved(load: Access) -> Access:
        # A load beyond the first dimension must give 0, not the copy's neighbour.
        if load.buffer not in moves or not load.index[0].fits(load.shape[0]):
            return load
        copy, shift = moves[load.buffer]
        return Access.to(copy, (load.index[0] + shift, *load.index[1:]))

    return without_dead_stores([nest.map_accesses(moved, stores=False) for nest in nests])


def write_through(
    nests: list[Nest], state: set[Buffer], is_plain: Callable[[Buffer], bool]
) -> list[Nest]:
    """Drop the copies into outputs that fusion left, by putting the output in the source's place.

    They remain where several nests fill the source, as for a Concat, or where it is reshaped.
    """
    set_up = {buffer for nest in nests if nest.stage == "setup" for buffer in nest.writes}
    outputs: dict[Buffer, Buffer] = {}
    kept = []
    for nest in nests:
        if len(nest.terms) == len(nest.loads) == len(nest.stores) == 1 and not nest.accumulates:
            (load,), store = nest.loads, nest.stores[0].access
            source, target = load.buffer, store.buffer
            free = source.argument is None and source not in set_up and source not in outputs
            is_output = target.argument is not None and target not in state
            if free and is_output and is_plain(source) and _same_elements(load, store):
                outputs[source] = target
                continue
        kept.append(nest)
    return [
        n.map_accesses(lambda a: replace(a, buffer=outputs.get(a.buffer, a.buffer))) for n in kept
    ]


def _same_elements(load: Access, store: Access) -> bool:
    """Whether a copy takes the whole of one buffer to the whole of another, in order."""
    whole = covers(load.index, load.shape) and covers(store.index, store.shape)
    return whole and flatten(load.index, load.shape) == flatten(store.index, store.shape)


def _shift_between(whole: Access, part: Access) -> int | None:
    """Return where in its first dimension `part` holds all of the buffer of `whole`, if it does."""
    is_reshaped = any(access.shape != access.buffer.shape for access in (whole, part))
    if is_reshaped or not whole.index or not part.index or not covers(whole.index, whole.shape):
        return None
    shift = part.index[0] - whole.index[0]
    alike = (whole.shape[1:], whole.index[1:]) == (part.shape[1:], part.index[1:])
    return shift.offset if alike and not shift.terms else None


def without_dead_stores(nests: list[Nest]) -> list[Nest]:
    while True:
        read = {load.buffer for nest in nests for load in nest.loads}
        kept = []
        for nest in nests:
            targets = [(store, store.access.buffer) for store in nest.stores]
            live = [s for s, b in targets if nest.halts or b in read or b.argument is not None]
            if live:
                kept.append(nest if len(live) == len(nest.stores) else nest.keeping(live))
        if kept == nests:
            return nests
        nests = kept


def keep_one_step(nests: list[Nest], smaller: Callable[[Buffer], Buffer | None]) -> list[Nest]:
    """Shrink the stacks over time of which each step uses only its own entry, and nothing else.

    `smaller(stack)` gives the buffer to use in its place, or None to keep the stack.
    """
    users: defaultdict[Buffer, set[Recurrence | None]] = defaultdict(set)
    for nest in nests:
        loop = nest.stage if isinstance(nest.stage, Recurrence) else None
        for access in nest.accesses:
            is_own_entry = loop is not None and access.index[:1] == (Affine.of(loop.time),)
            users[access.buffer].add(loop if is_own_entry else None)
    local = (b for b, loops in users.items() if len(loops) == 1 and None not in loops)
    replacements = {stack: smaller(stack) for stack in local if stack.argument is None}

    def moved(access: Access) -> Access:
        if (buffer := replacements.get(access.buffer)) is None:
            return access
        return Access(buffer, (1, *access.shape[1:]), (Affine(), *access.index[1:]))

    return [nest.map_accesses(moved) for nest in nests]


class Memory(NamedTuple):
    offsets: dict[Buffer, int]
    size: int
    """Of the arena, in bytes."""
    kept: dict[Buffer, int]
    """The size of each buffer that the setup leaves for later runs. It cannot be in the arena."""


def lay_out_memory(nests: list[Nest], size_of: Callable[[Buffer], int]) -> Memory:
    scratch = (x.buffer for nest in nests for x in nest.accesses if x.buffer.argument is None)
    sizes = {buffer: size_of(buffer) for buffer in scratch}
    set_up = {buffer for nest in nests if nest.stage == "setup" for buffer in nest.writes}
    kept = {b: sizes[b] for nest in nests if nest.stage != "setup" for b in nest.reads & set_up}
    return Memory(*plan_memory(nests, {b: n for b, n in sizes.items() if b not in kept}), kept)


def plan_memory(nests: list[Nest], sizes: Mapping[Buffer, int]) -> tuple[dict[Buffer, int], int]:
    """Return the offset of each buffer of `sizes` in one arena, and the size of the arena.

    Two buffers share bytes only if their lifetimes are disjoint.
    """
    loops: dict[object, list[int]] = {}
    for position, nest in enumerate(nests):
        if isinstance(nest.stage, Recurrence | Region):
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
