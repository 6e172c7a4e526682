"""Layers that measure how wrong a net is. None of them sends a gradient to its labels."""

from __future__ import annotations

import math

import numpy as np

from netrun import compiler as ops
from netrun.blob import describe_shape
from netrun.compiler import Value
from netrun.data.settings import reported_at
from netrun.formats.weights import array_from_blob, read_binary
from netrun.layers.compiled import CompiledLayer
from netrun.layers.labels import Labels, ignored_label, not_ignored
from netrun.layers.neurons import softplus_excess, with_slope
from netrun.layers.normalization import softmax
from netrun.layers.registry import register_layer
from netrun.proto import caffe_pb2

# Caffe's floors under a probability whose logarithm is taken.
SMALLEST_FLOAT = 2.0**-126
SMALLEST_PROBABILITY = 1e-20


@register_layer("SoftmaxWithLoss", tops=(1, 2), loss=True)
def softmax_with_loss(layer: CompiledLayer, scores: Value, labels: Value) -> tuple[Value, Value]:
    """The mean of -log(softmax(scores)[label]). A second top gets the probabilities."""
    axis = layer.axis(layer.spec.softmax_param.axis, scores.shape, "softmax_param", "axis")
    truth = Labels.read(layer, scores, labels, axis, ignored_label(layer.spec.loss_param))
    probabilities = softmax(scores, axis)
    surprise = -ops.log(ops.maximum(truth.pick(probabilities, axis), SMALLEST_FLOAT))
    slope = layer.keep(probabilities) - ops.to_float(truth.one_hot)
    batch_size = math.prod(scores.shape[:axis])
    return _normalized(layer, surprise, truth.counted, scores, slope, batch_size), probabilities


@register_layer("InfogainLoss", tops=(1, 2), loss=True)
def infogain_loss(
    layer: CompiledLayer, scores: Value, labels: Value, matrix: Value | None = None
) -> tuple[Value, Value]:
    """The mean of -sum(H[label] * log(softmax(scores))). A second top gets the probabilities.

    The square matrix H is the third bottom, or else is read from `source`. It gets no gradient.
    """
    param, at = layer.spec.infogain_loss_param, "infogain_loss_param"
    axis = layer.axis(param.axis, scores.shape, at, "axis")
    truth = Labels.read(layer, scores, labels, axis, ignored_label(layer.spec.loss_param))
    batch_size, classes = math.prod(scores.shape[:axis]), scores.shape[axis]
    if matrix is None:
        matrix = layer.state((classes, classes), start=lambda: _read_infogain(layer, classes))
    elif matrix.size != classes**2:
        raise layer.bad_bottom(2, matrix.shape, f"a {classes}x{classes} matrix for its classes")

    rows = ops.gather(matrix.reshape(classes, classes), truth.number.reshape(labels.size, 1), 0)
    rows = rows.reshape(*scores.shape[:axis], *scores.shape[axis + 1 :], classes)
    gains = ops.transpose(rows, [*range(axis), scores.ndim - 1, *range(axis, scores.ndim - 1)])
    probabilities = softmax(scores, axis)
    surprise = -gains * ops.log(ops.maximum(probabilities, SMALLEST_PROBABILITY))
    slope = probabilities * ops.reduce_sum(gains, axis, keepdims=True) - gains
    return _normalized(layer, surprise, truth.counted, scores, slope, batch_size), probabilities


@register_layer("SigmoidCrossEntropyLoss", loss=True)
def sigmoid_cross_entropy_loss(layer: CompiledLayer, scores: Value, targets: Value) -> Value:
    """The sum of -t log(p) - (1 - t) log(1 - p) for p = sigmoid(score), over the batch size."""
    targets = paired(layer, scores, targets)
    counted = not_ignored(targets, ignored_label(layer.spec.loss_param))
    entropy = scores * (ops.to_float(scores >= 0) - targets) + softplus_excess(scores)
    slope = layer.keep(ops.sigmoid(scores) - targets)
    return _normalized(layer, entropy, counted, scores, slope, _batch_size(scores), valid=False)


@register_layer("MultinomialLogisticLoss", loss=True)
def multinomial_logistic_loss(layer: CompiledLayer, probabilities: Value, labels: Value) -> Value:
    """The mean of -log(probabilities[label]), for a bottom that has been through a Softmax."""
    rows = _rows(probabilities)
    picked = ops.gather(rows, Labels.read(layer, rows, labels, 1).number, 1)
    floored = ops.maximum(picked, SMALLEST_PROBABILITY)
    return per_example(with_slope(-ops.log(floored), picked, -1 / floored))


@register_layer("HingeLoss", loss=True)
def hinge_loss(layer: CompiledLayer, scores: Value, labels: Value) -> Value:
    """The sum of max(0, 1 - t * score), or of its square, over the batch size.

    t is 1 for the label's class and -1 for every other.
    """
    param, rows = layer.spec.hinge_loss_param, _rows(scores)
    shortfall = ops.relu(1 + ops.where(Labels.read(layer, rows, labels, 1).one_hot, -rows, rows))
    return per_example(shortfall * shortfall if param.norm == param.L2 else shortfall)


@register_layer("EuclideanLoss", loss=True)
def euclidean_loss(layer: CompiledLayer, a: Value, b: Value) -> Value:
    """The sum of (a - b)^2, over twice the batch size. Both bottoms get a gradient."""
    difference = layer.keep(a - paired(layer, a, b))
    return 0.5 * per_example(difference * difference)


@register_layer("ContrastiveLoss", loss=True)
def contrastive_loss(layer: CompiledLayer, a: Value, b: Value, alike: Value) -> Value:
    """Half the mean cost of the pairs (a, b), which the third bottom marks as alike (1) or not (0).

    At a distance d, a pair that is alike costs d^2, and any other max(margin - d, 0)^2.
    """
    param, pairs = layer.spec.contrastive_loss_param, _batch_size(a)
    if alike.size != pairs:
        raise layer.bad_bottom(2, alike.shape, f"one label for each of its {pairs} pairs")
    difference = a - paired(layer, a, b)
    squared = ops.reduce_sum(difference * difference, range(1, a.ndim)).reshape(pairs)
    if param.legacy_version:
        repulsion = ops.relu(param.margin - squared)
    else:
        distance = ops.sqrt(squared)
        gap = ops.relu(param.margin - distance)
        # Caffe's small constant keeps the gradient finite where the two coincide.
        repulsion = with_slope(gap * gap, squared, -gap / (distance + 1e-4))
    unlike = ops.equal(ops.to_int(alike.reshape(pairs)), 0)
    return 0.5 * per_example(ops.where(unlike, repulsion, squared))


def _batch_size(x: Value) -> int:
    return math.prod(x.shape[:1])


def _rows(x: Value) -> Value:
    return x.reshape(_batch_size(x), math.prod(x.shape[1:]))


def per_example(costs: Value) -> Value:
    return ops.reduce_sum(costs) / max(1, _batch_size(costs))


def paired(layer: CompiledLayer, first: Value, second: Value, bottom: int = 1) -> Value:
    """Return another bottom in the shape of the first."""
    if first.size != second.size or _batch_size(first) != _batch_size(second):
        needs = f"the batch size and the element count of {describe_shape(first.shape)} in both"
        raise layer.bad_bottom(bottom, second.shape, f"{needs} bottoms")
    return second.reshape(*first.shape)


def _normalized(
    layer: CompiledLayer,
    costs: Value,
    counted: Value,
    scores: Value,
    slope: Value,
    batch_size: int,
    valid: bool = True,
) -> Value:
    """Return the sum of the `counted` costs, divided as `loss_param` says.

    `slope` is the sum's derivative by the scores: stated, it passes the floor under a probability.
    Where `loss_param` is silent, `valid` stands for its `normalize`.
    """
    total = ops.reduce_sum(ops.where(counted, costs, 0))
    slope = ops.stop_gradient(ops.where(counted, slope, 0))
    total = ops.with_gradient(total, of=ops.reduce_sum(slope * scores))

    param = layer.spec.loss_param
    valid = param.normalize if param.HasField("normalize") else valid
    mode = param.VALID if valid else param.BATCH_SIZE
    mode = param.normalization if param.HasField("normalization") else mode
    if mode == param.VALID and param.HasField("ignore_label"):
        return total / ops.maximum(ops.reduce_sum(ops.to_float(counted)), 1)
    return total / max(1, {param.BATCH_SIZE: batch_size, param.NONE: 1}.get(mode, counted.size))


def _read_infogain(layer: CompiledLayer, classes: int) -> np.ndarray:
    at = ("infogain_loss_param", "source")
    if not layer.spec.infogain_loss_param.source:
        raise layer.error("needs its matrix, as a third bottom or as a `source` file", *at)
    place = layer.place.at(*at)
    path = place.find(layer.spec.infogain_loss_param.source, "infogain matrix")
    with reported_at(place):
        matrix = array_from_blob(read_binary(path, caffe_pb2.BlobProto))
    if matrix.size != classes**2:
        label = f"holds the shape {describe_shape(matrix.shape)}"
        raise layer.error(f"needs a {classes}x{classes} matrix for its classes", *at, label=label)
    return matrix.reshape(classes, classes)
