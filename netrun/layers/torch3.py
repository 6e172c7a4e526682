"""Torch3's convolution layers, for sequences shaped (time, batch, features) and for images."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from netrun import compiler as ops
from netrun.blob import describe_shape
from netrun.cell import Shape
from netrun.compiler import Value
from netrun.errors import NetrunError
from netrun.layers.arithmetic import lined_up
from netrun.layers.compiled import CompiledLayer
from netrun.layers.convolution import convolve
from netrun.layers.fillers import filler_or
from netrun.layers.geometry import Geometry
from netrun.layers.registry import register_layer

SUBSAMPLING = "subsampling_param"
_WINDOW_BLOCKS = (SUBSAMPLING, "pooling_param", "convolution_param", "temporal_convolution_param")


@register_layer("TemporalConvolution", tops=(1, 2))
def temporal_convolution(
    layer: CompiledLayer, x: Value, lengths: Value | None = None
) -> tuple[Value, Value]:
    """y[t, i] = b[i] + the sum over k and j of w[i, k, j] * x[stride * t + k, j].

    The bottom is (time, batch, features). A second bottom gives each sequence's length, at least
    the kernel's: later frames are ignored, and outputs past a sequence's end are 0. A second top
    gets the new lengths.
    """
    param, at = layer.spec.temporal_convolution_param, "temporal_convolution_param"

    def apply(x: Value, window: Geometry, counts: Shape) -> Value:
        outputs = layer.positive(at, "num_output")
        (size,), (_, batch, features) = window.kernel, x.shape
        w = _weights(layer, (outputs, size, features), size * features, at, "weight_filler")
        t, n, i, k, j = ops.axes(*counts, batch, outputs, size, features)
        frames = x.at(*window.position([t], [k]), n, j)
        y = ops.contract(frames, w.at(i, k, j), (t, n, i), (*counts, batch, outputs))
        if param.bias_term:
            y += _weights(layer, (outputs,), size * features, at, "bias_filler")
        return y

    return _over_time(layer, at, x, lengths, apply)


@register_layer("TemporalSubSampling", tops=(1, 2))
def temporal_subsampling(
    layer: CompiledLayer, x: Value, lengths: Value | None = None
) -> tuple[Value, Value]:
    """y[t, i] = b[i] + c[i] * the sum over k of x[stride * t + k, i].

    The params are c and b. The bottoms and tops are those of TemporalConvolution.
    """

    def apply(x: Value, window: Geometry, counts: Shape) -> Value:
        return _gain_and_bias(layer, window, window.sums(x, counts, first=0), axis=2)

    return _over_time(layer, SUBSAMPLING, x, lengths, apply)


@register_layer("TemporalMean", tops=(1, 2))
def temporal_mean(
    layer: CompiledLayer, x: Value, lengths: Value | None = None
) -> tuple[Value, Value]:
    """The mean over time of a (time, batch, features) bottom, shaped (1, batch, features).

    With a second bottom, each sequence counts only up to its own length. A second top gets the
    new lengths, which are all 1.
    """
    _check_sequences(layer, x)
    if lengths is None:
        return ops.reduce_mean(x, 0, keepdims=True), ops.full(x.shape[1:2], 1)
    ends = _checked_lengths(layer, x, lengths, shortest=1)
    total = ops.reduce_sum(_zero_past(ends, x), 0, keepdims=True)
    return total * (1 / ops.to_float(ends)), ops.full(lengths.shape, 1)


@register_layer("SpatialConvolution")
def spatial_convolution(layer: CompiledLayer, x: Value) -> Value:
    """The 2-D Convolution of each image, with Torch3's defaults.

    The kernel is 5 unless set, and params without a filler start uniform within 1 / sqrt(fan-in)
    of 0. The images are the last three axes or, with `frame_param`, flat frames on the last axis.
    """
    param, at = layer.spec.convolution_param, "convolution_param"
    window = _window(layer, at, 2, kernel=(5, 5))

    def apply(images: Value) -> Value:
        if param.HasField("axis") and param.axis not in (-3, images.ndim - 3):
            raise layer.error("always finds the planes on the third axis from the end", at, "axis")
        fan_in = images.shape[-3] // layer.positive(at, "group") * math.prod(window.kernel)
        return convolve(layer, [images], window, **_default_filler(fan_in))[0]

    return _over_images(layer, x, apply)


@register_layer("SpatialSubSampling")
def spatial_subsampling(layer: CompiledLayer, x: Value) -> Value:
    """y = b + c * the sum of each window, with one gain c and one bias b for each plane.

    Sizes round down. The images are laid out as for SpatialConvolution.
    """
    window = _window(layer, SUBSAMPLING, 2)

    def apply(images: Value) -> Value:
        counts = window.whole_windows(layer, SUBSAMPLING, images.shape[-2:])
        return _gain_and_bias(layer, window, window.sums(images, counts), axis=images.ndim - 3)

    return _over_images(layer, x, apply)


def _window(layer: CompiledLayer, block: str, axes: int, **defaults: Any) -> Geometry:
    # Each size has a default, so sizes in the wrong block would be passed over unnoticed.
    for other in _WINDOW_BLOCKS:
        if other != block and layer.spec.HasField(other):
            raise layer.error(f"takes its settings from `{block}`, not `{other}`", other)
    return Geometry.read(layer, block, axes, **defaults)


def _default_filler(fan_in: int) -> dict[str, Any]:
    bound = 1 / math.sqrt(max(fan_in, 1))
    return {"type": "uniform", "min": -bound, "max": bound}


def _weights(layer: CompiledLayer, shape: Shape, fan_in: int, block: str, name: str) -> Value:
    filler = filler_or(getattr(layer.spec, block), name, **_default_filler(fan_in))
    return layer.weights(shape, filler, block, name)


def _gain_and_bias(layer: CompiledLayer, window: Geometry, sums: Value, axis: int) -> Value:
    gain, bias = (
        _weights(layer, (sums.shape[axis],), math.prod(window.kernel), SUBSAMPLING, filler)
        for filler in ("weight_filler", "bias_filler")
    )
    return sums * lined_up(gain, axis, sums) + lined_up(bias, axis, sums)


def _over_time(
    layer: CompiledLayer,
    block: str,
    x: Value,
    lengths: Value | None,
    apply: Callable[[Value, Geometry, Shape], Value],
) -> tuple[Value, Value]:
    """Return `apply(x, window, counts)` with padding kept out of it, and the new lengths."""
    _check_sequences(layer, x)
    window = _window(layer, block, 1)
    counts = window.whole_windows(layer, block, x.shape[:1])
    if lengths is None:
        return apply(x, window, counts), ops.full(x.shape[1:2], counts[0])
    ends = _checked_lengths(layer, x, lengths, shortest=window.kernel[0])
    new_ends = ops.maximum(ends - window.kernel[0], 0) // min(window.stride[0], x.shape[0]) + 1
    # No output that is kept reads the padding, but a NaN there would reach the params' gradients.
    y = apply(_zero_past(ends, x), window, counts)
    return _zero_past(new_ends, y), ops.to_float(new_ends).reshape(*lengths.shape)


def _check_sequences(layer: CompiledLayer, x: Value) -> None:
    if x.ndim != 3 or not x.shape[0]:
        raise layer.bad_bottom(0, x.shape, "sequences with three axes: time, batch, features")


def _checked_lengths(layer: CompiledLayer, x: Value, lengths: Value, shortest: int) -> Value:
    """Return the lengths as integers, in a shape that broadcasts against the sequences x."""
    frames, batch, _ = x.shape
    if lengths.size != batch:
        needs = f"one length for each of its {batch} sequences"
        raise layer.bad_bottom(1, lengths.shape, needs, "sequences are (time, batch, features)")

    def bad_length(length: float) -> NetrunError:
        return layer.error(
            f"got the length {length:.9g}, but needs a whole number from {shortest} to {frames}",
            "bottom",
            1,
            label="holds this length",
            help="a sequence must fill one window, and cannot be longer than the bottom",
        )

    whole = ops.equal(ops.floor(lengths), lengths)
    layer.require(whole & (lengths >= shortest) & (lengths <= frames), lengths, bad_length)
    return ops.to_int(lengths).reshape(batch, 1)


def _zero_past(ends: Value, x: Value) -> Value:
    return ops.where(ops.iota(x.shape, 0) < ends, x, 0)


def _over_images(layer: CompiledLayer, x: Value, apply: Callable[[Value], Value]) -> Value:
    """Return `apply(images)`, as flat frames if that is how x holds the images."""
    if not layer.spec.HasField("frame_param"):
        if x.ndim < 4:
            needs = "images with at least four axes: batch, planes, rows, columns"
            help = "describe flat frames with `frame_param { planes: 1 height: 28 width: 28 }`"
            raise layer.bad_bottom(0, x.shape, needs, help)
        return apply(x)
    frame = tuple(layer.positive("frame_param", name) for name in ("planes", "height", "width"))
    if x.ndim > 3 and x.shape[-3:] == frame:
        return apply(x)
    # Data layers give a flat frame more than one axis, such as (N, 1, 1, size) or (N, size, 1, 1).
    for first in (1, x.ndim - 1) if x.ndim > 3 else (x.ndim - 1,):
        if math.prod(x.shape[first:]) == math.prod(frame):
            y = apply(x.reshape(*x.shape[:first], *frame))
            return y.reshape(*x.shape[:first], math.prod(y.shape[-3:]))
    needs = f"frames of {math.prod(frame)} values, as its `frame_param` is {describe_shape(frame)}"
    raise layer.bad_bottom(0, x.shape, needs)
