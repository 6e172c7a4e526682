"""Layers that are built on one learned matrix or blob."""

import math

from netrun.compiler import Value, axes, contract, gather
from netrun.layers.compiled import CompiledLayer
from netrun.layers.labels import checked_indices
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


@register_layer("Embed")
def embed(layer: CompiledLayer, indices: Value) -> Value:
    """y = W[index] + b for each index in the bottom. The vectors form a new last axis.

    The params are W (`input_dim`, `num_output`) and b. An index outside W is an error.
    """
    param, at = layer.spec.embed_param, "embed_param"
    rows, outputs = layer.positive(at, "input_dim"), layer.positive(at, "num_output")
    w = layer.weights((rows, outputs), param.weight_filler, at, "weight_filler")
    help = "`input_dim` must be greater than every index, and indices start at 0"
    picks = checked_indices(layer, 0, indices, rows, help).reshape(indices.size, 1)
    if not param.bias_term:
        return gather(w, picks, 0).reshape(*indices.shape, outputs)
    bias = layer.weights((outputs,), param.bias_filler, at, "bias_filler")
    # The bias is added to whichever has fewer rows, the table or the top.
    y = gather(w + bias, picks, 0) if rows < indices.size else gather(w, picks, 0) + bias
    return y.reshape(*indices.shape, outputs)


@register_layer("Parameter")
def parameter(layer: CompiledLayer) -> Value:
    """The top is a learned blob, which starts as 0."""
    return layer.weights(tuple(layer.spec.parameter_param.shape.dim))
