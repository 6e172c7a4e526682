"""How a buffer lies in memory."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from netrun.compiler.affine import Affine, Axis, Index, Shape, flatten
from netrun.compiler.nest import Access
from netrun.memory import round_up

LINE_FLOATS = 16


class Layout(NamedTuple):
    """One dimension is cut into blocks of a vector's length, and the blocks come outermost.

    With the batch cut, (N, C, H, W) lies as (N/16, C, H, W, 16); with the channels cut, as
    (C/16, N, H, W, 16). The dimension is known by its `size` and its `stride` in C order, not by
    its number, so that a layout survives a reshape of the other dimensions.
    """

    size: int
    stride: int
    slab: int = 0
    """If not 0, a gap of one cache line follows each stretch of so many elements in C order."""

    @property
    def is_cut(self) -> bool:
        return self.size > 0

    @staticmethod
    def cutting(shape: Shape, dimension: int) -> Layout:
        if shape[dimension] == math.prod(shape):
            return PLAIN
        return Layout(shape[dimension], math.prod(shape[dimension + 1 :]))

    def span(self, shape: Shape) -> tuple[int, int] | None:
        """Return the dimensions of `shape` that make up the cut one, if it has such."""
        strides = _strides(shape)
        if self.stride not in strides or self.stride * self.size not in strides:
            return None
        return strides.index(self.stride * self.size), strides.index(self.stride)

    def suits(self, shape: Shape) -> bool:
        has_slabs = not self.slab or self.slab in _strides(shape)
        return has_slabs and (not self.is_cut or self.span(shape) is not None)

    def floats(self, count: int, lanes: int) -> int:
        """Return how much memory `count` elements take, in whole vectors."""
        if not self.is_cut:
            return round_up(count + self._gaps(count), lanes)
        return round_up(self.size, lanes) // lanes * self.block_stride(count, lanes)

    def block_stride(self, count: int, lanes: int) -> int:
        stride = count // self.size * lanes + self._gaps(count)
        # Blocks that are read side by side would otherwise compete for the same cache sets.
        return stride + LINE_FLOATS if stride % 256 == 0 else stride

    def _gaps(self, count: int) -> int:
        return count // self.slab * LINE_FLOATS if self.slab else 0

    def locate(self, access: Access, lanes: int) -> Location:
        return self._locate(access.shape, access.index, lanes)

    # A net repeats its blocks, and the passes ask again and again.
    @functools.lru_cache(16384)  # noqa: B019
    def _locate(self, shape: Shape, index: Index, lanes: int) -> Location:
        leading = _strides(shape).index(self.slab) if self.slab else 0
        gaps = flatten(index[:leading], shape[:leading]) * LINE_FLOATS
        if not self.is_cut:
            return Location(flatten(index, shape) + gaps)
        span = self.span(shape)
        assert span is not None
        first, last = span
        cut = flatten(index[first:last], shape[first:last])
        rest = flatten((*index[:first], *index[last:]), (*shape[:first], *shape[last:]))
        stride = self.block_stride(math.prod(shape), lanes)
        # Steps by whole blocks are linear, and so is a remainder that stays inside one block.
        whole = tuple((axis, scale // lanes) for axis, scale in cut.terms if scale % lanes == 0)
        blocks = Affine(whole, cut.offset // lanes)
        linear, remainder = rest * lanes + gaps + blocks * stride, cut - blocks * lanes
        if remainder.fits(lanes):
            return Location(linear + remainder)
        return Location(linear, remainder, stride)


PLAIN = Layout(0, 0)
"""C order, as the caller's arrays have."""


class Location(NamedTuple):
    """The offset `linear + cut // lanes * block_stride + cut % lanes`."""

    linear: Affine
    cut: Affine = Affine()
    block_stride: int = 0

    def mentions(self, axis: Axis | None) -> bool:
        return bool(self.linear.coefficient(axis) or self.cut.coefficient(axis))

    def is_contiguous(self, axis: Axis | None) -> bool:
        """Whether a vector's worth of positions along `axis` are neighbours in memory."""
        if axis is None or not self.cut.coefficient(axis):
            return self.linear.coefficient(axis) == 1
        return self.cut == Affine.of(axis) and not self.linear.coefficient(axis)


def _strides(shape: Shape) -> list[int]:
    """Return the size of the whole, then the stride of each dimension."""
    return [math.prod(shape[n:]) for n in range(len(shape) + 1)]
