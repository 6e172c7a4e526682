"""Layers that bring values to a common scale."""

from __future__ import annotations

import math
from collections.abc import Sequence

from netrun import compiler as ops
from netrun.compiler import Value
from netrun.layers.arithmetic import lined_up
from netrun.layers.base import BaseLayer
from netrun.layers.compiled import CompiledLayer
from netrun.layers.geometry import Geometry, image_size
from netrun.layers.registry import register_layer


def softmax(x: Value, axis: int) -> Value:
    # The shift keeps exp finite and changes neither the result nor its gradient.
    powers = ops.exp(x - ops.reduce_max(x, axis, keepdims=True))
    y = ops.stop_gradient(powers * (1 / ops.reduce_sum(powers, axis, keepdims=True)))
    return ops.with_gradient(y, of=y * (x - ops.reduce_sum(y * x, axis, keepdims=True)))


@register_layer("Softmax")
def softmax_layer(layer: CompiledLayer, x: Value) -> Value:
    """y = exp(x) / sum(exp(x)) along `axis`."""
    return softmax(x, layer.axis(layer.spec.softmax_param.axis, x.shape, "softmax_param", "axis"))


@register_layer("BatchNorm")
def batch_norm(layer: CompiledLayer, x: Value) -> Value:
    """y = (x - mean) / sqrt(variance + eps) in each channel, by the batch's or stored statistics.

    The three params are running sums of the means, of the unbiased variances and of the batches'
    weights. A stored statistic is its sum divided by that weight. No solver changes them.
    """
    param = layer.spec.batch_norm_param
    if not x.ndim:
        raise layer.bad_bottom(0, x.shape, "a bottom with at least one axis")
    channels = math.prod(x.shape[1:2])
    means, variances, weight = (layer.weights((n,), learned=False) for n in (channels, channels, 1))
    # An empty batch has no statistics to add.
    if uses_stored_statistics(layer) or not x.size:
        share = ops.where(ops.equal(weight, 0), 0, 1 / weight)
        mean, variance = (lined_up(total * share, 1, x) for total in (means, variances))
        return (x - mean) * (1 / ops.sqrt(variance + param.eps))

    over, count = [0, *range(2, x.ndim)], x.size // channels
    mean, variance = moments(x, over)
    kept, unbiasing = param.moving_average_fraction, count / max(count - 1, 1)
    layer.update(means, kept * means + mean.reshape(channels))
    layer.update(variances, kept * variances + unbiasing * variance.reshape(channels))
    layer.update(weight, kept * weight + 1)
    return standardized(x, over, mean, 1 / ops.sqrt(variance + param.eps))


def uses_stored_statistics(layer: BaseLayer) -> bool:
    """Whether a BatchNorm normalises by its stored statistics, rather than by the batch's."""
    param = layer.spec.batch_norm_param
    return param.use_global_stats if param.HasField("use_global_stats") else not layer.training


@register_layer("MVN")
def mean_variance_norm(layer: CompiledLayer, x: Value) -> Value:
    """y = (x - mean) / (standard deviation + eps), over each plane or each example.

    A top that is not in place has at least four axes, with sizes of 1 added at the end.
    """
    param = layer.spec.mvn_param
    if layer.spec.top[0] != layer.spec.bottom[0]:
        x = x.reshape(*x.shape, *[1] * (4 - x.ndim))
    over = range(1 if param.across_channels else 2, x.ndim)
    mean, variance = moments(x, over)
    if not param.normalize_variance:
        return x - mean
    deviation = ops.sqrt(variance)
    # With eps outside the root, the divisor reacts this much more to the variance.
    stretch = ops.where(deviation > 0, 1 + param.eps / deviation, 0)
    return standardized(x, over, mean, 1 / (deviation + param.eps), ops.stop_gradient(stretch))


@register_layer("LRN")
def local_response_norm(layer: CompiledLayer, x: Value) -> Value:
    """y = x / (k + alpha * the mean of x^2 over a neighbourhood) ^ beta.

    Neighbours outside the bottom count as 0.
    """
    param, sizes = layer.spec.lrn_param, image_size(layer, x)
    if param.local_size % 2 == 0:
        raise layer.error("needs an odd `local_size`", "lrn_param", "local_size")
    first, sizes = (1, x.shape[1:2]) if param.norm_region == param.ACROSS_CHANNELS else (2, sizes)
    # A wider window would only add zeros.
    radii = tuple(min(param.local_size // 2, max(size - 1, 0)) for size in sizes)
    ones = (1,) * len(sizes)
    window = Geometry(tuple(2 * r + 1 for r in radii), stride=ones, pad=radii, dilation=ones)
    squares = window.sums(x * x, sizes, first)
    energy = param.k + squares * (param.alpha / param.local_size ** len(sizes))

    factor = ops.stop_gradient(ops.power(energy, -layer.finite("lrn_param", "beta")))
    y = x * factor
    # The slope of the power is stated through its value, which saves a second power.
    return ops.with_gradient(y, of=y + ops.stop_gradient(-param.beta * y / energy) * energy)


def moments(x: Value, over: Sequence[int]) -> tuple[Value, Value]:
    """Return the mean and the variance, from one pass over x and one over a part of it.

    E[x^2] - E[x]^2 can lose every digit. Around the mean of a sixteenth, it loses at most 4 bits.
    """
    longest = max(over, key=lambda n: (n > 0 and x.shape[n] > 1, x.shape[n]), default=None)
    part = x if longest is None else ops.narrow(x, longest, 0, math.ceil(x.shape[longest] / 16))
    guess = ops.stop_gradient(ops.reduce_mean(part, over, keepdims=True))
    offset = x - guess
    error, square = (ops.reduce_mean(z, over, keepdims=True) for z in (offset, offset * offset))
    return guess + error, ops.maximum(square - error * error, 0)


def standardized(
    x: Value, over: Sequence[int], mean: Value, factor: Value, stretch: Value | float = 1
) -> Value:
    """Return y = (x - mean) * factor, where both are statistics of x over the axes `over`.

    The gradient is factor * (g - mean(g) - stretch * y * mean(y * g)). Its two sums need one pass
    over the blob, whereas those of the derived gradient wait for each other.
    """
    y, scaled = ops.stop_gradient((x - mean) * factor), x * ops.stop_gradient(factor)
    shift, slope = (ops.reduce_mean(z, over, keepdims=True) for z in (scaled, y * scaled))
    return ops.with_gradient(y, of=scaled - shift - y * (slope * stretch))
