"""Convolution and its relatives, over any number of spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from netrun.blob import describe_shape
from netrun.cell import Shape
from netrun.compiler import Value, axes, contract, transpose
from netrun.layers.arithmetic import lined_up
from netrun.layers.base import MANY
from netrun.layers.compiled import CompiledLayer
from netrun.layers.fillers import filler_or
from netrun.layers.geometry import Geometry
from netrun.layers.registry import register_layer

BLOCK = "convolution_param"


@register_layer("Convolution", tops=(1, MANY))
def convolution(layer: CompiledLayer, x: Value, *others: Value) -> list[Value]:
    """Cross-correlates each bottom with the same filters, and adds a bias to each plane.

    A size becomes (size + 2 pad - reach) / stride + 1, rounded down, where the filter's reach is
    dilation (kernel - 1) + 1. The filters are shaped (out, in / group, kernel...).
    """
    return convolve(layer, (x, *others), window_of(layer, x))


@register_layer("Deconvolution", tops=(1, MANY))
def deconvolution(layer: CompiledLayer, x: Value, *others: Value) -> list[Value]:
    """The transpose of Convolution: each input value adds a copy of the filter to the top.

    A size becomes stride (size - 1) + dilation (kernel - 1) + 1 - 2 pad. The filters are shaped
    (in, out / group, kernel...).
    """
    return convolve(layer, (x, *others), window_of(layer, x), transposed=True)


@register_layer("Im2col")
def im2col(layer: CompiledLayer, x: Value) -> Value:
    """Lays out each window that a Convolution would see along the channel axis."""
    window = window_of(layer, x)
    first = x.ndim - len(window.kernel)
    counts = window.whole_windows(layer, BLOCK, x.shape[first:])
    patches = window.slide(x, counts)
    order = [*range(first), *range(x.ndim, patches.ndim), *range(first, x.ndim)]
    *leading, channels = x.shape[:first]
    return transpose(patches, order).reshape(*leading, channels * math.prod(window.kernel), *counts)


def convolve(
    layer: CompiledLayer,
    bottoms: Sequence[Value],
    window: Geometry,
    *,
    transposed: bool = False,
    **default_filler: object,
) -> list[Value]:
    """Make the params that `convolution_param` describes, and apply them to each bottom."""
    param, x = layer.spec.convolution_param, bottoms[0]
    if len(layer.spec.top) != len(bottoms):
        raise layer.error("needs one top for each bottom", "top", 0)
    layer.check_same_shapes([bottom.shape for bottom in bottoms])
    axis = x.ndim - len(window.kernel) - 1
    channels, sizes = x.shape[axis], x.shape[axis + 1 :]
    planes, groups = layer.positive(BLOCK, "num_output"), layer.positive(BLOCK, "group")
    if channels % groups or planes % groups:
        message = f"cannot split {channels} input and {planes} output channels into {groups} groups"
        raise layer.error(message, BLOCK, "group")

    def weights(shape: Shape, filler: str) -> Value:
        return layer.weights(shape, filler_or(param, filler, **default_filler), BLOCK, filler)

    if transposed:
        shape = (*x.shape[:axis], planes, *_spread_sizes(layer, window, sizes))
        w = weights((channels, planes // groups, *window.kernel), "weight_filler")
    else:
        shape = (*x.shape[:axis], planes, *window.whole_windows(layer, BLOCK, sizes))
        w = weights((planes, channels // groups, *window.kernel), "weight_filler")
    tops = [window_product(bottom, w, shape, window, groups, transposed) for bottom in bottoms]
    if not param.bias_term:
        return tops
    bias = weights((planes,), "bias_filler")
    return [y + lined_up(bias, axis, y) for y in tops]


def window_product(
    x: Value, w: Value, shape: Shape, window: Geometry, groups: int, transposed: bool
) -> Value:
    """Pair each place with the pixels in its window. Transposed, the places are those of x."""
    rank = len(window.kernel)
    axis = x.ndim - rank - 1
    width, depth = w.shape[0] // groups, w.shape[1]
    counts = (x.shape if transposed else shape)[axis + 1 :]
    loops = axes(*shape[:axis], groups, width, depth, *counts, *window.kernel)
    batch, (g, k, c) = loops[:axis], loops[axis : axis + 3]
    places, taps = loops[axis + 3 :][:rank], loops[axis + 3 + rank :]
    place = (*batch, g * width + k, *places)
    pixel = (*batch, g * depth + c, *window.position(places, taps))
    source, target = (place, pixel) if transposed else (pixel, place)
    return contract(x.at(*source), w.at(g * width + k, c, *taps), target, shape)


def window_of(layer: CompiledLayer, x: Value) -> Geometry:
    axis = layer.axis(layer.spec.convolution_param.axis, x.shape, BLOCK, "axis")
    return Geometry.read(layer, BLOCK, x.ndim - axis - 1)


def _spread_sizes(layer: CompiledLayer, window: Geometry, counts: Shape) -> Shape:
    """Return the smallest sizes that hold `counts` windows."""
    extent = window.extent(window.checked(layer, BLOCK, counts, counts))
    sizes = tuple(size - 2 * pad for size, pad in zip(extent, window.pad, strict=True))
    if min(sizes, default=1) < 1:
        label = f"would turn {describe_shape(counts)} into {describe_shape(sizes)}"
        raise layer.error("has so much padding that no top is left", BLOCK, "pad", label=label)
    return sizes
