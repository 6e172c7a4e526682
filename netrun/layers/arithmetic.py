"""Sums, products and maxima of blobs."""

from __future__ import annotations

import functools
import math
import operator

from netrun import compiler as ops
from netrun.blob import describe_shape
from netrun.cell import Shape
from netrun.compiler import Value
from netrun.layers.compiled import CompiledLayer
from netrun.layers.fillers import filler_or
from netrun.layers.registry import register_layer


def lined_up(small: Value, axis: int, x: Value) -> Value:
    """Return `small` in a shape that broadcasts against x, with its first axis on `axis`."""
    return small.reshape(*small.shape, *[1] * (x.ndim - axis - small.ndim))


@register_layer("Scale")
def scale(layer: CompiledLayer, x: Value, gain: Value | None = None) -> Value:
    """y = gain * x, plus a learned bias with `bias_term`.

    The gain is the second bottom, or else is learned. It is repeated over the axes that it lacks.
    """
    param, at = layer.spec.scale_param, "scale_param"
    axis, shape = _broadcast_axes(layer, at, x, gain)
    if gain is None:
        gain = layer.weights(shape, filler_or(param, "filler", value=1), at, "filler")
    y = x * lined_up(gain, axis, x)
    if param.bias_term:
        y += lined_up(layer.weights(shape, param.bias_filler, at, "bias_filler"), axis, x)
    return y


@register_layer("Bias")
def bias_layer(layer: CompiledLayer, x: Value, bias: Value | None = None) -> Value:
    """y = x + bias.

    The bias is the second bottom, or else is learned. It is repeated over the axes that it lacks.
    """
    axis, shape = _broadcast_axes(layer, "bias_param", x, bias)
    if bias is None:
        bias = layer.weights(shape, layer.spec.bias_param.filler, "bias_param", "filler")
    return x + lined_up(bias, axis, x)


@register_layer("Eltwise")
def eltwise(layer: CompiledLayer, a: Value, b: Value, *others: Value) -> Value:
    """The weighted sum, the product or the maximum of bottoms of one shape."""
    param, at = layer.spec.eltwise_param, "eltwise_param"
    bottoms = (a, b, *others)
    layer.check_same_shapes([x.shape for x in bottoms])
    if len(param.coeff) not in (0, len(bottoms)):
        message = f"gives `coeff` {len(param.coeff)} times for {len(bottoms)} bottoms"
        raise layer.error(message, at, "coeff", 0, help="give it once for each, or not at all")
    if param.operation == param.PROD:
        if param.coeff:
            raise layer.error("can use `coeff` only for a sum", at, "coeff", 0)
        return functools.reduce(operator.mul, bottoms)
    if param.operation == param.MAX:
        # As in Caffe, a tie sends the gradient to b rather than a, but never to a later bottom.
        return functools.reduce(lambda best, x: ops.maximum(x, best), others, ops.maximum(a, b))
    terms = map(operator.mul, bottoms, param.coeff) if param.coeff else bottoms
    total: Value = functools.reduce(operator.add, terms)
    return total


@register_layer("Reduction")
def reduction(layer: CompiledLayer, x: Value) -> Value:
    """The sum, mean, sum of magnitudes or sum of squares over all axes from `axis` on."""
    param = layer.spec.reduction_param
    first = layer.axis(param.axis, x.shape, "reduction_param", "axis")
    terms = {param.ASUM: abs(x), param.SUMSQ: x * x}.get(param.operation, x)
    divisor = max(1, math.prod(x.shape[first:])) if param.operation == param.MEAN else 1
    return ops.reduce_sum(terms, range(first, x.ndim)) * (param.coeff / divisor)


def _broadcast_axes(
    layer: CompiledLayer, block: str, x: Value, given: Value | None
) -> tuple[int, Shape]:
    """Return the first axis of x that a gain or bias spans, and its shape, which `given` has."""
    param = getattr(layer.spec, block)
    if (param.num_axes if given is None else given.ndim) == 0:
        return 0, ()
    axis = layer.axis(param.axis, x.shape, block, "axis")
    if given is None:
        return axis, x.shape[axis:][: layer.span(axis, x.shape, block)]
    if given.shape != x.shape[axis:][: given.ndim]:
        raise layer.bad_bottom(
            1,
            given.shape,
            f"a second bottom that matches {describe_shape(x.shape)} from axis {axis} on",
            help=f"`axis` in `{block}` says where the second bottom's first axis lines up",
        )
    return axis, given.shape
