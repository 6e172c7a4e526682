"""Data layers that read no file."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from netrun.blob import Blob, describe_shape, shape_problem
from netrun.layers.base import MANY, HostLayer
from netrun.layers.fillers import Filler
from netrun.layers.registry import register_layer
from netrun.proto import caffe_pb2

T = TypeVar("T")

_LEGACY_AXES = ("num", "channels", "height", "width")


@register_layer("DummyData", bottoms=(0, 0), tops=(1, MANY))
class DummyData(HostLayer):
    """Blobs from fillers. A constant is filled in once, and any other on each forward pass."""

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        given = self.spec.dummy_data_param.data_filler or [caffe_pb2.FillerParameter()]
        fillers = self._for_each_top("data_filler", list(enumerate(given)))
        self._refills: list[tuple[Blob, Filler]] = []
        for blob, shape, (number, settings) in zip(top, self._shapes(), fillers, strict=True):
            if (problem := shape_problem(shape)) is not None:
                raise self.error(f"cannot make its top: {problem}", "dummy_data_param")
            blob.reshape(*shape)
            filler = Filler(self, settings, shape, ("dummy_data_param", "data_filler", number))
            if settings.type == "constant":
                filler.fill(blob.data_cell.overwrite())
            else:
                self._refills.append((blob, filler))

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        for blob, filler in self._refills:
            filler.fill(blob.data_cell.overwrite())

    def progress(self) -> Mapping[str, Any]:
        streams = (filler.random.bit_generator for _, filler in self._refills)
        return {f"random{n}": json.dumps(stream.state) for n, stream in enumerate(streams)}

    def resume(self, progress: Mapping[str, Any]) -> None:
        for n, (_, filler) in enumerate(self._refills):
            filler.random.bit_generator.state = json.loads(str(progress[f"random{n}"]))

    def _shapes(self) -> list[tuple[int, ...]]:
        param = self.spec.dummy_data_param
        if not any(getattr(param, axis) for axis in _LEGACY_AXES):
            return self._for_each_top("shape", [tuple(shape.dim) for shape in param.shape])
        if param.shape:
            message = "has both `shape` and the old `num`, `channels`, `height` and `width`"
            raise self.error(message, "dummy_data_param", "shape")
        sizes = [self._for_each_top(axis, list(getattr(param, axis))) for axis in _LEGACY_AXES]
        return list(zip(*sizes, strict=True))

    def _for_each_top(self, name: str, values: list[T]) -> list[T]:
        tops = len(self.spec.top)
        if len(values) not in (1, tops):
            raise self.error(
                f"gives `{name}` {len(values)} times for {tops} top{'s' * (tops != 1)}",
                "dummy_data_param",
                name,
                help="give it once, or once for each top",
            )
        return values * (tops // len(values))


@register_layer("MemoryData", bottoms=(0, 0), tops=(2, 2))
class MemoryData(HostLayer):
    """Batches of the images and labels that the script gives to `net.set_input_arrays`."""

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        names = ("batch_size", "channels", "height", "width")
        self._shape = tuple(self.positive("memory_data_param", name) for name in names)
        if (problem := shape_problem(self._shape)) is not None:
            raise self.error(f"cannot make its top: {problem}", "memory_data_param")
        top[0].reshape(*self._shape)
        top[1].reshape(self._shape[0])
        self._arrays: tuple[np.ndarray, np.ndarray] | None = None
        self._batches = 0
        if self.spec.HasField("transform_param"):
            self.place.at("transform_param").warn("a MemoryData layer does not transform its data")

    def set_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        """Serve these from their start. They are not copied, so later changes to them show."""
        data, labels = np.asarray(data), np.asarray(labels)
        batch_size, *image_shape = self._shape
        if data.dtype.kind not in "biuf" or labels.dtype.kind not in "biuf":
            raise self.error(f"needs arrays of numbers, not of {data.dtype} and {labels.dtype}")
        if data.shape[1:] != tuple(image_shape):
            raise self.error(
                f"needs data of the shape Nx{describe_shape(tuple(image_shape))}, "
                f"not {describe_shape(data.shape)}",
                "memory_data_param",
            )
        if labels.shape[:1] != (len(data),) or labels.size != len(data):
            raise self.error(
                f"needs one label for each of the {len(data)} images, "
                f"not an array of the shape {describe_shape(labels.shape)}"
            )
        if len(data) % batch_size or not len(data):
            raise self.error(
                f"needs whole batches of {batch_size}, not {len(data)} images",
                "memory_data_param",
                "batch_size",
            )
        self._arrays, self._batches = (data, labels), 0

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        if self._arrays is None:
            raise self.error("has no data yet", help="call `net.set_input_arrays(data, labels)`")
        batch_size = self._shape[0]
        batches = len(self._arrays[0]) // batch_size
        # Ranks change places each epoch, so nothing is skipped if each has arrays of its own.
        turn = (self.rank + self._batches // math.lcm(batches, self.ranks)) % self.ranks
        start = (self._batches + turn) % batches * batch_size
        # As in Caffe, the labels gain their three axes of 1 on the first pass.
        shapes = (self._shape, (batch_size, 1, 1, 1))
        for blob, array, shape in zip(top, self._arrays, shapes, strict=True):
            blob.reshape(*shape)
            blob.data_cell.overwrite()[...] = array[start : start + batch_size].reshape(shape)
        self._batches += self.ranks

    def progress(self) -> Mapping[str, Any]:
        return {"batches": self._batches}

    def resume(self, progress: Mapping[str, Any]) -> None:
        self._batches = int(progress["batches"])
