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
    param, at = layer.spec.accuracy_param, "accuracy_param"
    axis = layer.axis(param.axis, scores.shape, at, "axis")
    if layer.positive(at, "top_k") > scores.shape[axis]:
        label = f"there are only {scores.shape[axis]} classes"
        raise layer.error(f"cannot take the best {param.top_k} scores", at, "top_k", label=label)
    truth = Labels.read(layer, scores, labels, axis, ignored_label(param))

    true_score = truth.pick(scores, axis)
    not_beaten = ops.reduce_sum(ops.to_float(~(scores < true_score)), axis, keepdims=True)
    right = truth.counted & (not_beaten <= param.top_k) & ops.equal(true_score, true_score)
    others = [n for n in range(scores.ndim) if n != axis]
    return _share(right, truth.counted, None), _share(right & truth.one_hot, truth.one_hot, others)


def _share(part: Value, whole: Value, axis: list[int] | None) -> Value:
    count, total = (ops.reduce_sum(ops.to_float(x), axis) for x in (part, whole))
    return count / ops.maximum(total, 1)
