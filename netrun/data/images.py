"""The Data layer's feed: images with a label each, read from IDX files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from netrun.data.cursor import Cursor
from netrun.data.feed import Feed
from netrun.data.settings import check_source_and_batch_size, find_either, reported_at
from netrun.data.transform import Transform
from netrun.formats.diagnostics import Place
from netrun.formats.idx import read_idx
from netrun.proto import caffe_pb2

_SWAP_HELP = "`source` names the images and `label_source` the labels; are they swapped?"


class ImageFeed(Feed):
    """Serves (N, C, H, W) images from memory, where they keep their file's element type."""

    def __init__(
        self,
        images: np.ndarray,
        labels: np.ndarray | None,
        transform: Transform,
        cursor: Cursor,
        batch_size: int,
    ) -> None:
        super().__init__(cursor, batch_size)
        self._images = images
        self._labels = labels
        self._transform = transform

    def record_shapes(self) -> list[tuple[int, ...]]:
        return [self._transform.shape] if self._labels is None else [self._transform.shape, ()]

    def read(self, records: np.ndarray, arrays: Sequence[np.ndarray]) -> None:
        self._transform.apply(self._images.take(records, axis=0), arrays[0])
        if self._labels is not None:
            arrays[1][...] = self._labels[records]


def open_data(
    layer: caffe_pb2.LayerParameter, place: Place, phase: int, rng: np.random.Generator
) -> Feed:
    """Return the feed of the Data layer at `place`, with its files read and checked."""
    _check_settings(layer, place)
    param = layer.data_param
    images = _read_images(param.source, place.at("data_param", "source"))
    labels = None
    if len(layer.top) == 2:
        labels = _read_labels(param, len(images), place.at("data_param", "label_source"))
    transform = Transform(layer, place, images.shape[1:], phase, rng)
    cursor = Cursor([len(images)], rng, shuffle=param.shuffle)
    return ImageFeed(images, labels, transform, cursor, param.batch_size)


def _check_settings(layer: caffe_pb2.LayerParameter, place: Place) -> None:
    param = layer.data_param
    if len(layer.top) not in (1, 2):
        raise place.error(
            f"a Data layer has 1 or 2 tops, not {len(layer.top)}",
            help="the first top is the images and the second their labels",
        )
    check_source_and_batch_size(param, place.at("data_param"))
    if param.backend != caffe_pb2.DataParameter.IDX:
        backend = caffe_pb2.DataParameter.DB.Name(param.backend)
        which = "backend" if param.HasField("backend") else "default backend"
        raise place.at("data_param", "backend").error(
            f"the Data layer's {which} {backend} is not supported yet",
            help="read IDX files with `backend: IDX`, or HDF5 files with an HDF5Data layer",
        )
    if len(layer.top) == 2 and not param.label_source:
        raise place.at("data_param", "label_source").error(
            f"the top `{layer.top[1]}` needs a `label_source`",
            help=f"name the IDX file that holds the labels for `{param.source}`",
        )


def _read_images(name: str, place: Place) -> np.ndarray:
    path, images = _find_and_read(name, "image file", place)
    match images.shape:
        case (count, features):
            return images.reshape(count, features, 1, 1)
        case (count, height, width):
            return images.reshape(count, 1, height, width)
        case (_, _, _, _):
            return images
    raise place.error(
        f"`{path}` does not hold images: its shape is {images.shape}",
        help=_SWAP_HELP if images.ndim == 1 else "store them as (N, H, W) or (N, C, H, W)",
    )


def _read_labels(param: caffe_pb2.DataParameter, image_count: int, place: Place) -> np.ndarray:
    path, labels = _find_and_read(param.label_source, "label file", place)
    if labels.size != len(labels):
        raise place.error(
            f"`{path}` does not hold one label for each image: its shape is {labels.shape}"
        )
    if len(labels) != image_count:
        raise place.error(
            f"`{path}` has {len(labels):,} labels, but `{param.source}` has {image_count:,} images",
            help="take both files from the same split of the same data set",
        )
    return labels.ravel()


def _find_and_read(name: str, what: str, place: Place) -> tuple[Path, np.ndarray]:
    other_name = name.removesuffix(".gz") if name.endswith(".gz") else f"{name}.gz"
    path = find_either(name, other_name, what, place)
    with reported_at(place):
        return path, read_idx(path)
