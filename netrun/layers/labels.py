"""Whole numbers that arrive as data: class labels and indices. Their range is always checked."""

from __future__ import annotations

import math
from dataclasses import dataclass

from netrun import compiler as ops
from netrun.blob import describe_shape
from netrun.compiler import Value
from netrun.errors import NetrunError
from netrun.layers.compiled import CompiledLayer
from netrun.proto import caffe_pb2


def ignored_label(param: caffe_pb2.LossParameter | caffe_pb2.AccuracyParameter) -> int | None:
    return param.ignore_label if param.HasField("ignore_label") else None


def not_ignored(labels: Value, ignored: int | None) -> Value:
    if ignored is None:
        return ops.full(labels.shape, True, ops.DType.BOOL)
    return ~ops.equal(ops.to_int(labels), ignored)


def checked_indices(
    layer: CompiledLayer, bottom: int, indices: Value, count: int, help: str | None = None
) -> Value:
    """Return the bottom `indices` as integers. The pass stops unless all are in `range(count)`."""

    def out_of_range(index: float) -> NetrunError:
        message = f"got the index {index:.9g}, but can look up only 0 to {count - 1}"
        return layer.error(message, "bottom", bottom, label="holds this index", help=help)

    number = ops.to_int(indices)
    layer.require((indices >= 0) & (number >= 0) & (number < count), indices, out_of_range)
    return number


@dataclass(frozen=True)
class Labels:
    """Labels for scores whose classes lie along one axis."""

    number: Value
    """Has the shape of the scores with a single class, and holds the labels as integers."""
    one_hot: Value
    """Has the shape of the scores, and holds where the class is a label that counts."""
    counted: Value
    """Has the shape of `number`, and holds where the label is not the ignored one."""

    @staticmethod
    def read(
        layer: CompiledLayer, scores: Value, labels: Value, axis: int, ignored: int | None = None
    ) -> Labels:
        """Check the second bottom of `layer` against the scores: its size now, its values later."""
        classes = scores.shape[axis]
        shape = (*scores.shape[:axis], 1, *scores.shape[axis + 1 :])
        if labels.size != math.prod(shape):
            raise layer.bad_bottom(
                1,
                labels.shape,
                f"{math.prod(shape)} labels for scores of shape "
                f"{describe_shape(scores.shape)} with the classes on axis {axis}",
                help="a label is one class number, and the scores are the first bottom",
            )

        def out_of_range(label: float) -> NetrunError:
            return layer.error(
                f"got the label {label:.9g}, but its {classes} classes are 0 to {classes - 1}",
                "bottom",
                1,
                label="holds a label out of range",
                help=f"if it means no label, set `ignore_label: {label:.9g}`"
                if label < 0
                else "number the classes from 0, and give the layer before one output for each",
            )

        labels = labels.reshape(*shape)
        number = ops.to_int(labels)
        counted = not_ignored(labels, ignored)
        in_range = (number >= 0) & (number < classes)
        layer.require(in_range | ~counted, of=labels, otherwise=out_of_range)
        return Labels(number, ops.equal(ops.iota(scores.shape, axis), number) & counted, counted)

    def pick(self, values: Value, axis: int) -> Value:
        """Return the entry of each label's class, or 0 where the label is ignored."""
        return ops.reduce_sum(ops.where(self.one_hot, values, 0), axis, keepdims=True)
