"""Starting values for params."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from google.protobuf.message import Message

from netrun import seeds
from netrun.blob import describe_shape
from netrun.cell import Cell, Shape
from netrun.errors import did_you_mean
from netrun.layers.base import BaseLayer
from netrun.proto import caffe_pb2

if TYPE_CHECKING:
    from numpy.random import Generator as Random

Settings = caffe_pb2.FillerParameter


def _constant(param: Settings, shape: Shape, random: Random) -> np.ndarray:
    return np.array(param.value)


def _uniform(param: Settings, shape: Shape, random: Random) -> np.ndarray:
    return param.min + (param.max - param.min) * random.random(shape, np.float32)


def _gaussian(param: Settings, shape: Shape, random: Random) -> np.ndarray:
    values = param.mean + param.std * random.standard_normal(shape, np.float32)
    if param.sparse >= 0:
        values *= random.random(shape, np.float32) < param.sparse / shape[0]
    return values


def _positive_unitball(param: Settings, shape: Shape, random: Random) -> np.ndarray:
    values = random.random(shape, np.float32)
    values /= values.sum(tuple(range(1, len(shape))), keepdims=True)
    return values


def _xavier(param: Settings, shape: Shape, random: Random) -> np.ndarray:
    return math.sqrt(3 / _fan(param, shape)) * (2 * random.random(shape, np.float32) - 1)


def _msra(param: Settings, shape: Shape, random: Random) -> np.ndarray:
    return math.sqrt(2 / _fan(param, shape)) * random.standard_normal(shape, np.float32)


def _bilinear(param: Settings, shape: Shape, random: Random) -> np.ndarray:
    size = shape[-1]
    ramp = 1 - abs(np.arange(size) - (size - 1) / 2) / math.ceil(size / 2)
    return np.outer(ramp, ramp)


def _fan(param: Settings, shape: Shape) -> float:
    fan_in, fan_out = (math.prod(shape) / size for size in (*shape, 1, 1)[:2])
    fans = {param.FAN_IN: fan_in, param.FAN_OUT: fan_out, param.AVERAGE: (fan_in + fan_out) / 2}
    return fans[param.variance_norm]


FILLERS: dict[str, Callable[[Settings, Shape, Random], np.ndarray]] = {
    "constant": _constant,
    "uniform": _uniform,
    "gaussian": _gaussian,
    "positive_unitball": _positive_unitball,
    "xavier": _xavier,
    "msra": _msra,
    "bilinear": _bilinear,
}


def filler_or(param: Message, name: str, **default: Any) -> Settings:
    """Return the filler `name` of a layer's settings or, if it is absent, the `default` one."""
    filler: Settings = getattr(param, name)
    return filler if param.HasField(name) else Settings(**default)


class Filler:
    """A checked `FillerParameter` (the field `at` of `layer`), with a random stream of its own."""

    def __init__(
        self, layer: BaseLayer, param: Settings, shape: Shape, at: Sequence[str | int]
    ) -> None:
        if param.type not in FILLERS:
            hint = did_you_mean(param.type, FILLERS) or f"the fillers are {', '.join(FILLERS)}"
            raise layer.error(f"has the unknown filler `{param.type}`", *at, "type", help=hint)
        if param.sparse != -1 and (param.type != "gaussian" or param.sparse < 0 or not shape):
            raise layer.error(
                "cannot use `sparse` here",
                *at,
                "sparse",
                help="it is a count, for the gaussian filler and a blob with at least one axis",
            )
        if param.type == "uniform" and param.min > param.max:
            raise layer.error("has a filler whose `min` is above its `max`", *at, "min")
        if param.type == "bilinear" and (len(shape) != 4 or shape[2] != shape[3]):
            raise layer.error(
                f"cannot fill the shape {describe_shape(shape)} bilinearly",
                *at,
                "type",
                label="this needs four axes and a square kernel",
            )
        self._param, self.random = param, seeds.new_generator()

    def fill(self, array: np.ndarray) -> None:
        if array.size:
            array[...] = FILLERS[self._param.type](self._param, array.shape, self.random)

    def pay(self, cells: Sequence[Cell]) -> None:
        for cell in cells:
            self.fill(cell.overwrite())
