"""Layers that score a net and pass no gradient."""

from netrun import compiler as ops
from netrun.compiler import Value
from netrun.layers.compiled import CompiledLayer
from netrun.layers.labels import Labels, ignored_label
from netrun.layers.registry import register_layer


@register_layer("Accuracy", tops=(1, 2))
def accuracy(layer: CompiledLayer, scores: Value, labels: Value) -> tuple[Value, Value]:
    """The share of labels among the `top_k` best scores. A second top has it for each class.

    A tie or a NaN counts against the true class.
    """
    axis, truth, right = _judge(layer, scores, labels)
    others = [n for n in range(scores.ndim) if n != axis]
    return _share(right, truth.counted, None), _share(right & truth.one_hot, truth.one_hot, others)


@register_layer("SequenceAccuracy")
def sequence_accuracy(layer: CompiledLayer, scores: Value, labels: Value) -> Value:
    """The share of sequences in which every label is right, as Accuracy judges it.

    The scores are (time, batch, classes), and the `axis` is 2 unless set. A sequence whose labels
    are all ignored does not count.
    """
    if scores.ndim < 3:
        raise layer.bad_bottom(0, scores.shape, "scores with three axes: time, batch, classes")
    axis, truth, right = _judge(layer, scores, labels, default_axis=2)
    if axis < 2:
        message = "cannot find the classes on the axis of time or of the batch"
        raise layer.error(message, "accuracy_param", "axis")
    others = [n for n in range(scores.ndim) if n != 1]
    hits, wanted = (ops.reduce_sum(ops.to_float(x), others) for x in (right, truth.counted))
    return _share(ops.equal(hits, wanted) & (wanted > 0), wanted > 0, None)


def _judge(
    layer: CompiledLayer, scores: Value, labels: Value, default_axis: int = 1
) -> tuple[int, Labels, Value]:
    """Return the axis of the classes, the labels, and where a label that counts is right."""
    param, at = layer.spec.accuracy_param, "accuracy_param"
    axis = param.axis if param.HasField("axis") else default_axis
    axis = layer.axis(axis, scores.shape, at, "axis")
    if layer.positive(at, "top_k") > scores.shape[axis]:
        label = f"there are only {scores.shape[axis]} classes"
        raise layer.error(f"cannot take the best {param.top_k} scores", at, "top_k", label=label)
    truth = Labels.read(layer, scores, labels, axis, ignored_label(param))

    true_score = truth.pick(scores, axis)
    not_beaten = ops.reduce_sum(ops.to_float(~(scores < true_score)), axis, keepdims=True)
    right = truth.counted & (not_beaten <= param.top_k) & ops.equal(true_score, true_score)
    return axis, truth, right


def _share(part: Value, whole: Value, axis: list[int] | None) -> Value:
    count, total = (ops.reduce_sum(ops.to_float(x), axis) for x in (part, whole))
    return count / ops.maximum(total, 1)
