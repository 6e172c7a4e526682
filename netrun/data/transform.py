"""Caffe's `transform_param`."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from netrun.blob import describe_shape
from netrun.data.settings import reported_at
from netrun.errors import NetrunError
from netrun.formats.diagnostics import Place
from netrun.formats.weights import array_from_blob, read_binary
from netrun.proto import caffe_pb2


class Transform:
    """Crops images, subtracts the mean, scales and mirrors them, in that order.

    A crop is random in TRAIN and centred in TEST. Mirroring is random in both, as in Caffe.
    """

    def __init__(self, param: caffe_pb2.TransformationParameter, place: Place, phase: int) -> None:
        self._place = place
        self._crop_size, self._mirror, self._scale = param.crop_size, param.mirror, param.scale
        self._random_crop = bool(param.crop_size) and phase == caffe_pb2.TRAIN
        self._mean = read_mean(param, place)
        self._mean_file = param.mean_file

    def shape_after(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[0], self._crop_size, self._crop_size) if self._crop_size else shape

    def objection(self, shape: tuple[int, ...], what: str) -> NetrunError | None:
        """Return the error, if any, for the image `what` that has this shape."""
        channels, height, width = shape
        if self._crop_size > min(height, width):
            return self._place.at("crop_size").error(
                f"`crop_size` {self._crop_size} does not fit in {what}, which is {height}x{width}"
            )
        if self._mean is not None and self._mean_file and self._mean.shape != shape:
            return self._place.at("mean_file").error(
                f"the mean in `{self._mean_file}` is {describe_shape(self._mean.shape)}, "
                f"but {what} is {describe_shape(shape)}",
                help="a mean file has the size of the images before they are cropped",
            )
        if self._mean is not None and len(self._mean) not in (1, channels):
            return self._place.at("mean_value").error(
                f"there are {len(self._mean)} of `mean_value` for {channels}-channel images",
                help="give one value, or one for each channel",
            )
        return None

    def apply(self, images: np.ndarray | list[np.ndarray], seed: tuple[int, ...]) -> np.ndarray:
        """Return the transformed images as one float32 array. `seed` decides the choices."""
        out = np.empty((len(images), *self.shape_after(images[0].shape)), np.float32)
        # For each image, numbers in [0, 1) that choose the row, the column and the mirroring.
        draws = np.empty((len(images), 3))
        if self._random_crop or self._mirror:
            np.random.default_rng(seed).random(out=draws)
        if isinstance(images, np.ndarray):
            self._apply_to_stack(images, draws, out)
        else:
            for image, image_draws, image_out in zip(images, draws, out, strict=True):
                self._apply_to_one(image, image_draws, image_out)
        return out

    def _apply_to_one(self, image: np.ndarray, draws: np.ndarray, out: np.ndarray) -> None:
        mean = self._mean
        if size := self._crop_size:
            row, column = self._crop_corners(image.shape, draws)
            window = np.s_[:, row : row + size, column : column + size]
            image = image[window]
            mean = mean[window] if mean is not None and self._mean_file else mean
        if self._mirror and draws[2] < 0.5:
            image, mean = image[..., ::-1], None if mean is None else mean[..., ::-1]
        self._normalize(image, mean, out)

    def _apply_to_stack(self, images: np.ndarray, draws: np.ndarray, out: np.ndarray) -> None:
        mean = self._mean
        if self._crop_size:
            rows, columns = self._crop_corners(images.shape, draws).T

            def crop(stack: np.ndarray) -> np.ndarray:
                windows = sliding_window_view(stack, out.shape[2:], axis=(2, 3))
                return windows[np.arange(len(stack)), :, rows, columns]

            if mean is not None and self._mean_file:
                mean = crop(np.broadcast_to(mean, images.shape))
            images = crop(images)
        self._normalize(images, mean, out)
        if self._mirror:
            mirrored = draws[:, 2] < 0.5
            out[mirrored] = out[mirrored, :, :, ::-1]

    def _crop_corners(self, shape: tuple[int, ...], draws: np.ndarray) -> np.ndarray:
        """Return the first row and column of the crop, for each row of `draws`."""
        slack = np.subtract(shape[-2:], self._crop_size)
        if self._random_crop:
            return np.asarray(draws[..., :2] * (slack + 1), int)
        return np.broadcast_to(slack // 2, (*draws.shape[:-1], 2))

    def _normalize(self, images: np.ndarray, mean: np.ndarray | None, out: np.ndarray) -> None:
        out[...] = images
        if mean is not None:
            out -= mean
        if self._scale != 1:
            out *= self._scale


def read_mean(param: caffe_pb2.TransformationParameter, place: Place) -> np.ndarray | None:
    """Return the mean image as (channels, height, width), or the mean values as (count, 1, 1)."""
    if not param.HasField("mean_file"):
        values = np.array(param.mean_value, np.float32)
        return values.reshape(-1, 1, 1) if values.size else None
    if param.mean_value:
        raise place.at("mean_value").error(
            "`mean_value` and `mean_file` exclude each other", help="remove one"
        )
    place = place.at("mean_file")
    path = place.find(param.mean_file, "mean file")
    with reported_at(place):
        mean = array_from_blob(read_binary(path, caffe_pb2.BlobProto))
    if mean.ndim < 3 or mean.shape[:-3] not in ((), (1,)):
        raise place.error(f"`{path}` is not one image: its shape is {describe_shape(mean.shape)}")
    return mean.reshape(mean.shape[-3:])
