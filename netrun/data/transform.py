"""Caffe's `transform_param`, applied to a whole batch at once."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from netrun.data.settings import reported_at
from netrun.formats.diagnostics import Place
from netrun.formats.weights import array_from_blob, read_binary
from netrun.proto import caffe_pb2

_ALSO_IN_DATA_PARAM = ("scale", "mean_file", "crop_size", "mirror")


class Transform:
    """Crops images, subtracts the mean, scales and mirrors them, in that order.

    A crop is random in TRAIN and centred in TEST. Mirroring is random in both, as in Caffe.
    `shape` is the (channels, height, width) of an image afterwards.
    """

    def __init__(
        self,
        layer: caffe_pb2.LayerParameter,
        place: Place,
        image_shape: tuple[int, ...],
        phase: int,
        rng: np.random.Generator,
    ) -> None:
        param, places = _gather_settings(layer, place)
        channels, height, width = image_shape
        crop = param.crop_size
        if crop > min(height, width):
            raise places["crop_size"].error(
                f"`crop_size` {crop} does not fit in images of {height}x{width}"
            )
        self.shape = (channels, crop or height, crop or width)
        self._param = param
        self._mean_values = _mean_values(param, places["mean_value"], channels)
        self._mean_image = _mean_image(param, places["mean_file"], image_shape)
        self._random_crop = phase == caffe_pb2.TRAIN
        # A stream of its own, so that the batches do not depend on what else draws from `rng`.
        self._rng = np.random.default_rng(rng.integers(2**63))

    def apply(self, images: np.ndarray, out: np.ndarray) -> None:
        """Write the transformed (N, C, H, W) `images` into the float32 array `out`."""
        mean = self._mean_values if self._mean_image is None else self._mean_image
        if self._param.crop_size:
            corners = self._crop_corners(images.shape)
            if self._mean_image is not None:
                mean = self._crop(np.broadcast_to(self._mean_image, images.shape), corners)
            images = self._crop(images, corners)
        out[...] = images
        if mean is not None:
            out -= mean
        if self._param.scale != 1:
            out *= self._param.scale
        if self._param.mirror:
            mirrored = self._rng.random(len(out)) < 0.5
            out[mirrored] = out[mirrored, :, :, ::-1]

    def _crop_corners(self, batch_shape: tuple[int, ...]) -> np.ndarray:
        """Return the first row and column of each image's crop, as (N, 2)."""
        slack = np.subtract(batch_shape[2:], self._param.crop_size)
        if self._random_crop:
            return self._rng.integers(slack + 1, size=(batch_shape[0], 2))
        return np.broadcast_to(slack // 2, (batch_shape[0], 2))

    def _crop(self, images: np.ndarray, corners: np.ndarray) -> np.ndarray:
        windows = sliding_window_view(images, self.shape[1:], axis=(2, 3))
        return windows[np.arange(len(images)), :, corners[:, 0], corners[:, 1]]


def _gather_settings(
    layer: caffe_pb2.LayerParameter, place: Place
) -> tuple[caffe_pb2.TransformationParameter, dict[str, Place]]:
    """Return `transform_param`, completed by its deprecated copies, and where each field is."""
    param = caffe_pb2.TransformationParameter()
    param.CopyFrom(layer.transform_param)
    places = {name: place.at("transform_param", name) for name in param.DESCRIPTOR.fields_by_name}
    present = {field.name for field, _ in param.ListFields()}
    for field, value in layer.data_param.ListFields():
        if field.name in _ALSO_IN_DATA_PARAM and field.name not in present:
            setattr(param, field.name, value)
            places[field.name] = place.at("data_param", field.name)
    return param, places


def _mean_values(
    param: caffe_pb2.TransformationParameter, place: Place, channels: int
) -> np.ndarray | None:
    if not param.mean_value:
        return None
    if param.HasField("mean_file"):
        raise place.error("`mean_value` and `mean_file` exclude each other", help="remove one")
    if len(param.mean_value) not in (1, channels):
        raise place.error(
            f"there are {len(param.mean_value)} of `mean_value` for {channels}-channel images",
            help="give one value, or one for each channel",
        )
    return np.array(param.mean_value, np.float32).reshape(-1, 1, 1)


def _mean_image(
    param: caffe_pb2.TransformationParameter, place: Place, image_shape: tuple[int, ...]
) -> np.ndarray | None:
    if not param.HasField("mean_file"):
        return None
    path = place.find(param.mean_file, "mean file")
    with reported_at(place):
        mean = array_from_blob(read_binary(path, caffe_pb2.BlobProto))
    if mean.shape not in (image_shape, (1, *image_shape)):
        raise place.error(
            f"the mean in `{path}` has the shape {mean.shape}, but the images have {image_shape}",
            help="a mean file has the size of the images before they are cropped",
        )
    return mean.reshape(image_shape)
