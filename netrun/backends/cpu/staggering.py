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
from netrun.compiler.nest import Buffer, Nest


def staggered_layouts(
    nests: Sequence[Nest], layouts: Layouts, lanes: int
) -> Iterator[tuple[Buffer, Layout]]:
    shapes: defaultdict[Buffer, set[Shape]] = defaultdict(set)
    for access in (access for nest in nests for access in nest.accesses):
        shapes[access.buffer].add(access.shape)
    depths = {buffer: depth for nest in nests for buffer, depth in nest.slab_depths.items()}
    for buffer, depth in depths.items():
        slab = math.prod(buffer.shape[depth:])
        layout = layouts[buffer]._replace(slab=slab)
        floats = slab // layout.size * lanes if layout.is_cut else slab
        clashes = slab >= layout.size * layout.stride and floats % (4 * LINE_FLOATS) == 0
        if clashes and buffer.argument is None and all(map(layout.suits, shapes[buffer])):
            yield buffer, layout
