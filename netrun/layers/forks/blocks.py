"""The building blocks of MobileNet, SENet and Fast R-CNN."""

from __future__ import annotations

from netrun import compiler as ops
from netrun.blob import describe_shape
from netrun.compiler import Value
from netrun.layers.arithmetic import lined_up
from netrun.layers.compiled import CompiledLayer
from netrun.layers.convolution import convolve, window_of
from netrun.layers.losses import paired, per_example
from netrun.layers.registry import register_layer


@register_layer("ConvolutionDepthwise")
@register_layer("DepthwiseConvolution")
def depthwise_convolution(layer: CompiledLayer, x: Value) -> list[Value]:
    """A Convolution with one group for each channel. `group` and `num_output` may be left out."""
    param, window = layer.spec.convolution_param, window_of(layer, x)
    channels = x.shape[param.axis]
    if param.group not in (1, channels):
        needs = f"one channel for each of its {param.group} groups"
        raise layer.bad_bottom(0, x.shape, needs, help="other groupings are for a Convolution")
    # Spelled out, the settings tell whoever reads them later what they would tell a Convolution.
    param.group, param.num_output = channels, param.num_output or channels
    return convolve(layer, [x], window)


@register_layer("ReLU6")
def relu6(layer: CompiledLayer, x: Value) -> Value:
    """y = min(x, 6) where x > 0, else negative_slope * x."""
    slope = layer.spec.relu6_param.negative_slope
    return ops.minimum(ops.where(x > 0, x, slope * x) if slope else ops.relu(x), 6)


@register_layer("Axpy")
def axpy(layer: CompiledLayer, a: Value, x: Value, y: Value) -> Value:
    """a * x + y, where the first bottom has one number for each plane of the other two."""
    if x.ndim < 2 or a.shape[:2] != x.shape[:2] or any(size != 1 for size in a.shape[2:]):
        raise layer.bad_bottom(0, a.shape, f"a factor for each plane of {describe_shape(x.shape)}")
    if y.shape != x.shape:
        raise layer.bad_bottom(2, y.shape, f"the shape {describe_shape(x.shape)} in both addends")
    return lined_up(a.reshape(*x.shape[:2]), 0, x) * x + y


@register_layer("SmoothL1Loss", loss=True)
def smooth_l1_loss(
    layer: CompiledLayer,
    x: Value,
    targets: Value,
    inside: Value | None = None,
    outside: Value | None = None,
) -> Value:
    """The sum of (sigma d)^2 / 2 where |d| < 1 / sigma^2, else |d| - 1 / (2 sigma^2), per example.

    d is the first bottom less the second, times the third if there is one. A fourth weights the
    terms of the sum. These two get no gradient.
    """
    sharpness = layer.finite("smooth_l1_loss_param", "sigma") ** 2
    if not sharpness:
        raise layer.error("has a `sigma` of 0", "smooth_l1_loss_param", "sigma")

    def weighted(values: Value, bottom: int, weights: Value | None) -> Value:
        if weights is None:
            return values
        return values * ops.stop_gradient(paired(layer, x, weights, bottom))

    d = weighted(x - paired(layer, x, targets), 2, inside)
    costs = ops.where(abs(d) < 1 / sharpness, d * d * (sharpness / 2), abs(d) - 0.5 / sharpness)
    return per_example(weighted(costs, 3, outside))
