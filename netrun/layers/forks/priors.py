"""The default boxes of SSD detectors."""

from __future__ import annotations

import math
from collections.abc import Sequence

from netrun import compiler as ops
from netrun.compiler import Value
from netrun.layers.compiled import CompiledLayer
from netrun.layers.geometry import image_size
from netrun.layers.registry import register_layer

BLOCK = "prior_box_param"


@register_layer("PriorBox")
def prior_box(layer: CompiledLayer, features: Value, image: Value) -> Value:
    """The default boxes around each cell of a feature map. Only the bottoms' sizes count.

    The top is (1, 2, 4 * boxes): each box's x1, y1, x2 and y2 as shares of the image, and then
    their variances. The compiled back end works it out once for each shape.
    """
    param, (rows, columns) = layer.spec.prior_box_param, image_size(layer, features)
    height, width = _pair(layer, "img_size", "img") or image_size(layer, image, bottom=1)
    down, across = _pair(layer, "step", "step") or (height / rows, width / columns)
    reaches = [side / 2 for w, h in _box_sizes(layer) for side in (-w, -h, w, h)]
    shape = (rows, columns, len(reaches))

    row, column = (ops.to_float(ops.iota(shape, n)) + param.offset for n in (0, 1))
    is_y = ops.equal(ops.iota(shape, 2) & 1, 1)
    centres = ops.where(is_y, row * down, column * across)
    corners = (centres + _constants(reaches)) / ops.where(is_y, height, width)
    if param.clip:
        corners = ops.minimum(ops.maximum(corners, 0), 1)
    variances = ops.broadcast(_constants(_variances(layer)), (corners.size // 4, 4))
    return ops.concat([part.reshape(1, 1, corners.size) for part in (corners, variances)], 1)


def _constants(numbers: Sequence[float]) -> Value:
    position, table = ops.iota((len(numbers),)), ops.full((len(numbers),), 0)
    for index, number in enumerate(numbers):
        table = ops.where(ops.equal(position, index), number, table)
    return table


def _box_sizes(layer: CompiledLayer) -> list[tuple[float, float]]:
    """Return the width and the height of each of a cell's boxes."""
    # The fork drops the fractions, and its models were trained on such boxes.
    smaller, larger = ([*map(int, _positives(layer, name))] for name in ("min_size", "max_size"))
    if not smaller:
        raise layer.error(f"needs a `min_size` in its `{BLOCK}`", BLOCK)
    if len(larger) not in (0, len(smaller)):
        message = "must give `max_size` once for each `min_size`, or not at all"
        raise layer.error(message, BLOCK, "max_size")
    stretches = [math.sqrt(ratio) for ratio in _aspect_ratios(layer)]
    sizes: list[tuple[float, float]] = []
    for number, side in enumerate(smaller):
        sizes.append((side, side))
        if larger:
            if larger[number] < side:
                message = "has a `max_size` that is below its `min_size`"
                raise layer.error(message, BLOCK, "max_size", number)
            sizes.append((math.sqrt(side * larger[number]),) * 2)
        sizes += [(side * stretch, side / stretch) for stretch in stretches]
    return sizes


def _aspect_ratios(layer: CompiledLayer) -> list[float]:
    """Return the distinct ratios other than 1."""
    ratios: list[float] = []
    for ratio in _positives(layer, "aspect_ratio"):
        if all(abs(ratio - known) >= 1e-6 for known in (1, *ratios)):
            ratios += [ratio, 1 / ratio] if layer.spec.prior_box_param.flip else [ratio]
    return ratios


def _variances(layer: CompiledLayer) -> Sequence[float]:
    variances = _positives(layer, "variance") or [0.1]
    if len(variances) not in (1, 4):
        raise layer.error("must give `variance` once or four times", BLOCK, "variance")
    return variances


def _pair(layer: CompiledLayer, name: str, stem: str) -> Sequence[float]:
    """Return the setting for rows and columns, given as `name` or as `stem_h` and `stem_w`."""
    given = layer.pair(BLOCK, name, stem)
    return [number for field in given for number in _positives(layer, field)]


def _positives(layer: CompiledLayer, name: str) -> list[float]:
    setting = getattr(layer.spec.prior_box_param, name)
    numbers = [setting] if isinstance(setting, int | float) else list(setting)
    for index, number in enumerate(numbers):
        if not 0 < number < math.inf:
            message = f"has a `{name}` of {number:g}"
            raise layer.error(message, BLOCK, name, index, label="must be positive")
    return numbers
