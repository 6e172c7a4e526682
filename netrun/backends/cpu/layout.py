"""How a buffer lies in memory."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from netrun.compiler.affine import Affine, Axis, Index, Shape, flatten
from netrun.compiler.nest import Access


class Layout(NamedTuple):
    """One dimension is cut into blocks of a vector's length, and the blocks come outermost.

    With the batch cut, (N, C, H, W) lies as (N/16, C, H, W, 16); with the channels cut, as
    (C/16, N, H, W, 16). The dimension is known by its `size` and its `stride` in C order, not by
    its number, so that a layout survives a reshape of the other dimensions.
    """

    size: int
    stride: int

    @staticmethod
    def cutting(shape: Shape, dimension: int) -> Layout:
        if shape[dimension] == math.prod(shape):
            return PLAIN
        return Layout(shape[dimension], math.prod(shape[dimension + 1 :]))

    def span(self, shape: Shape) -> tuple[int, int] | None:
        """Return the dimensions of `shape` that make up the cut one, if it has such."""
        strides = [math.prod(shape[n:]) for n in range(len(shape) + 1)]
        if self.stride not in strides or self.stride * self.size not in strides:
            return None
        return strides.index(self.stride * self.size), strides.index(self.stride)

    def suits(self, shape: Shape) -> bool:
        return self == PLAIN or self.span(shape) is not None

    def floats(self, count: int, lanes: int) -> int:
        """Return how much memory `count` elements take, in whole vectors."""
        if self == PLAIN:
            return round_up(count, lanes)
        return round_up(self.size, lanes) // lanes * self.block_stride(count, lanes)

    def block_stride(self, count: int, lanes: int) -> int:
        stride = count // self.size * lanes
        # Blocks that are read side by side would otherwise compete for the same cache sets.
        return stride + 16 if stride % 256 == 0 else stride

    def locate(self, access: Access, lanes: int) -> Location:
        return self._locate(access.shape, access.index, lanes)

    # A net repeats its blocks, and the passes ask again and again.
    @functools.lru_cache(16384)  # noqa: B019
    def _locate(self, shape: Shape, index: Index, lanes: int) -> Location:
        if self == PLAIN:
            return Location(flatten(index, shape))
        span = self.span(shape)
        assert span is not None
        first, last = span
        cut = flatten(index[first:last], shape[first:last])
        rest = flatten((*index[:first], *index[last:]), (*shape[:first], *shape[last:]))
        stride = self.block_stride(math.prod(shape), lanes)
        # Steps by whole blocks are linear, and so is a remainder that stays inside one block.
        whole = tuple((axis, scale // lanes) for axis, scale in cut.terms if scale % lanes == 0)
        blocks = Affine(whole, cut.offset // lanes)
        linear, remainder = rest * lanes + blocks * stride, cut - blocks * lanes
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


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
