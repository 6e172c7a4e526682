"""Finds Conv, ConvTranspose, MaxPool, AveragePool and Gemm's bias among the primitives.

Each is guessed from a Value's indexes and then stated anew as the layers state it. Only if that
gives the same primitive is the guess used, so any layer may get these and none can get a wrong one.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from netrun import compiler as ops
from netrun.compiler import Affine, DType, Shape, Value
from netrun.compiler.affine import Axis
from netrun.compiler.primitives import Constant, Contract, Map, Max, Sum, View
from netrun.export import indexing
from netrun.export.graph import Tensor
from netrun.layers.convolution import window_product
from netrun.layers.geometry import Geometry

if TYPE_CHECKING:
    from netrun.export.translator import Translator


def recognize(graph: Translator, value: Value) -> Value | None:
    """Return an equal of `value` that one of the coarse operators computes, if there is one."""
    if value.dtype is not DType.FLOAT:
        return None
    match value.primitive, value.operands:
        case Contract(), _:
            return _convolution(graph, value)
        case Map("add"), (Value(Contract()) as product, bias):
            return _biased(graph, product, bias)
        case Max(_, "value") | Sum(), _:
            return _pooling(graph, value)
        case Map("multiply"), (Value(Sum()) as total, Value(Constant(number))):
            return _pooling(graph, total, number)
        case Map("multiply"), (Value(Sum()) as total, factor):
            return _pooling(graph, total, factor)
    return None


def _biased(graph: Translator, product: Value, bias: Value) -> Value | None:
    small = graph.compact(bias)

    def along(axis: int) -> Tensor | None:
        shape = tuple(size if n == axis else 1 for n, size in enumerate(product.shape))
        return graph.reshape(small, (shape[axis],)) if small.shape == shape else None

    planes = product.ndim - product.operands[1].ndim + 1
    if 0 <= planes < product.ndim - 1 and (vector := along(planes)):
        return _convolution(graph, product, vector)
    if product.ndim and indexing.is_plain_product(product) and (vector := along(product.ndim - 1)):
        return graph.bind(*indexing.contract(graph, product, vector))
    return None


def _convolution(graph: Translator, value: Value, *bias: Tensor) -> Value | None:
    assert isinstance(value.primitive, Contract)
    x, w = value.operands
    first = x.ndim - w.ndim + 2
    if w.ndim < 3 or first < 1 or x.ndim != value.ndim:
        return None
    for kind, pixels, index, places in (
        ("Conv", x, value.primitive.left, value),
        ("ConvTranspose", value, value.primitive.out, x),
    ):
        sizes, counts = pixels.shape[first:], places.shape[first:]
        # The loops are the batch's axes, three for the planes, the places and the taps.
        window = _window(index[first:], sizes, counts, w.shape[2:], first + 2)
        groups, transposed = pixels.shape[first - 1] // w.shape[1], pixels is value
        if (
            window is not None
            and window.counts(sizes) == counts
            and not (transposed and sizes != _spread(window, counts))
            and (places.shape[first - 1], pixels.shape[first - 1])
            == (w.shape[0], groups * w.shape[1])
            and x.shape[: first - 1] == value.shape[: first - 1]
            and w.shape[0] % groups == 0
            and _same(window_product(x, w, value.shape, window, groups, transposed), value)
        ):
            settings = {"group": groups, "dilations": window.dilation, "pads": window.pad * 2}
            return _slide(graph, kind, window, value.shape, x, w, *bias, **settings)
    return None


def _pooling(graph: Translator, value: Value, factor: Value | float = 1) -> Value | None:
    """`value` is a maximum, or a sum that is to be multiplied by `factor`."""
    (patches,) = value.operands
    rank, is_sum = patches.ndim - value.ndim, isinstance(value.primitive, Sum)
    if not isinstance(patches.primitive, View) or not 1 <= rank <= min(3, value.ndim - 1):
        return None
    (x,), first = patches.operands, value.ndim - rank
    sizes, counts, kernel = x.shape[first:], value.shape[first:], patches.shape[-rank:]
    if x.ndim != value.ndim or x.shape[:first] != value.shape[:first]:
        return None
    window = _window(patches.primitive.index[first:], sizes, counts, kernel, first)
    reduce, fill = (ops.reduce_sum, 0) if is_sum else (ops.reduce_max, -math.inf)
    if (
        window is None
        or not _same(window.slide(x, counts, fill), patches)
        or not _same(reduce(patches, range(-rank, 0)), value)
        or (ends := _end_padding(window, sizes, counts)) is None
    ):
        return None
    if not is_sum:
        return _slide(graph, "MaxPool", window, value.shape, x, pads=window.pad + ends)
    # The zeros are put there, because OpenCV does not heed `count_include_pad`.
    shape = (*x.shape[:first], *map(sum, zip(window.pad, sizes, ends, strict=True)))
    x = ops.view(x, tuple(map(operator.sub, ops.axes(*shape), (0,) * first + window.pad)), shape)
    kind = "GlobalAveragePool" if kernel == x.shape[first:] else "AveragePool"
    mean = _slide(graph, kind, window, value.shape, x)
    factor *= math.prod(kernel)
    return mean if not isinstance(factor, Value) and math.isclose(factor, 1) else mean * factor


def _window(
    index: Sequence[Affine], sizes: Shape, counts: Shape, kernel: Shape, first_loop: int
) -> Geometry | None:
    """Guess the window from its pixels' index, given the number of the first place's loop."""

    def steps(extents: Shape, first: int) -> Shape:
        loops = map(Axis._make, enumerate(extents, first))
        return tuple(map(Affine.coefficient, index, loops))

    pad = tuple(-entry.offset for entry in index)
    dilation = tuple(step or 1 for step in steps(kernel, first_loop + len(kernel)))
    window = Geometry(kernel, steps(counts, first_loop), pad, dilation)
    # A lone window shows no stride. It gets one that leaves no room for a second.
    strides = zip(window.stride, window.slack(sizes), strict=True)
    window = replace(window, stride=tuple(step or max(room, 0) + 1 for step, room in strides))
    return window if min(pad) >= 0 and min(window.stride + dilation) > 0 else None


def _spread(window: Geometry, counts: Shape) -> Shape:
    return tuple(n - 2 * pad for n, pad in zip(window.extent(counts), window.pad, strict=True))


def _end_padding(window: Geometry, sizes: Shape, counts: Shape) -> Shape | None:
    """Return the padding after each axis with which a pooling operator gives `counts` windows.

    Caffe rounds up, and runtimes disagree on what `ceil_mode` means.
    """
    ends, extent, whole = [], window.extent(counts), window.counts(sizes)
    for n, pad in enumerate(window.pad):
        ends.append(pad if counts[n] == whole[n] else extent[n] - sizes[n] - pad)
        if counts[n] < whole[n] or max(pad, ends[-1]) >= window.kernel[n] or window.dilation[n] > 1:
            return None
    return tuple(ends)


def _slide(
    graph: Translator,
    kind: str,
    window: Geometry,
    shape: Shape,
    x: Value,
    *params: Value | Tensor,
    **settings: object,
) -> Value:
    """Apply an operator that wants exactly one axis for the batch and one for the planes."""
    rank = len(window.kernel)
    if not kind.startswith("Global"):
        settings |= {"kernel_shape": window.kernel, "strides": window.stride}
    images = x.reshape(-1, *x.shape[-rank - 1 :])
    result = (images.shape[0], *shape[-rank - 1 :])
    return graph.value(result, kind, images, *params, **settings).reshape(*shape)


def _same(a: Value, b: Value) -> bool:
    return (a.primitive, a.operands, a.shape) == (b.primitive, b.operands, b.shape)
