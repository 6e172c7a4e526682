"""Convolutions for images of any size, from machine code that is made for one tile of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from netrun.backends.base import Backend
from netrun.compiler.affine import Affine, Axis, Shape, axes_in, colliding_axes, positions
from netrun.compiler.graph import Function
from netrun.compiler.primitives import Contract, DType
from netrun.compiler.value import node, placeholder

SIDE, WIDE_SIDE, LIGHT_PIXEL = 24, 48, 100_000
"""A tile is wide if a pixel takes fewer multiplications than that. Winograd's tiles divide both."""
MOST_WASTE = 2.5
"""Tiles that overhang an image so many times over are no faster than NumPy."""


class Tile(NamedTuple):
    """A convolution whose last two dimensions are cut to a square. Its arrays need no padding."""

    product: Contract
    shapes: tuple[Shape, Shape, Shape]
    strides: tuple[int, ...]

    @staticmethod
    def of(product: Contract, shapes: tuple[Shape, Shape, Shape]) -> Tile | None:
        """Return the tile of a contraction, if it is a convolution that is large enough."""
        left, right, out = product.indexes
        places = axes_in(out[-2:])
        is_plane = list(map(Affine.of, places)) == list(out[-2:]) and len(places) == 2
        if not is_plane or tuple(axis.extent for axis in places) != shapes[2][-2:]:
            return None
        strides = tuple(e.coefficient(axis) for e, axis in zip(left[-2:], places, strict=False))
        elsewhere = axes_in(left[:-2], right, out[:-2])
        slides = len(strides) == 2 and min(strides) > 0 and colliding_axes(left)
        if not slides or any(axis in elsewhere for axis in places):
            return None
        if any(entry.coefficient(a) for entry, a in zip(left[-2:], places[::-1], strict=True)):
            return None
        per_pixel = positions(axes_in(left, right, out)) // positions(places)
        side = WIDE_SIDE if per_pixel < LIGHT_PIXEL else SIDE
        covered = math.prod(math.ceil(axis.extent / side) * side for axis in places)
        if covered > MOST_WASTE * positions(places):
            return None
        changes = {axis: Affine.of(Axis(axis.number, side)) for axis in places}
        left, out = (tuple(entry.substitute(changes) for entry in index) for index in (left, out))
        seen = (*shapes[0][:-2], *(entry.highest + 1 for entry in left[-2:]))
        return Tile(
            Contract(left, right, out), (seen, shapes[1], (*shapes[2][:-2], side, side)), strides
        )


class CompiledTile:
    def __init__(self, tile: Tile, compiler: Backend) -> None:
        inputs = [placeholder(name, shape) for name, shape in zip("xw", tile.shapes, strict=False)]
        result = node(tile.product, tuple(inputs), tile.shapes[2], DType.FLOAT)
        self._strides = tile.strides
        self._x, self._w, self._y = (np.zeros(shape, np.float32) for shape in tile.shapes)
        executable = compiler.compile(Function(inputs, [result], steady=frozenset([1])))
        self._run = executable.bind([self._x, self._w], [self._y])

    def __call__(self, x: np.ndarray, w: np.ndarray, shape: Shape) -> np.ndarray:
        y, self._w[...] = np.empty(shape, np.float32), w
        for number, corner in enumerate(self._corners(shape)):
            seen = _window(x, [n * s for n, s in zip(corner, self._strides, strict=True)], self._x)
            if seen.shape != self._x.shape:
                # Winograd's method would carry what is left of another image into this one.
                self._x[...] = 0
            _window(self._x, (0, 0), seen)[...] = seen
            self._run(refresh=not number)
            part = _window(y, corner, self._y)
            part[...] = _window(self._y, (0, 0), part)
        return y

    def _corners(self, shape: Shape) -> Iterator[tuple[int, ...]]:
        return itertools.product(*(range(0, size, self._y.shape[-1]) for size in shape[-2:]))


def _window(array: np.ndarray, corner: Sequence[int], like: np.ndarray) -> np.ndarray:
    (top, left), (height, width) = corner, like.shape[-2:]
    return array[..., top : top + height, left : left + width]
