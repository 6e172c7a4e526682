"""The forks' layers that bring values to a common scale."""

from __future__ import annotations

from typing import NamedTuple

from netrun import compiler as ops
from netrun.compiler import Value
from netrun.layers.arithmetic import lined_up
from netrun.layers.compiled import CompiledLayer
from netrun.layers.fillers import filler_or
from netrun.layers.normalization import moments, standardized
from netrun.layers.registry import register_layer
from netrun.proto.caffe_pb2 import FillerParameter

BN_FIELDS = {
    "SegNet": {"scale_filler", "shift_filler", "bn_mode"},
    "PSPNet": {"slope_filler", "bias_filler", "momentum", "eps", "frozen", "engine"},
    "ParseNet": {
        *("scale_filler", "shift_filler"),
        *("var_eps", "moving_average", "decay", "across_spatial"),
    },
}


@register_layer("Normalize")
def normalize(layer: CompiledLayer, x: Value) -> Value:
    """y = scale * x / sqrt(sum(x^2) + eps), with a learned scale. From ParseNet and SSD."""
    param, at = layer.spec.norm_param, ("norm_param", "scale_filler")
    _check_channels(layer, x)
    shape = () if param.channel_shared else x.shape[1:2]
    scale = layer.weights(shape, filler_or(param, "scale_filler", value=1), *at)
    squares = ops.reduce_sum(x * x, range(1, x.ndim) if param.across_spatial else 1, keepdims=True)
    return x * (1 / ops.sqrt(squares + param.eps)) * lined_up(scale, 1, x)


class Dialect(NamedTuple):
    """What a BN layer does, in whichever fork's fields it is said."""

    scale_filler: str
    shift_filler: str
    eps: float
    momentum: float | None
    """The share of the stored statistics that each batch keeps, if any are stored."""
    uses_stored: bool

    @staticmethod
    def of(layer: CompiledLayer) -> Dialect:
        param = layer.spec.bn_param
        given = {field.name for field, _ in param.ListFields()}
        forks = [fork for fork, fields in BN_FIELDS.items() if given <= fields]
        if not forks:
            help = "; ".join(f"{fork} has {', '.join(sorted(f))}" for fork, f in BN_FIELDS.items())
            raise layer.error("mixes the fields of different forks' BN", "bn_param", help=help)
        has_statistics = len(layer.spec.param) > 2 or param.moving_average
        if forks[0] == "PSPNet" or (has_statistics and not given):
            stored = param.frozen or not layer.training
            return Dialect("slope_filler", "bias_filler", param.eps, param.momentum, stored)
        eps = 1e-9 if forks[0] == "SegNet" else param.var_eps
        momentum = 1 - param.decay if has_statistics else None
        stored = param.moving_average and not layer.training
        return Dialect("scale_filler", "shift_filler", eps, momentum, stored)


@register_layer("BN")
def bn(layer: CompiledLayer, x: Value) -> Value:
    """Batch normalisation with a scale and a shift of its own, each of shape (1, C, 1, 1).

    The fields of `bn_param` tell the dialect. SegNet's and ParseNet's have those two params and
    use the batch's statistics. PSPNet's has a running mean and variance too, which TEST uses.
    With no fields it is SegNet's, unless the layer has more than two `param` entries.
    """
    param, dialect = layer.spec.bn_param, Dialect.of(layer)
    _check_channels(layer, x)
    plane = (*x.shape[2:], 1, 1)[:2] if not param.across_spatial else (1, 1)
    over = [0, *range(2, x.ndim)] if param.across_spatial else [0]

    def weights(filler: FillerParameter, *at: str, learned: bool) -> Value:
        return layer.weights((1, x.shape[1], *plane), filler, *at, learned=learned)

    def spread(value: Value) -> Value:
        return value.reshape(*(1 if n in over else size for n, size in enumerate(x.shape)))

    scale, shift = (
        weights(filler_or(param, name, value=start), "bn_param", name, learned=not param.frozen)
        for name, start in ((dialect.scale_filler, 1), (dialect.shift_filler, 0))
    )
    starts = () if dialect.momentum is None else (0, int(param.frozen))
    stored = [weights(FillerParameter(value=start), learned=False) for start in starts]
    if dialect.uses_stored:
        x = (x - spread(stored[0])) * (1 / ops.sqrt(spread(stored[1]) + dialect.eps))
    elif param.bn_mode == param.LEARN and x.size:
        mean, variance = moments(x, over)
        if layer.training and (kept := dialect.momentum) is not None:
            for old, new in zip(stored, (mean, variance), strict=True):
                layer.update(old, kept * old + (1 - kept) * new.reshape(*old.shape))
        x = standardized(x, over, mean, 1 / ops.sqrt(variance + dialect.eps))
    return x * spread(scale) + spread(shift)


def _check_channels(layer: CompiledLayer, x: Value) -> None:
    if not 2 <= x.ndim <= 4:
        raise layer.bad_bottom(0, x.shape, "a bottom of two to four axes, with channels on axis 1")
