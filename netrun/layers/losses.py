"""Softmax, and the layers that measure how wrong a net is."""

from __future__ import annotations

import math

from netrun import compiler as ops
from netrun.blob import describe_shape
from netrun.compiler import Value
from netrun.layers.compiled import CompiledLayer
from netrun.layers.labels import Labels
from netrun.layers.registry import register_layer

SMALLEST_FLOAT = 2.0**-126


def softmax(x: Value, axis: int) -> Value:
    # The shift keeps exp finite and changes neither the result nor its gradient.
    powers = ops.exp(x - ops.stop_gradient(ops.reduce_max(x, axis, keepdims=True)))
    y = ops.stop_gradient(powers / ops.reduce_sum(powers, axis, keepdims=True))
    return ops.with_gradient(y, of=y * (x - ops.reduce_sum(y * x, axis, keepdims=True)))


@register_layer("Softmax")
def softmax_layer(layer: CompiledLayer, x: Value) -> Value:
    """y = exp(x) / sum(exp(x)) along `axis`."""
    return softmax(x, layer.axis(layer.spec.softmax_param.axis, x.shape, "softmax_param", "axis"))


@register_layer("SoftmaxWithLoss", tops=(1, 2), loss=True)
def softmax_with_loss(layer: CompiledLayer, scores: Value, labels: Value) -> tuple[Value, Value]:
    """The mean of -log(softmax(scores)[label]). A second top gets the probabilities."""
    param = layer.spec.loss_param
    axis = layer.axis(layer.spec.softmax_param.axis, scores.shape, "softmax_param", "axis")
    ignored = param.ignore_label if param.HasField("ignore_label") else None
    truth = Labels.read(layer, scores, labels, axis, ignored)
    probabilities = softmax(scores, axis)

    surprise = -ops.log(ops.maximum(truth.pick(probabilities, axis), SMALLEST_FLOAT))
    total = ops.reduce_sum(ops.where(truth.counted, surprise, 0))
    # The floor on the probability must not stop the gradient, which is simply this.
    slope = ops.where(truth.counted, probabilities - ops.to_float(truth.one_hot), 0)
    total = ops.with_gradient(total, of=ops.reduce_sum(ops.stop_gradient(slope) * scores))
    return total / loss_divisor(layer, truth.counted, math.prod(scores.shape[:axis])), probabilities


@register_layer("EuclideanLoss", loss=True)
def euclidean_loss(layer: CompiledLayer, a: Value, b: Value) -> Value:
    """sum((a - b)^2) / 2N, where N is the size of the first axis."""
    if a.size != b.size or a.shape[:1] != b.shape[:1]:
        raise layer.error(
            "needs two bottoms with the same batch size and the same number of elements",
            "bottom",
            1,
            label=f"{describe_shape(b.shape)}, but the first is {describe_shape(a.shape)}",
        )
    difference = a - b.reshape(*a.shape)
    return ops.reduce_sum(difference * difference) / (2 * math.prod(a.shape[:1]))


def loss_divisor(layer: CompiledLayer, counted: Value, batch_size: int) -> Value | int:
    """Return what `loss_param` says to divide a summed loss by. It is at least 1."""
    param = layer.spec.loss_param
    mode = param.normalization
    if param.HasField("normalize") and not param.HasField("normalization"):
        mode = param.VALID if param.normalize else param.BATCH_SIZE
    if mode == param.VALID and param.HasField("ignore_label"):
        return ops.maximum(ops.reduce_sum(ops.to_float(counted)), 1)
    return max(1, {param.BATCH_SIZE: batch_size, param.NONE: 1}.get(mode, counted.size))
