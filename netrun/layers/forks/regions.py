"""Pooling over boxes, each a row of the second bottom: image, x1, y1, x2, y2, in pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netrun import compiler as ops
from netrun.blob import Blob, shape_problem
from netrun.cell import Shape
from netrun.compiler import Value
from netrun.errors import NetrunError
from netrun.layers.base import BaseLayer, HostLayer, contents
from netrun.layers.compiled import CompiledLayer
from netrun.layers.geometry import image_size
from netrun.layers.registry import register_layer

ROI, PSROI = "roi_pooling_param", "psroi_pooling_param"


class Bins(NamedTuple):
    """Rectangles of a batch of planes, with an entry for each in every array."""

    corner: np.ndarray
    """The flat position of the first cell, in images x rows x columns."""
    rows: np.ndarray
    columns: np.ndarray


@register_layer("ROIPooling", bottoms=(2, 2))
class ROIPooling(HostLayer):
    """Cuts each box into `pooled_h` x `pooled_w` bins and takes their maxima. From Fast R-CNN.

    The corners are scaled and rounded, and belong to the box. A bin outside the map gives 0.
    """

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.refuse_in_place(bottom, top)
        self.pooled = self.positive(ROI, "pooled_h"), self.positive(ROI, "pooled_w")
        self.spatial_scale = _spatial_scale(self, ROI)
        self._pooled_for: list[Shape] = []

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        image_size(self, bottom[0])
        shape = (_box_count(self, bottom[1].shape), bottom[0].shape[1], *self.pooled)
        if (problem := shape_problem(shape)) is not None:
            raise self.error(f"cannot make its top: {problem}", "top", 0)
        top[0].reshape(*shape)

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        x, boxes = (contents(blob.data_cell) for blob in bottom)
        self._bins = self._cut(boxes.reshape(-1, 5), x.shape)
        # With the channels last, each look-up fetches a run of memory.
        cells = x.transpose(0, 2, 3, 1).copy()
        self._cells = cells.reshape(math.prod(cells.shape[:3]), x.shape[1])
        self._maxima = _maxima(self._cells, x.shape[3], self._bins)
        self._pooled_for = [x.shape, top[0].shape]
        y = top[0].data_cell.overwrite().transpose(0, 2, 3, 1)
        y[...] = self._maxima.reshape(y.shape)

    def backward(
        self, top: Sequence[Blob], propagate_down: Sequence[bool], bottom: Sequence[Blob]
    ) -> None:
        if not propagate_down[0]:
            return
        if self._pooled_for != [bottom[0].shape, top[0].shape]:
            raise self.error("cannot run backward at these shapes", help="run forward first")
        diff = bottom[0].diff_cell.overwrite().transpose(0, 2, 3, 1)
        winners = _winners(self._cells, diff.shape[2], self._bins, self._maxima)
        targets = winners * diff.shape[3] + np.arange(diff.shape[3])
        weights = contents(top[0].diff_cell).transpose(0, 2, 3, 1)
        sums = np.bincount(targets.ravel(), weights.ravel(), diff.size)
        diff[...] = sums[: diff.size].reshape(diff.shape)

    def _cut(self, boxes: np.ndarray, shape: Shape) -> Bins:
        images, _, height, width = shape
        if (strays := boxes[~((boxes[:, 0] >= 0) & (boxes[:, 0] < images)), 0]).size:
            raise _no_such_image(self, strays[0], images)
        if not np.isfinite(boxes).all():
            raise _not_finite(self)
        # In float32 throughout, so that an edge on a whole number falls as it does in the fork.
        with np.errstate(over="ignore"):
            scaled = (boxes[:, 1:] * np.float32(self.spatial_scale)).clip(-(2**31), 2**31)
        x1, y1, x2, y2 = np.trunc(scaled + np.copysign(np.float32(0.5), scaled)).T[:, :, None]
        top, rows = (part[:, :, None] for part in _edges(y1, y2, self.pooled[0], height))
        left, columns = (part[:, None] for part in _edges(x1, x2, self.pooled[1], width))
        corner = (boxes[:, :1, None].astype(int) * height + top) * width + left
        return Bins(*(part.ravel() for part in np.broadcast_arrays(corner, rows, columns)))


def _edges(first: np.ndarray, last: np.ndarray, bins: int, size: int) -> list[np.ndarray]:
    """Return where each bin starts, and its length inside the map."""
    length = np.maximum(last - first + 1, 1) / np.float32(bins)
    edges = np.arange(bins + 1, dtype=np.float32) * length
    start = (np.floor(edges[:, :-1]) + first).clip(0, size).astype(int)
    return [start, (np.ceil(edges[:, 1:]) + first).clip(0, size).astype(int) - start]


def _maxima(cells: np.ndarray, width: int, bins: Bins) -> np.ndarray:
    """Return each bin's maxima from four look-ups, whatever its size.

    A table holds the maxima of all windows of one size, with sides that are powers of two. Four
    of the largest windows that fit cover a bin.
    """
    maxima = np.zeros((len(bins.corner), cells.shape[1]), np.float32)
    tall, rows = cells, 1
    while (high := bins.rows >= rows).any():
        table, columns = tall, 1
        while (large := high & (bins.rows < 2 * rows) & (bins.columns >= columns)).any():
            these = np.flatnonzero(large & (bins.columns < 2 * columns))
            corner = bins.corner[these]
            down, across = (bins.rows[these] - rows) * width, bins.columns[these] - columns
            best = table[corner]
            for shift in (down, across, down + across):
                if shift.any():
                    np.maximum(best, table[corner + shift], out=best)
            maxima[these] = best
            table, columns = np.maximum(table[:-columns], table[columns:]), 2 * columns
        tall, rows = np.maximum(tall[: -rows * width], tall[rows * width :]), 2 * rows
    return maxima


def _winners(cells: np.ndarray, width: int, bins: Bins, maxima: np.ndarray) -> np.ndarray:
    """Return the first cell that reaches each maximum, or one past the last cell if none does."""
    winners = np.full(maxima.shape, len(cells))
    for down, across in np.ndindex(bins.rows.max(initial=0), bins.columns.max(initial=0)):
        these = np.flatnonzero((bins.rows > down) & (bins.columns > across))
        cell = bins.corner[these] + down * width + across
        reached = np.where(cells[cell] == maxima[these], cell[:, None], len(cells))
        winners[these] = np.minimum(winners[these], reached)
    return winners


@register_layer("PSROIPooling")
def position_sensitive_pooling(layer: CompiledLayer, x: Value, boxes: Value) -> Value:
    """Cuts each box into g x g bins, and averages channels of its own in each. From R-FCN.

    Bin (i, j) of the top's channel c reads channel (c * g + i) * g + j, where g is `group_size`.
    """
    height, width = image_size(layer, x)
    planes, side = layer.positive(PSROI, "output_dim"), layer.positive(PSROI, "group_size")
    scale, count, images = _spatial_scale(layer, PSROI), _box_count(layer, boxes.shape), x.shape[0]
    if x.shape[1] != planes * side**2:
        raise layer.bad_bottom(
            0, x.shape, f"{planes * side**2} channels: output_dim * group_size^2"
        )
    boxes = ops.stop_gradient(boxes).reshape(count, 5, 1)
    image, x1, y1, x2, y2 = (ops.narrow(boxes, 1, n, 1) for n in range(5))
    known = (image >= 0) & (image < images)
    layer.require(known, image, lambda number: _no_such_image(layer, number, images))
    layer.require(abs(boxes) < math.inf, boxes, lambda _: _not_finite(layer))

    def shares(first: Value, last: Value, size: int) -> Value:
        """Return each cell's weight along one axis, shaped (boxes, bins, cells)."""
        start, end = _rounded(first) * scale, (_rounded(last) + 1) * scale
        length = ops.maximum(end - start, 0.1) / side
        number, cell = (ops.to_float(ops.iota((side, size), axis)) for axis in (0, 1))
        low, high = ops.floor(number * length + start), (number + 1) * length + start
        inside = ops.to_float((cell >= low) & (cell < high))
        return inside * (1 / ops.maximum(ops.reduce_sum(inside, 2, keepdims=True), 1))

    own_image = ops.to_float(ops.equal(ops.to_int(image), ops.iota((images,))))
    weights = (
        own_image.reshape(count, 1, 1, images, 1, 1)
        * shares(y1, y2, height).reshape(count, side, 1, 1, height, 1)
        * shares(x1, x2, width).reshape(count, 1, side, 1, 1, width)
    )
    r, c, i, j, n, h, w = ops.axes(count, planes, side, side, images, height, width)
    cells = x.at(n, (c * side + i) * side + j, h, w)
    shape = (count, planes, side, side)
    return ops.contract(cells, weights.at(r, i, j, n, h, w), (r, c, i, j), shape)


def _rounded(x: Value) -> Value:
    """Round halves away from zero, as C does."""
    return ops.sign(x) * ops.floor(abs(x) + 0.5)


def _spatial_scale(layer: BaseLayer, block: str) -> float:
    if (scale := layer.finite(block, "spatial_scale")) <= 0:
        raise layer.error(
            f"needs a positive `spatial_scale` in its `{block}`", block, "spatial_scale"
        )
    return scale


def _box_count(layer: BaseLayer, shape: Shape) -> int:
    if math.prod(shape[1:]) != 5:
        raise layer.bad_bottom(1, shape, "a row for each box: image, x1, y1, x2, y2")
    return shape[0]


def _not_finite(layer: BaseLayer) -> NetrunError:
    return layer.error("got a box whose corners are not finite", "bottom", 1)


def _no_such_image(layer: BaseLayer, number: float, images: int) -> NetrunError:
    message = f"got a box in image {number:.9g}, but the batch has {images}, numbered from 0"
    return layer.error(message, "bottom", 1, help="a row is: image, x1, y1, x2, y2")
