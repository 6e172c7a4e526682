"""Convolutions for images of any size, from machine code that is made for one tile of one image."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netrun.backends.base import Backend
from netrun.compiler.affine import Affine, Axis, Shape, axes_in, colliding_axes, fits, positions
from netrun.compiler.graph import Function
from netrun.compiler.primitives import Contract
from netrun.compiler.value import Value, node, placeholder

SIDE, WIDE_SIDE, LIGHT_PIXEL = 24, 48, 100_000
"""A tile is wide if a pixel takes fewer multiplications than that. Winograd's tiles divide both."""
MOST_WASTE = 2.5
"""Tiles that overhang an image so many times over are no faster than NumPy."""


class Tile(NamedTuple):
    """A convolution of one image whose result is a square."""

    product: Contract
    shapes: tuple[Shape, Shape, Shape]
    """Of what it reads of the image, of the filters, and of the result."""
    strides: Shape

    @staticmethod
    def of(value: Value) -> Tile | None:
        """Return the tile of a Value, if that is a convolution of images that are large enough."""
        if not isinstance(value.primitive, Contract) or not _convolves_images(value):
            return None
        (left, right, out), (x, w) = value.primitive.indexes, value.operands
        batch, places = out[0].axes, axes_in(out[2:])
        per_pixel = positions(axes_in(left, right, out)) // positions([*batch, *places])
        side = WIDE_SIDE if per_pixel < LIGHT_PIXEL else SIDE
        covered = math.prod(math.ceil(axis.extent / side) * side for axis in places)
        if covered > MOST_WASTE * positions(places):
            return None
        strides = tuple(map(Affine.coefficient, left[2:], places))
        changes = {axis: Affine.of(Axis(axis.number, side)) for axis in places}
        changes |= dict.fromkeys(batch, Affine())
        left, out = (tuple(entry.substitute(changes) for entry in index) for index in (left, out))
        seen = (1, x.shape[1], *(entry.highest + 1 for entry in left[2:]))
        shapes = seen, w.shape, (1, value.shape[1], side, side)
        return Tile(Contract(left, right, out), shapes, strides)


def _convolves_images(value: Value) -> bool:
    """Whether windows slide over the rows and the columns of each image, and stay inside it."""
    assert isinstance(value.primitive, Contract)
    (left, right, out), x = value.primitive.indexes, value.operands[0]
    if not len(left) == len(out) == 4 or not fits(left, x.shape) or not colliding_axes(left):
        return False
    for n in (0, 2, 3):
        whole = [Axis(axis.number, value.shape[n]) for axis in out[n].axes]
        others = axes_in(left[:n], left[n + 1 :], right, out[:n], out[n + 1 :])
        if n == 0 and x.shape[0] == value.shape[0] == 1:
            continue
        if [out[n]] != list(map(Affine.of, whole)) or whole[0] in others:
            return False
        if left[n].coefficient(whole[0]) < 1:
            return False
    return left[0] == out[0] and x.shape[0] == value.shape[0] and out[2].axes < out[3].axes


class CompiledTile:
    def __init__(self, tile: Tile, compiler: Backend) -> None:
        inputs = [placeholder(name, shape) for name, shape in zip("xw", tile.shapes, strict=False)]
        result = node(tile.product, tuple(inputs), tile.shapes[2])
        self._strides = tile.strides
        self._x, self._w, self._y = (np.zeros(shape, np.float32) for shape in tile.shapes)
        executable = compiler.compile(Function(inputs, [result], steady=frozenset([1])))
        self._run = executable.bind([self._x, self._w], [self._y])

    def __call__(self, x: np.ndarray, w: np.ndarray, shape: Shape) -> np.ndarray:
        y, self._w[...] = np.empty(shape, np.float32), w
        starts = (range(0, size, self._y.shape[-1]) for size in shape[2:])
        for number, (image, *corner) in enumerate(itertools.product(range(shape[0]), *starts)):
            first_pixel = [n * stride for n, stride in zip(corner, self._strides, strict=True)]
            seen = _window(x[image], first_pixel, self._x)
            if seen.size < self._x.size:
                # Winograd's method would carry what is left of another image into this one.
                self._x[...] = 0
            _window(self._x, (0, 0), seen)[...] = seen
            self._run(refresh=not number)
            part = _window(y[image], corner, self._y)
            part[...] = _window(self._y[0], (0, 0), part)
        return y


def _window(array: np.ndarray, corner: Sequence[int], like: np.ndarray) -> np.ndarray:
    (top, left), (height, width) = corner, like.shape[-2:]
    return array[..., top : top + height, left : left + width]
