"""Layers that multiply by a full matrix."""

import math

from netrun.compiler import Value, axes, contract
from netrun.layers.compiled import CompiledLayer
from netrun.layers.registry import register_layer


@register_layer("InnerProduct")
def inner_product(layer: CompiledLayer, x: Value) -> Value:
    """y = W x + b, where the axes of x from `axis` on count as one vector."""
    param, at = layer.spec.inner_product_param, "inner_product_param"
    outputs = layer.positive(at, "num_output")
    axis = layer.axis(param.axis, x.shape, at, "axis")
    leading, inputs = x.shape[:axis], math.prod(x.shape[axis:])

    *rows, k, c = axes(*leading, outputs, inputs)
    shape, index = ((inputs, outputs), (c, k)) if param.transpose else ((outputs, inputs), (k, c))
    w = layer.weights(shape, param.weight_filler, at, "weight_filler")
    vectors = x.reshape(*leading, inputs)
    y = contract(vectors.at(*rows, c), w.at(*index), (*rows, k), (*leading, outputs))
    if param.bias_term:
        y += layer.weights((outputs,), param.bias_filler, at, "bias_filler")
    return y
