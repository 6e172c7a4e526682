"""Convolution over any number of spatial axes."""

from netrun.blob import describe_shape
from netrun.compiler import Value, axes, contract
from netrun.layers.base import MANY
from netrun.layers.compiled import CompiledLayer
from netrun.layers.geometry import Geometry
from netrun.layers.registry import register_layer

BLOCK = "convolution_param"


@register_layer("Convolution", tops=(1, MANY))
def convolution(layer: CompiledLayer, x: Value, *others: Value) -> list[Value]:
    """Cross-correlates each bottom with the same filters, and adds a bias to each plane."""
    param = layer.spec.convolution_param
    axis = layer.axis(param.axis, x.shape, BLOCK, "axis")
    leading, channels, sizes = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    planes, groups = layer.positive(BLOCK, "num_output"), layer.positive(BLOCK, "group")
    _check_pairs(layer, x, others)
    if channels % groups or planes % groups:
        raise layer.error(
            f"cannot split {channels} input and {planes} output channels into {groups} groups",
            BLOCK,
            "group",
        )
    window = Geometry.read(layer, BLOCK, len(sizes))
    counts = window.counts(sizes)
    if min(counts, default=1) < 1:
        raise window.too_large(layer, BLOCK, sizes)

    depth, width = channels // groups, planes // groups
    w = layer.weights((planes, depth, *window.kernel), param.weight_filler, BLOCK, "weight_filler")
    loops = axes(*leading, groups, width, depth, *counts, *window.kernel)
    batch, (g, k, c) = loops[:axis], loops[axis : axis + 3]
    places, taps = loops[axis + 3 :][: len(sizes)], loops[axis + 3 + len(sizes) :]
    pixel = window.position(places, taps)
    tops = [
        contract(
            bottom.at(*batch, g * depth + c, *pixel),
            w.at(g * width + k, c, *taps),
            out=(*batch, g * width + k, *places),
            shape=(*leading, planes, *counts),
        )
        for bottom in (x, *others)
    ]
    if not param.bias_term:
        return tops
    bias = layer.weights((planes,), param.bias_filler, BLOCK, "bias_filler")
    return [y + bias.reshape(planes, *[1] * len(sizes)) for y in tops]


def _check_pairs(layer: CompiledLayer, x: Value, others: tuple[Value, ...]) -> None:
    if len(layer.spec.top) != len(layer.spec.bottom):
        raise layer.error("needs one top for each bottom", "top", 0)
    for number, other in enumerate(others, 1):
        if other.shape != x.shape:
            raise layer.error(
                "needs bottoms of one shape",
                "bottom",
                number,
                label=f"{describe_shape(other.shape)}, but the first is {describe_shape(x.shape)}",
            )
