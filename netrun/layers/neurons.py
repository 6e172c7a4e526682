"""Layers that treat each element on its own."""

from netrun import compiler as ops
from netrun.compiler import Value
from netrun.layers.compiled import CompiledLayer
from netrun.layers.registry import register_layer


@register_layer("ReLU")
def relu(layer: CompiledLayer, x: Value) -> Value:
    """y = x where x > 0, else negative_slope * x."""
    slope = layer.spec.relu_param.negative_slope
    return ops.where(x > 0, x, slope * x) if slope else ops.relu(x)


@register_layer("TanH")
def tanh(layer: CompiledLayer, x: Value) -> Value:
    """y = tanh(x)."""
    return ops.tanh(x)


@register_layer("Sigmoid")
def sigmoid(layer: CompiledLayer, x: Value) -> Value:
    """y = 1 / (1 + exp(-x))."""
    return ops.sigmoid(x)


@register_layer("Dropout")
def dropout(layer: CompiledLayer, x: Value) -> Value:
    """In training, zeroes a random share of the elements and scales the rest to keep the mean."""
    ratio = layer.spec.dropout_param.dropout_ratio
    if not 0 <= ratio < 1:
        raise layer.error(
            f"has a dropout ratio of {ratio:g}",
            "dropout_param",
            "dropout_ratio",
            label="must be at least 0 and below 1",
        )
    if not layer.training:
        return x
    return ops.where(layer.uniform(x.shape) >= ratio, x * (1 / (1 - ratio)), 0)
