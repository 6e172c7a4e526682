"""Gives each buffer its layout, and adds copies for the nests that want it in another."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from netrun.backends.cpu.lanes import Choice, choices
from netrun.backends.cpu.layout import PLAIN, Layout
from netrun.compiler.affine import axes
from netrun.compiler.nest import Access, Buffer, Nest, Recurrence, copy_nest

Layouts = defaultdict[Buffer, Layout]


def apply_layouts(
    nests: Sequence[Nest], chosen: Sequence[Choice], lanes: int
) -> tuple[list[Nest], Layouts]:
    """Return the nests with their lanes set and the copies among them, and all layouts."""
    layouts: Layouts = defaultdict(lambda: PLAIN)
    pairs = list(zip(nests, chosen, strict=True))
    # The last writer has the first say, since the others only zero or pad for it.
    writers = [(store.access, choice) for nest, choice in reversed(pairs) for store in nest.stores]
    readers = [(load, choice) for nest, choice in pairs for load in nest.loads]
    for access, choice in writers + readers:
        if access.buffer.argument is None and access.kind in choice.wants:
            layouts.setdefault(access.buffer, choice.wants[access.kind])

    copier = _Copier(nests, layouts, lanes)
    for nest, choice in pairs:
        if not _can_store(nest, choice, layouts):
            possible = (c for c in choices(nest, lanes) if _can_store(nest, c, layouts))
            choice = min(possible, key=lambda c: c.cycles)
        copier.add(nest, choice)
    return copier.nests, layouts


def uncut_stacks(nests: Sequence[Nest], layouts: Layouts, lanes: int) -> set[Buffer]:
    """Return the stacks of recurrences whose last dimension is cut for no product's sake.

    In C order their vectors are the same, but a step lies in one piece and not one for each block.
    """
    stacks = {b for nest in nests if isinstance(nest.stage, Recurrence) for b in nest.buffers}
    factors = {load.buffer for nest in nests for load in nest.factors}
    return {b for b in stacks - factors if layouts[b].stride == 1 and layouts[b].size % lanes == 0}


def _can_store(nest: Nest, choice: Choice, layouts: Layouts) -> bool:
    stores = {store.access.kind for store in nest.stores} & choice.wants.keys()
    return all(choice.wants[access] == layouts[access.buffer] for access in stores)


class _Copier:
    def __init__(self, nests: Sequence[Nest], layouts: Layouts, lanes: int) -> None:
        self.nests: list[Nest] = []
        self._layouts, self._lanes = layouts, lanes
        self._written_in = {(buffer, nest.stage) for nest in nests for buffer in nest.writes}
        self._copies: dict[tuple[Buffer, Layout, object], Buffer] = {}

    def add(self, nest: Nest, choice: Choice) -> None:
        def source(load: Access) -> Access:
            present = self._layouts[load.buffer]
            wanted = choice.wants.get(load.kind, present if present.suits(load.shape) else PLAIN)
            if wanted == present:
                return load
            return replace(load, buffer=self._copy(load, wanted, nest.stage))

        placed = replace(nest.map_accesses(source, stores=False), lane=choice.lane)
        self.nests.append(placed)

    def _copy(self, load: Access, layout: Layout, stage: object) -> Buffer:
        buffer = load.buffer
        # What a recurrence is still writing can only be copied one step at a time.
        stepwise = isinstance(stage, Recurrence) and (buffer, stage) in self._written_in
        key = (buffer, layout, (load.index[0], stage) if stepwise else None)
        if key not in self._copies:
            copy = self._copies[key] = Buffer(buffer.shape, buffer.dtype)
            self._layouts[copy] = layout
            # Only in the reader's shape is the dimension that it wants cut a single axis.
            shape = load.shape if self._layouts[buffer].suits(load.shape) else buffer.shape
            index = axes(*shape)
            index = (load.index[0], *index[1:]) if stepwise else index
            nest = self._transposing(Access(buffer, shape, index), Access(copy, shape, index))
            position = len(self.nests)
            if isinstance(stage, Recurrence) and stepwise:
                nest = replace(nest, stage=stage)
            elif isinstance(stage, Recurrence):
                position -= sum(other.stage is stage for other in self.nests)
            self.nests.insert(position, nest)
        return self._copies[key]

    def _transposing(self, source: Access, target: Access) -> Nest:
        """Return a copy whose stores are whole vectors. Its loads are transposed in registers."""
        nest = copy_nest(source, target)
        location = self._layouts[target.buffer].locate(target, self._lanes)
        return replace(nest, lane=next(filter(location.is_contiguous, nest.axes), None))
