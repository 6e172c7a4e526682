"""Layers that bring data into a net."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from netrun import data, seeds
from netrun.blob import Blob, shape_problem
from netrun.layers.base import MANY, HostLayer
from netrun.layers.registry import register_layer


@register_layer("Input", bottoms=(0, 0), tops=(1, MANY))
class Input(HostLayer):
    """Blobs that the script fills. It gives one shape for all tops, one for each, or none."""

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        shapes = [tuple(shape.dim) for shape in self.spec.input_param.shape]
        if len(shapes) not in (0, 1, len(top)):
            raise self.error(f"has {len(shapes)} shapes for {len(top)} tops", "input_param")
        for number, shape in enumerate(shapes):
            if (problem := shape_problem(shape)) is not None:
                raise self.error(f"cannot make its top: {problem}", "input_param", "shape", number)
        for blob, shape in zip(top, shapes * len(top), strict=False):
            blob.reshape(*shape)


class FeedLayer(HostLayer):
    """A layer whose tops are the next batch of a feed."""

    bottom_count = (0, 0)
    feed: data.Feed

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        for blob, shape in zip(top, self.feed.shapes(), strict=True):
            blob.reshape(*shape)

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.feed.fill([blob.data_cell.overwrite() for blob in top])

    def progress(self) -> Mapping[str, Any]:
        return self.feed.bookmark._asdict()

    def resume(self, progress: Mapping[str, Any]) -> None:
        self.feed.go_to(data.Bookmark(**{name: int(x) for name, x in progress.items()}))


@register_layer("Data", tops=(1, 2))
class Data(FeedLayer):
    """Images, and perhaps their labels, from LMDB, LevelDB or IDX files."""

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.feed = data.open_data(self.spec, self.place, self.spec.phase, seeds.new_generator())


@register_layer("ImageData", tops=(2, 2))
class ImageData(FeedLayer):
    """Image files, decoded to BGR or grey, and their labels, from a list."""

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        rng = seeds.new_generator()
        self.feed = data.open_image_data(self.spec, self.place, self.spec.phase, rng)


@register_layer("WindowData", tops=(2, 2))
class WindowData(FeedLayer):
    """Random boxes of images, warped to a square, and their classes, as R-CNN trains on."""

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.feed = data.open_windows(self.spec, self.place, seeds.new_generator())


@register_layer("HDF5Data", tops=(1, MANY))
class HDF5Data(FeedLayer):
    """Rows of the datasets that are named like the tops, from a list of HDF5 files."""

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.feed = data.open_hdf5(self.spec, self.place, seeds.new_generator())
