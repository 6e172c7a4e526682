"""Layers that treat each element on its own."""

import math

from netrun import compiler as ops
from netrun.compiler import Value
from netrun.layers.arithmetic import lined_up
from netrun.layers.compiled import CompiledLayer
from netrun.layers.fillers import filler_or
from netrun.layers.registry import register_layer


def with_slope(y: Value, x: Value, slope: Value) -> Value:
    """Return y, with `slope` as the derivative of each element by that of x, and no other."""
    return ops.with_gradient(y, of=ops.stop_gradient(slope) * x)


def softplus_excess(x: Value) -> Value:
    """Return log(1 + exp(x)) - max(x, 0), which cannot overflow."""
    return ops.log(1 + ops.exp(-abs(x)))


@register_layer("ReLU")
def relu(layer: CompiledLayer, x: Value) -> Value:
    """y = x where x > 0, else negative_slope * x."""
    slope = layer.spec.relu_param.negative_slope
    return ops.where(x > 0, x, slope * x) if slope else ops.relu(x)


@register_layer("PReLU")
def prelu(layer: CompiledLayer, x: Value) -> Value:
    """y = x where x > 0, else slope * x, with a learned slope for each channel or one for all."""
    param = layer.spec.prelu_param
    if x.ndim < 2 and not param.channel_shared:
        raise layer.bad_bottom(0, x.shape, "a bottom with its channels on axis 1")
    shape = () if param.channel_shared else x.shape[1:2]
    slope = layer.weights(shape, filler_or(param, "filler", value=0.25), "prelu_param", "filler")
    return ops.where(x > 0, x, lined_up(slope, 1, x) * x)


@register_layer("ELU")
def elu(layer: CompiledLayer, x: Value) -> Value:
    """y = x where x > 0, else alpha * (exp(x) - 1)."""
    # The clamp keeps exp finite in the unused branch, whose gradient would be 0 * inf.
    return ops.where(x > 0, x, layer.spec.elu_param.alpha * (ops.exp(ops.minimum(0, x)) - 1))


@register_layer("TanH")
def tanh(layer: CompiledLayer, x: Value) -> Value:
    """y = tanh(x)."""
    return ops.tanh(x)


@register_layer("Sigmoid")
def sigmoid(layer: CompiledLayer, x: Value) -> Value:
    """y = 1 / (1 + exp(-x))."""
    return ops.sigmoid(x)


@register_layer("Swish")
def swish(layer: CompiledLayer, x: Value) -> Value:
    """y = x * sigmoid(beta * x)."""
    return x * ops.sigmoid(layer.spec.swish_param.beta * x)


@register_layer("BNLL")
def softplus(layer: CompiledLayer, x: Value) -> Value:
    """y = log(1 + exp(x))."""
    return with_slope(ops.relu(x) + softplus_excess(x), x, ops.sigmoid(x))


@register_layer("AbsVal")
def absolute(layer: CompiledLayer, x: Value) -> Value:
    """y = |x|."""
    return abs(x)


@register_layer("Power")
def power(layer: CompiledLayer, x: Value) -> Value:
    """y = (scale * x + shift) ^ power."""
    param = layer.spec.power_param
    base = param.scale * x + param.shift if param.scale else ops.full(x.shape, param.shift)
    return ops.power(base, layer.finite("power_param", "power"))


@register_layer("Exp")
def exp(layer: CompiledLayer, x: Value) -> Value:
    """y = base ^ (scale * x + shift)."""
    param, rate = layer.spec.exp_param, _log_of_base(layer, "exp_param")
    return ops.exp(rate * param.scale * x + rate * param.shift)


@register_layer("Log")
def log(layer: CompiledLayer, x: Value) -> Value:
    """y = the logarithm of scale * x + shift."""
    param, rate = layer.spec.log_param, _log_of_base(layer, "log_param")
    if not rate:
        raise layer.error("cannot take logarithms to the base 1", "log_param", "base")
    return ops.log(param.scale * x + param.shift) * (1 / rate)


@register_layer("Threshold")
def threshold(layer: CompiledLayer, x: Value) -> Value:
    """y = 1 where x > threshold, else 0."""
    return ops.to_float(x > layer.spec.threshold_param.threshold)


@register_layer("Clip")
def clip(layer: CompiledLayer, x: Value) -> Value:
    """y = x, limited to the range from `min` to `max`."""
    param = layer.spec.clip_param
    if not param.IsInitialized():
        raise layer.error("needs both `min` and `max` in its `clip_param`", "clip_param")
    if param.min > param.max:
        raise layer.error("has a `min` that is above its `max`", "clip_param", "min")
    return ops.where(x < param.min, param.min, ops.where(x > param.max, param.max, x))


@register_layer("Dropout")
def dropout(layer: CompiledLayer, x: Value) -> Value:
    """In training, zeroes a random share of the elements and scales the rest to keep the mean."""
    param = layer.spec.dropout_param
    ratio = param.dropout_ratio
    if not 0 <= ratio < 1:
        raise layer.error(
            f"has a dropout ratio of {ratio:g}",
            "dropout_param",
            "dropout_ratio",
            label="must be at least 0 and below 1",
        )
    if not (layer.training or param.sample_weights_test):
        return x if param.scale_train else x * (1 - ratio)
    scaled = x * (1 / (1 - ratio)) if param.scale_train else x
    return ops.where(layer.keep(layer.uniform(x.shape)) >= ratio, scaled, 0)


def _log_of_base(layer: CompiledLayer, block: str) -> float:
    base = getattr(layer.spec, block).base
    if base == -1:
        return 1
    if not 0 < base < math.inf:
        label = "must be positive, or -1 for e"
        raise layer.error(f"has a `base` of {base:g}", block, "base", label=label)
    return math.log(base)
