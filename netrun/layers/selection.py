"""Layers that pick elements or examples according to the data."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from netrun import compiler as ops
from netrun.blob import Blob
from netrun.compiler import Value
from netrun.layers.arithmetic import lined_up
from netrun.layers.base import MANY, HostLayer, contents
from netrun.layers.compiled import CompiledLayer
from netrun.layers.labels import checked_indices
from netrun.layers.registry import register_layer

LOWEST_FLOAT = float(np.finfo(np.float32).min)


@register_layer("ArgMax")
def argmax(layer: CompiledLayer, x: Value) -> Value:
    """The indices of the `top_k` largest values, largest first. It has no gradient.

    With `axis`, that axis shrinks to `top_k`. Without, the top is (batch, 1, `top_k`), or
    (batch, 2, `top_k`) for indices and values. The highest index wins a tie, and NaN beats all.
    """
    param, at = layer.spec.argmax_param, "argmax_param"
    x = ops.stop_gradient(x)
    if param.HasField("axis"):
        indices, values = _largest(layer, x, layer.axis(param.axis, x.shape, at, "axis"))
        return values if param.out_max_val else indices
    rows = x.reshape(math.prod(x.shape[:1]), 1, math.prod(x.shape[1:]))
    indices, values = _largest(layer, rows, 2)
    y = ops.concat([indices, values], 1) if param.out_max_val else indices
    return lined_up(y, 0, x)


@register_layer("BatchReindex")
def batch_reindex(layer: CompiledLayer, x: Value, indices: Value) -> Value:
    """y[i] = x[indices[i]]: picks, reorders or repeats the examples of the first bottom."""
    if indices.ndim != 1:
        raise layer.bad_bottom(1, indices.shape, "indices with one axis")
    if not x.ndim or (indices.size and not x.shape[0]):
        raise layer.bad_bottom(0, x.shape, "a batch of examples to pick from")
    return ops.gather(x, lined_up(checked_indices(layer, 1, indices, x.shape[0]), 0, x), 0)


@register_layer("Filter", bottoms=(2, MANY), tops=(1, MANY))
class Filter(HostLayer):
    """Keeps the examples for which the last bottom is not 0. Each other bottom has a top."""

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        if len(top) != len(bottom) - 1:
            raise self.error("needs one top for each bottom but the last", "top", 0)
        self.refuse_in_place(bottom, top)
        # There is no data while the net is built, and the layers above get the whole batch.
        self._kept = np.arange(bottom[-1].count)
        self._has_data = False

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        selector = bottom[-1]
        count = selector.count
        if selector.shape[:1] != (count,):
            needs = "a last bottom with one number for each example"
            raise self.bad_bottom(len(top), selector.shape, needs)
        if self._has_data:
            self._kept = contents(selector.data_cell).nonzero()[0]
        self._has_data = True
        for number, blob in enumerate(top):
            shape = bottom[number].shape
            if shape[:1] != (count,):
                needs = f"{count} examples in each bottom, as in its last"
                raise self.bad_bottom(number, shape, needs)
            blob.reshape(len(self._kept), *shape[1:])

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        for source, blob in zip(bottom, top, strict=False):
            # With any other mode, `take` would go through a copy.
            contents(source.data_cell).take(self._kept, 0, blob.data_cell.overwrite(), "clip")

    def backward(
        self, top: Sequence[Blob], propagate_down: Sequence[bool], bottom: Sequence[Blob]
    ) -> None:
        for source, blob, wanted in zip(bottom, top, propagate_down, strict=False):
            if wanted:
                diff = source.diff_cell.overwrite()
                # As bytes, because that is a memset and filling with floats is not.
                diff.view(np.uint8).fill(0)
                diff[self._kept] = contents(blob.diff_cell)


def _largest(layer: CompiledLayer, x: Value, axis: int) -> tuple[Value, Value]:
    """Return the indices and the values of the `top_k` largest entries along `axis`."""
    size, count = x.shape[axis], layer.positive("argmax_param", "top_k")
    if count > size:
        label = f"there are only {size} to choose from"
        raise layer.error(f"cannot take {count} values", "argmax_param", "top_k", label=label)
    # Searched from the end, the first maximum is the one with the highest index.
    index = tuple(size - 1 - i if n == axis else i for n, i in enumerate(ops.axes(*x.shape)))
    flipped = ops.view(x, index, x.shape)
    # The keys are never NaN, and always above the -inf that marks an entry as taken.
    keys = ops.where(ops.equal(flipped, flipped), ops.maximum(flipped, LOWEST_FLOAT), math.inf)
    position, left, winners = ops.iota(x.shape, axis), keys, []
    for _ in range(count):
        winner, level = (f(left, axis, keepdims=True) for f in (ops.argmax, ops.reduce_max))
        winners.append(size - 1 - winner)
        behind = (keys < level) | (ops.equal(keys, level) & (position > winner))
        left = ops.where(behind, keys, -math.inf)
    indices = ops.concat(winners, axis)
    return ops.to_float(indices), ops.gather(x, indices, axis)
