"""Restates a strided convolution as one at stride 1, on more channels and with fewer taps.

At stride s, tap `s*q + p` of place y meets pixel `s*(y + q) + p`. So the pixels of each phase p
form a signal of their own. An 11x11 filter at stride 4 becomes a 3x3 one on 16 times the channels.

Dilation is the same with places and taps exchanged. Each phase of the places is then convolved
with the undilated filter.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from netrun.compiler.affine import Affine, Axis, Index, Shape, axes, axes_in
from netrun.compiler.primitives import Contract, Sum
from netrun.compiler.value import Value, node, view


class _Split(NamedTuple):
    tap: Axis
    coarse: Axis
    phase: Axis


def in_phases(value: Value) -> tuple[Value, Sum]:
    """Return a contraction without strided windows, and the Sum that makes `value` of it."""
    assert isinstance(value.primitive, Contract)
    arrays = list(zip(value.primitive.indexes, (*value.operands, value), strict=True))
    splits = list(_splits([(index, x.shape) for index, x in arrays]))
    indexes, places, shapes = zip(*(_phased(i, x.shape, splits) for i, x in arrays), strict=True)
    operands = tuple(map(view, value.operands, places, shapes))
    return node(Contract(*indexes), operands, shapes[2]), Sum(places[2])


def _splits(arrays: Sequence[tuple[Index, Shape]]) -> Iterator[_Split]:
    dimensions = [pair for index, shape in arrays for pair in zip(index, shape, strict=True)]
    spare = max(axes_in(entry for entry, _ in dimensions)).number + 1
    for number, (entry, _) in enumerate(dimensions):
        if len(entry.terms) == 2:
            (tap, unit), (_, stride) = sorted(entry.terms, key=lambda term: term[1])
            uses = [pair for pair in dimensions if tap in pair[0].axes]
            # Beyond its last tap the filter must be 0, which holds for a whole dimension.
            is_whole = len(uses) == 2 and (Affine.of(tap), tap.extent) in uses
            if unit == 1 < stride < tap.extent and is_whole:
                coarse = Axis(tap.number, math.ceil(tap.extent / stride))
                yield _Split(tap, coarse, Axis(spare + number, stride))


def _phased(index: Index, shape: Shape, splits: Sequence[_Split]) -> tuple[Index, Index, Shape]:
    """Return the index into an array's phases, where those lie in the array, and their shape."""
    found = [next((x for x in splits if x.tap in entry.axes), None) for entry in index]
    phases = [split.phase for split in found if split]
    # Phases come ahead of the first dimension that they split, where the channels are.
    first = next((n for n, split in enumerate(found) if split), 0)
    entries, sizes = list(index), list(shape)
    for n, split in enumerate(found):
        if split:
            places = (axis for axis in index[n].axes if axis != split.tap)
            entries[n] = sum(map(Affine.of, places), Affine.of(split.coarse))
            sizes[n] = entries[n].highest + 1
    entries[first:first] = map(Affine.of, phases)
    sizes[first:first] = (phase.extent for phase in phases)
    own = list(axes(*sizes))
    within = [own.pop(first) for _ in phases]
    for n, split in enumerate(found):
        if split:
            own[n] = own[n] * split.phase.extent + within.pop(0) + index[n].offset
    return tuple(entries), tuple(own), tuple(sizes)
