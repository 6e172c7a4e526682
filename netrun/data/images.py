"""The feeds of the Data and ImageData layers: images, transformed, with a label each."""

import math
import sys

import numpy as np

from netrun.blob import describe_shape
from netrun.data.cursor import InOrder, Shuffled
from netrun.data.feed import LARGE_BATCH, Batch, Feed, Loader
from netrun.data.idx_source import open_idx
from netrun.data.image_list import ImageFiles, read_image_list
from netrun.data.sets.source import open_source
from netrun.data.settings import (
    PREFETCH,
    check_batch_fits,
    check_source_and_batch_size,
    reported_at,
    warn_of_old_transforms,
)
from netrun.data.sources import DatabaseSource, Images, ImageSource, ListSource, cached_if_small
from netrun.data.transform import Transform
from netrun.errors import NetrunError
from netrun.formats.db import open_database
from netrun.formats.diagnostics import Place
from netrun.formats.image import Channels
from netrun.formats.legacy_layers import TRANSFORM_FIELDS
from netrun.proto import caffe_pb2

_MAX_PREFETCH = 64
_AUTO_FIELDS = ("holdout", "channels", "height", "width", "class_name", "column")


class ImageLoader(Loader):
    """Each batch takes its shape from its first image, as in Caffe."""

    def __init__(self, source: ImageSource, transform: Transform, tops: int, prefetch: int) -> None:
        self.source, self._transform = source, transform
        self._tops, self._prefetch = tops, prefetch
        self._accepted_shapes: set[tuple[int, ...]] = set()
        self._check_shapes([source.first], np.array([0]))
        self.record_size = math.prod(transform.shape_after(source.first.shape))

    def batches_ahead(self, batch_size: int) -> int:
        slow = self.source.decodes or batch_size * self.source.first.size >= LARGE_BATCH
        return self._prefetch if slow else 0

    def load(self, records: np.ndarray, position: int) -> Batch:
        images, labels = self.source.read(records)
        self._check_shapes(images[:1] if isinstance(images, np.ndarray) else images, records)
        transformed = self._transform.apply(images, (self.seed, position))
        return [transformed, np.asarray(labels)][: self._tops]

    def _check_shapes(self, images: Images, records: np.ndarray) -> None:
        describe, shape_after = self.source.describe, self._transform.shape_after
        for number, shape in enumerate(image.shape for image in images):
            if shape not in self._accepted_shapes:
                if error := self._transform.objection(shape, describe(records[number])):
                    raise error
                self._accepted_shapes.add(shape)
            if number and shape_after(shape) != shape_after(images[0].shape):
                raise NetrunError(
                    f"{describe(records[number])} is {describe_shape(shape)}, but the first of "
                    f"its batch, {describe(records[0])}, is {describe_shape(images[0].shape)}",
                    help="resize or crop the images to one size, or set `batch_size: 1`"
                    if shape[0] == len(images[0])
                    else "set `force_color` or `force_gray` in `transform_param`",
                )


def open_data(
    layer: caffe_pb2.LayerParameter, place: Place, phase: int, rng: np.random.Generator
) -> Feed:
    """Return the feed of the Data layer at `place`."""
    param, at = layer.data_param, place.at("data_param")
    check_source_and_batch_size(param, at)
    if param.backend == param.AUTO:
        return _feed(open_source(layer, place, phase), _for_phase(layer, phase), place, phase, rng)
    for field, _ in param.ListFields():
        if field.name in _AUTO_FIELDS:
            raise at.at(field.name).error(f"`{field.name}` needs `backend: AUTO`")
    idx = param.backend == param.IDX
    source = open_idx(layer, place) if idx else _open_database(layer, place)
    return _feed(source, layer, place, phase, rng)


def open_image_data(
    layer: caffe_pb2.LayerParameter, place: Place, phase: int, rng: np.random.Generator
) -> Feed:
    """Return the feed of the ImageData layer at `place`."""
    param, at = layer.image_data_param, place.at("image_data_param")
    check_source_and_batch_size(param, at)
    if bool(param.new_height) != bool(param.new_width):
        raise at.at("new_height" if param.new_height else "new_width").error(
            "`new_height` and `new_width` go together", help="give both or neither"
        )
    check_batch_fits(param.batch_size, 3 * param.new_height * param.new_width, at)
    size = (param.new_height, param.new_width) if param.new_height else None
    path = at.at("source").find(param.source, "image list")
    with reported_at(at.at("source")):
        listed = read_image_list(path)
        files = ImageFiles(param.root_folder, path, listed[0].name, place)
        source = ListSource(listed, files, "color" if param.is_color else "gray", size)
    feed = _feed(cached_if_small(source), layer, place, phase, rng)
    if param.rand_skip:
        feed.cursor.position = int(rng.integers(min(param.rand_skip, len(listed))))
    return feed


def _for_phase(layer: caffe_pb2.LayerParameter, phase: int) -> caffe_pb2.LayerParameter:
    """One AUTO layer may serve both phases, so it neither shuffles nor mirrors in TEST."""
    spec = caffe_pb2.LayerParameter()
    spec.CopyFrom(layer)
    if phase == caffe_pb2.TEST:
        spec.data_param.shuffle = spec.transform_param.mirror = False
    return spec


def _open_database(layer: caffe_pb2.LayerParameter, place: Place) -> ImageSource:
    param, transform = layer.data_param, layer.transform_param
    if transform.force_color and transform.force_gray:
        raise place.at("transform_param", "force_gray").error(
            "`force_color` and `force_gray` exclude each other", help="remove one"
        )
    forced = transform.force_color or transform.force_gray
    channels: Channels = "color" if transform.force_color else "gray" if forced else "stored"
    at = place.at("data_param", "source")
    path = at.find(param.source, "database")
    with reported_at(at):
        source = DatabaseSource(open_database(path, param.DB.Name(param.backend).lower()), channels)
        if forced and not source.decodes:
            place.at("transform_param", f"force_{channels}").warn(
                f"`force_{channels}` has no effect: the images in `{path}` are not encoded"
            )
        return cached_if_small(source)


def _feed(
    source: ImageSource,
    layer: caffe_pb2.LayerParameter,
    place: Place,
    phase: int,
    rng: np.random.Generator,
) -> Feed:
    block = "image_data_param" if layer.type == "ImageData" else "data_param"
    param = getattr(layer, block)
    warn_of_old_transforms(param, place.at(block), TRANSFORM_FIELDS)
    transform = Transform(layer.transform_param, place.at("transform_param"), phase)
    prefetch = min(getattr(param, "prefetch", PREFETCH), _MAX_PREFETCH)
    loader = ImageLoader(source, transform, len(layer.top), prefetch)
    loader.seed = int(rng.integers(2**63))
    check_batch_fits(param.batch_size, loader.record_size, place.at(block))
    cursor = Shuffled([source.count(sys.maxsize)], rng) if param.shuffle else InOrder(source.count)
    return Feed(loader, cursor, param.batch_size)
