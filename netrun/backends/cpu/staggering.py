"""Moves apart the slabs of a buffer that a nest goes through side by side.

A Winograd transform touches one line in each of up to 64 slabs. If those lie a power of two apart,
the lines all belong to the same few cache sets, and evict each other before they are used up.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from netrun.backends.cpu.layout import LINE_FLOATS, Layout
from netrun.backends.cpu.relayout import Layouts
from netrun.compiler.affine import Shape
from netrun.compiler.nest import Access, Buffer, Nest

FEW_SLABS = 4
"""So many lines fit one set, beside those of the nest's other buffers."""


def staggered_layouts(
    nests: Sequence[Nest], layouts: Layouts, lanes: int
) -> Iterator[tuple[Buffer, Layout]]:
    shapes: defaultdict[Buffer, set[Shape]] = defaultdict(set)
    slabs: dict[Buffer, int] = {}
    for nest in nests:
        own: defaultdict[Buffer, list[Access]] = defaultdict(list)
        for access in nest.accesses:
            own[access.buffer].append(access)
            shapes[access.buffer].add(access.shape)
        for buffer, accesses in own.items():
            if buffer.argument is None and (slab := _slab(accesses)):
                slabs[buffer] = slab
    for buffer, slab in slabs.items():
        layout = layouts[buffer]._replace(slab=slab)
        floats = slab // layout.size * lanes if layout.is_cut else slab
        clashes = slab >= layout.size * layout.stride and floats % (4 * LINE_FLOATS) == 0
        if clashes and all(map(layout.suits, shapes[buffer])):
            yield buffer, layout


def _slab(accesses: Sequence[Access]) -> int:
    """Return the size of the slabs, if many accesses differ only in which one they name."""
    first = accesses[0]
    if len(accesses) <= FEW_SLABS or any(x.shape != first.shape for x in accesses):
        return 0
    differing = [
        n for n, entry in enumerate(first.index) if any(x.index[n] != entry for x in accesses)
    ]
    depth = max(differing, default=-1) + 1
    is_named = depth and not any(entry.terms for entry in first.index[:depth])
    return math.prod(first.shape[depth:]) if is_named else 0
