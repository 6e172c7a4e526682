"""Pooling over windows of an image."""

from __future__ import annotations

import math
import operator

from netrun import compiler as ops
from netrun.blob import describe_shape
from netrun.cell import Shape
from netrun.compiler import Value
from netrun.layers.compiled import CompiledLayer
from netrun.layers.geometry import Geometry, image_size
from netrun.layers.registry import register_layer

BLOCK = "pooling_param"
TAPS = (-2, -1)


@register_layer("Pooling", tops=(1, 2))
def pooling(layer: CompiledLayer, x: Value) -> list[Value]:
    """The maximum, the mean or a random pick of each window. Sizes round up by default.

    MAX can have a second top, which holds each maximum's position `row * width + column`.
    """
    param, sizes = layer.spec.pooling_param, image_size(layer, x)
    if len(layer.spec.top) > 1 and param.pool != param.MAX:
        raise layer.error("can have a second top only with `pool: MAX`", "top", 1)
    window = _geometry(layer, sizes)
    counts = _counts(window, sizes, round_up=rounds_up(layer))
    window.checked(layer, BLOCK, sizes, counts)
    return _pool(layer, param.PoolMethod.Name(param.pool), x, window, counts)


@register_layer("SPP")
def spatial_pyramid(layer: CompiledLayer, x: Value) -> Value:
    """Pools each plane into 1, 4, 16, ... bins, and joins the levels into one row per example.

    With a single level the top keeps four axes.
    """
    param, sizes = layer.spec.spp_param, image_size(layer, x)
    levels = []
    for level in range(layer.positive("spp_param", "pyramid_height")):
        bins = 2**level
        kernel = tuple(math.ceil(size / bins) for size in sizes)
        pad = tuple((k * bins - size + 1) // 2 for k, size in zip(kernel, sizes, strict=True))
        if any(map(operator.ge, pad, kernel)):
            raise layer.error(
                f"cannot cut {describe_shape(sizes)} planes into {bins}x{bins} bins",
                "spp_param",
                "pyramid_height",
                label="some bins would hold only padding",
                help=f"at this size the height can be at most {level}",
            )
        window = Geometry(kernel, stride=kernel, pad=pad, dilation=(1, 1))
        levels.append(_pool(layer, param.PoolMethod.Name(param.pool), x, window, (bins, bins))[0])
    if len(levels) == 1:
        return levels[0]
    return ops.concat([y.reshape(y.shape[0], math.prod(y.shape[1:])) for y in levels], 1)


def _pool(
    layer: CompiledLayer, method: str, x: Value, window: Geometry, counts: Shape
) -> list[Value]:
    if method == "MAX":
        return max_pool(layer, x, window, counts)
    if method == "AVE":
        return [average_pool(x, window, counts)]
    return [_stochastic_pool(layer, window.slide(x, counts))]


def max_pool(layer: CompiledLayer, x: Value, window: Geometry, counts: Shape) -> list[Value]:
    """Return the maxima and their positions. A window that is wholly outside gives 0 and -1."""
    patches = window.slide(x, counts, fill=float("-inf"))
    tap = layer.keep(ops.argmax(patches, TAPS))
    won = ops.equal(ops.iota(window.kernel), tap.reshape(*tap.shape, 1, 1))
    picked = ops.reduce_sum(ops.where(won, patches, 0), TAPS)
    y = ops.with_gradient(ops.reduce_max(patches, TAPS), of=picked)
    tap_row = tap // window.kernel[1]
    top, left = (_starts(window, counts, n) for n in (0, 1))
    position = (top + tap_row) * x.shape[3] + left + tap - tap_row * window.kernel[1]
    if any((counts[n] - 1) * window.stride[n] - window.pad[n] >= x.shape[2 + n] for n in (0, 1)):
        inside = (top < x.shape[2]) & (left < x.shape[3])
        y, position = ops.where(inside, y, 0), ops.where(inside, position, -1)
    return [y, ops.to_float(position)]


def average_pool(x: Value, window: Geometry, counts: Shape) -> Value:
    """Padding counts towards the divisor, but the overhang that comes from rounding up does not."""
    total = window.sums(x, counts)
    if counts == window.counts(x.shape[2:]):
        return total * (1 / (window.kernel[0] * window.kernel[1]))
    height, width = (
        ops.minimum(x.shape[2 + n] + window.pad[n] - _starts(window, counts, n), window.kernel[n])
        for n in (0, 1)
    )
    return total * (1 / ops.to_float(ops.maximum(height, 1) * ops.maximum(width, 1)))


def _stochastic_pool(layer: CompiledLayer, patches: Value) -> Value:
    """Pick an element with a chance in proportion to its value; in TEST, the expected pick."""
    if not layer.training:
        smallest = 2.0**-126
        return ops.reduce_sum(patches * patches, TAPS) / (ops.reduce_sum(patches, TAPS) + smallest)
    # Of exponential clocks with these rates, each rings first with exactly that chance.
    waits = 2.0**-24 - ops.log(1 - layer.uniform(patches.shape))
    winner = ops.argmax(patches / waits, TAPS, keepdims=True)
    picked = ops.equal(ops.iota(patches.shape[-2:]), winner)
    return ops.reduce_sum(ops.where(picked, patches, 0), TAPS)


def _starts(window: Geometry, counts: Shape, axis: int) -> Value:
    return ops.iota(counts, axis) * window.stride[axis] - window.pad[axis]


def _geometry(layer: CompiledLayer, sizes: Shape) -> Geometry:
    param = layer.spec.pooling_param
    window = Geometry.read(layer, BLOCK, 2, kernel=sizes if param.global_pooling else None)
    if param.global_pooling:
        has_kernel = any(param.HasField(f) for f in ("kernel_size", "kernel_h", "kernel_w"))
        if has_kernel or window.stride != (1, 1) or any(window.pad):
            message = "pools globally, so it can have no kernel, stride or padding"
            raise layer.error(message, BLOCK, "global_pooling")
    elif any(pad >= size for pad, size in zip(window.pad, window.kernel, strict=True)):
        raise layer.error("needs a padding that is smaller than its kernel", BLOCK, "pad")
    return window


def rounds_up(layer: CompiledLayer) -> bool:
    """Whether a last window that overhangs the padded plane is kept."""
    param = layer.spec.pooling_param
    if not param.HasField("ceil_mode"):
        return param.round_mode == param.CEIL
    if param.HasField("round_mode") and param.ceil_mode != (param.round_mode == param.CEIL):
        raise layer.error("has a `ceil_mode` that contradicts its `round_mode`", BLOCK, "ceil_mode")
    return param.ceil_mode


def _counts(window: Geometry, sizes: Shape, round_up: bool) -> Shape:
    counts = []
    for n, slack in enumerate(window.slack(sizes)):
        stride = window.stride[n]
        count = (slack + (stride - 1 if round_up else 0)) // stride + 1
        # Caffe drops a last window that starts past the image only if there is padding.
        starts_outside = (count - 1) * stride >= sizes[n] + window.pad[n]
        counts.append(count - 1 if starts_outside and any(window.pad) else count)
    return tuple(counts)
