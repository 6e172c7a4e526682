"""The forks' layers that put elements in another order."""

from netrun import compiler as ops
from netrun.compiler import Value
from netrun.layers.compiled import CompiledLayer
from netrun.layers.registry import register_layer


@register_layer("Permute")
def permute(layer: CompiledLayer, x: Value) -> Value:
    """Puts the axes in another order: axis i of the top is axis `order[i]` of the bottom."""
    order = list(layer.spec.permute_param.order)
    for number, axis in enumerate(order):
        at = ("permute_param", "order", number)
        if layer.axis(axis, x.shape, *at) in order[:number]:
            raise layer.error(f"has axis {axis} twice in its `order`", *at)
    return ops.transpose(x, [*order, *(axis for axis in range(x.ndim) if axis not in order)])


@register_layer("ShuffleChannel")
def shuffle_channel(layer: CompiledLayer, x: Value) -> Value:
    """Cuts the channels into `group` runs, and takes one from each in turn. From ShuffleNet."""
    groups = layer.positive("shuffle_channel_param", "group")
    if x.ndim < 2 or x.shape[1] % groups:
        raise layer.bad_bottom(0, x.shape, f"channels that split into {groups} groups")
    runs = x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    return ops.transpose(runs, [0, 2, 1, *range(3, runs.ndim)]).reshape(*x.shape)
