"""The Data layer's own backend: images and labels in IDX files."""

from pathlib import Path

import numpy as np

from netrun.data.settings import find_either, reported_at
from netrun.data.sources import ArraySource
from netrun.errors import NetrunError
from netrun.formats.diagnostics import Place
from netrun.formats.idx import read_idx
from netrun.proto import caffe_pb2

_SWAP_HELP = "`source` names the images and `label_source` the labels; are they swapped?"


def open_idx(layer: caffe_pb2.LayerParameter, place: Place) -> ArraySource:
    """Read and check the files of the Data layer at `place`."""
    param, label_place = layer.data_param, place.at("data_param", "label_source")
    labelled = len(layer.top) == 2
    if labelled and not param.label_source:
        raise label_place.error(
            f"the top `{layer.top[1]}` needs a `label_source`",
            help=f"name the IDX file that holds the labels for `{param.source}`",
        )
    images = _read_images(param.source, place.at("data_param", "source"))
    labels = _read_labels(param, len(images), label_place) if labelled else np.zeros(len(images))
    return ArraySource(images, labels)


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
    try:
        path = find_either(name, other_name, what, place)
    except NetrunError as error:
        from netrun.data.downloads import how_to_fetch

        error.help = how_to_fetch(Path(name).parent) or error.help
        raise
    with reported_at(place):
        return path, read_idx(path)
