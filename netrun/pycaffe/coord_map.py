"""How positions in one top of a NetSpec relate to those in another, as FCNs need for cropping.

A map is `(axis, a, b)`: on the axes after `axis`, position x before is position a x + b after.
"""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from netrun.errors import NetrunError
from netrun.pycaffe.net_spec import Function, Top, layers

Map = tuple[int | None, Any, Any]

IDENTITY: Map = (None, 1, 0)

PASS_THROUGH_LAYERS = [
    *("AbsVal", "BNLL", "Clip", "ELU", "Exp", "Log", "Power", "PReLU", "ReLU", "Sigmoid", "Swish"),
    *("TanH", "Threshold", "BatchNorm", "Bias", "Dropout", "Eltwise", "LRN", "MVN", "Scale"),
    "Split",
]
"""The types that move nothing. Scripts append their own."""


class UndefinedMapException(NetrunError, RuntimeError):
    """Positions cannot be followed through a layer, or from one top to another."""


class AxisMismatchException(NetrunError):
    """Two layers disagree on which axes are spatial."""


class ImpossibleCrop(NetrunError, AssertionError):
    """pycaffe asserts here."""


def conv_params(fn: Function) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """Return the channel axis, the stride, the extent of the dilated kernel and the padding."""
    given = _settings(fn, "convolution_param", "pooling_param")

    def sizes(name: str, stem: str, default: int) -> np.ndarray:
        pair = [f"{stem}_h", f"{stem}_w"]
        if given.keys().isdisjoint(pair):
            return np.array(given.get(name, default), ndmin=1)
        return np.array([given.get(side, default) for side in pair])

    kernel = sizes("kernel_size", "kernel", 0)
    if not kernel.all():
        raise UndefinedMapException(f"a {fn.type_name} layer has no kernel size")
    extent = (kernel - 1) * sizes("dilation", "dilation", 1) + 1
    return given.get("axis", 1), sizes("stride", "stride", 1), extent, sizes("pad", "pad", 0)


def crop_params(fn: Function) -> tuple[int, np.ndarray]:
    """Return the first axis that a Crop layer cuts, and its offsets."""
    given = _settings(fn, "crop_param")
    return given.get("axis", 2), np.array(given.get("offset", 0), ndmin=1)


def coord_map(fn: Function) -> Map:
    """Return the map from a layer's bottom to its top."""
    if fn.type_name in PASS_THROUGH_LAYERS:
        return IDENTITY
    if fn.type_name == "Crop":
        axis, offset = crop_params(fn)
        return axis - 1, 1, -offset
    if fn.type_name not in ("Convolution", "Deconvolution", "Im2col", "Pooling"):
        raise UndefinedMapException(f"positions cannot be followed through a {fn.type_name} layer")
    axis, stride, extent, pad = conv_params(fn)
    # Where the centre of the first window lies.
    centre = (extent - 1) / 2 - pad
    if fn.type_name == "Deconvolution":
        return axis, stride, centre
    return axis, 1 / stride, -centre / stride


def compose(base_map: Map, next_map: Map) -> Map:
    """Return the map that applies `next_map` first, and then `base_map`."""
    (axis, a, b), (next_axis, next_a, next_b) = base_map, next_map
    if None not in (axis, next_axis) and axis != next_axis:
        raise AxisMismatchException(f"the channels are both axis {axis} and axis {next_axis}")
    return next_axis if axis is None else axis, a * next_a, a * next_b + b


def inverse(coord_map: Map) -> Map:
    axis, a, b = coord_map
    return axis, 1 / a, -b / a


def coord_map_from_to(top_from: Top, top_to: Top) -> Map:
    """Return the map between two tops, by way of the nearest top that both come from."""
    towards_from = _maps_from_ancestors(top_from)
    for ancestor, towards_to in _maps_from_ancestors(top_to).items():
        if ancestor in towards_from:
            return compose(towards_to, inverse(towards_from[ancestor]))
    raise UndefinedMapException("no chain of spatial layers connects the two tops")


def crop(top_from: Top, top_to: Top) -> Any:
    """Return a Crop layer that cuts `top_from` so that it lines up with `top_to`."""
    axis, a, b = coord_map_from_to(top_from, top_to)
    offset = np.round(-np.array(b, ndmin=1))
    if not np.allclose(a, 1):
        raise ImpossibleCrop(f"cannot crop: the tops differ in scale by {a}")
    if not np.allclose(offset, -b) or (offset < 0).any():
        raise ImpossibleCrop(
            f"cannot crop at the offset {-b}", help="pad an earlier layer to make it whole and >= 0"
        )
    settings = {"axis": 2 if axis is None else axis + 1, "offset": offset.astype(int).tolist()}
    return layers.Crop(top_from, top_to, crop_param=settings)


def _maps_from_ancestors(top: Top) -> dict[Top, Map]:
    """Return the map to `top` from each top that it can be traced to, the nearest first."""
    maps, pending = {top: IDENTITY}, deque([top])
    while pending:
        later = pending.popleft()
        try:
            step = coord_map(later.fn)
        except UndefinedMapException:
            continue
        # A Crop takes nothing but a shape from its second bottom.
        for earlier in later.fn.inputs[: 1 if later.fn.type_name == "Crop" else None]:
            if earlier not in maps:
                maps[earlier] = compose(maps[later], step)
                pending.append(earlier)
    return maps


def _settings(fn: Function, *blocks: str) -> dict[str, Any]:
    """Return a layer's settings, whether they were given bare or inside one of these blocks."""
    return fn.params | {k: v for block in blocks for k, v in fn.params.get(block, {}).items()}
