"""Rules for the layers of Caffe's forks."""

from __future__ import annotations

import math

from netrun import compiler as ops
from netrun.compiler import DType, Value
from netrun.export.rules import Use, apply, rule
from netrun.export.translator import Translator, Untranslatable
from netrun.layers.compiled import CompiledLayer
from netrun.layers.forks.boxes import Detection
from netrun.layers.forks.detection import DetectionOutput
from netrun.layers.forks.normalization import Dialect
from netrun.layers.forks.regions import ROIPooling


@rule("ReLU6")
def _relu6(graph: Translator, use: Use) -> Value | None:
    return None if use.spec.relu6_param.negative_slope else apply(graph, use, "Clip", 0.0, 6.0)


@rule("BN")
def _bn(graph: Translator, use: Use) -> Value | None:
    assert isinstance(use.layer, CompiledLayer)
    dialect = Dialect.of(use.layer)
    if not (dialect.uses_stored and use.spec.bn_param.across_spatial):
        return None
    params = (weights.reshape(-1) for weights in use.weights)
    return apply(graph, use, "BatchNormalization", *params, epsilon=dialect.eps)


@rule("Upsample")
def _upsample(graph: Translator, use: Use) -> Value | None:
    if len(use.bottoms) > 1:
        return None
    scales = [new / old for new, old in zip(use.results[0].shape, use.x.shape, strict=True)]
    settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return apply(graph, use, "Resize", "", scales, **settings)


@rule("Interp")
def _interp(graph: Translator, use: Use) -> Value:
    x, param, shape = use.x, use.spec.interp_param, use.results[0].shape
    for axis in (2, 3):
        x = ops.narrow(x, axis, -param.pad_beg, x.shape[axis] + param.pad_beg + param.pad_end)
    settings = {"coordinate_transformation_mode": "align_corners", "mode": "linear"}
    return graph.value(shape, "Resize", x, "", "", shape, **settings)


@rule("ROIPooling")
def _roi_pooling(graph: Translator, use: Use) -> Value:
    layer, (x, boxes) = use.layer, use.bottoms
    assert isinstance(layer, ROIPooling)
    shape = (boxes.shape[0], x.shape[1], *layer.pooled)
    settings = {"pooled_shape": layer.pooled, "spatial_scale": layer.spatial_scale}
    return graph.value(shape, "MaxRoiPool", x, boxes.reshape(-1, 5), **settings)


@rule("DetectionOutput")
def _detection_output(graph: Translator, use: Use) -> Value:
    """A score of -inf marks a box that is out."""
    assert isinstance(use.layer, DetectionOutput)
    settings, (offsets, scores, priors, *_) = use.layer.settings, use.bottoms
    if settings.eta < 1 and settings.nms_threshold > 0.5:
        raise Untranslatable("ONNX's suppression of overlaps has no `eta`")
    images, classes = offsets.shape[0], settings.classes
    priors = ops.narrow(priors, 0, 0, 1).reshape(2, -1, 4)
    count = priors.shape[1]
    offsets = ops.transpose(offsets.reshape(images, count, -1, 4), (0, 2, 1, 3))
    boxes = _decoded(settings, offsets.reshape(-1, count, 4), priors)
    scores = ops.transpose(scores.reshape(images, count, classes), (0, 2, 1))
    if settings.background is not None:
        is_background = ops.equal(ops.iota((classes, 1), 0), settings.background)
        scores = ops.where(is_background, -math.inf, scores)
    scores = _only_best(graph, scores, settings.top_k)

    place, box = _survivors(graph, settings, boxes, scores)
    found = graph.op("Gather", scores.reshape(-1), place)
    left = graph.value((scores.size,), "ScatterElements", _all_out(scores.size), place, found)
    # Prior by prior, since a tie goes to the first.
    by_prior = ops.transpose(left.reshape(*scores.shape), (0, 2, 1)).reshape(images, -1)
    best = _only_best(graph, by_prior, settings.keep_top_k).reshape(images, count, classes)
    kept = graph.op("Gather", ops.transpose(best, (0, 2, 1)).reshape(-1) > -math.inf, place)

    image, label = place // (classes * count), place // count
    numbers = [
        ops.to_float(image),
        ops.to_float(label - image * classes),
        graph.bind(found, place.shape),
    ]
    corners = graph.value((*place.shape, 4), "Gather", boxes.reshape(-1, 4), box)
    rows = ops.concat([*(column.reshape(-1, 1) for column in numbers), corners], 1)
    return _rows_or_blanks(graph, use, rows, graph.bind(kept, place.shape, DType.BOOL), images)


def _decoded(settings: Detection, offsets: Value, priors: Value) -> Value:
    priors, variances = (ops.narrow(priors, 0, n, 1) for n in (0, 1))
    if settings.use_variances:
        offsets *= variances
    (low, high), (first, second) = _halves(priors), _halves(offsets)
    size = high - low
    if settings.code_type == "CENTER_SIZE":
        centre, reach = first * size + (low + high) / 2, ops.exp(second) * (size / 2)
        boxes = ops.concat([centre - reach, centre + reach], 2)
    else:
        boxes = priors + offsets * (
            ops.concat([size] * 2, 2) if "SIZE" in settings.code_type else 1
        )
    return ops.minimum(ops.maximum(boxes, 0), 1) if settings.clip else boxes


def _survivors(
    graph: Translator, settings: Detection, boxes: Value, scores: Value
) -> tuple[Value, Value]:
    """Suppress overlaps. Return the flat positions of the scores and of the boxes that are left."""
    groups, count, _ = boxes.shape
    scores = scores.reshape(groups, -1, count)
    # ONNX would turn an inverted box round, but in Caffe it overlaps nothing.
    low, high = _halves(boxes)
    boxes = ops.concat([low, ops.maximum(high, low)], 2)
    most = count if settings.keep_top_k is None else settings.keep_top_k
    limits = ([most], [min(settings.nms_threshold, 1.0)], [settings.confidence_threshold])
    name = graph.op("NonMaxSuppression", boxes, scores, *limits)
    picks = graph.bind(name, (graph.free_size(name, name, 0), 3), DType.INT)
    group, label, prior = (ops.narrow(picks, 1, n, 1).reshape(-1) for n in range(3))
    return (group * scores.shape[1] + label) * count + prior, group * count + prior


def _rows_or_blanks(graph: Translator, use: Use, rows: Value, kept: Value, images: int) -> Value:
    """Return the rows that are kept or, if none is, one of -1 for each image."""
    shape = (images, 7)
    blanks = ops.to_float(ops.where(ops.equal(ops.iota(shape, 1), 0), ops.iota(shape, 0), -1))
    nothing = ops.broadcast(ops.equal(ops.reduce_sum(ops.to_float(kept)), 0), (images,))
    chosen = (ops.concat(parts, 0) for parts in ([rows, blanks], [kept, nothing]))
    name = graph.op("Compress", *chosen, axis=0)
    count = graph.free_size(f"{use.spec.top[0]}_rows", name, 0)
    return graph.bind(name, (count, 7)).reshape(1, 1, count, 7)


def _only_best(graph: Translator, scores: Value, count: int | None) -> Value:
    if count is None or count >= scores.shape[-1]:
        return scores
    if not count:
        return _all_out(*scores.shape)
    values, positions = graph.ops(2, "TopK", scores, [count])
    blank = _all_out(*scores.shape)
    return graph.value(scores.shape, "ScatterElements", blank, positions, values, axis=-1)


def _all_out(*shape: int) -> Value:
    return ops.full(shape, -math.inf)


def _halves(boxes: Value) -> tuple[Value, Value]:
    return ops.narrow(boxes, 2, 0, 2), ops.narrow(boxes, 2, 2, 2)
