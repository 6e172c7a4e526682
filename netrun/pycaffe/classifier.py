"""Nets that take whole images."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from netrun.errors import NetrunError
from netrun.net.net import Net, PathLike
from netrun.proto.caffe_pb2 import TEST
from netrun.pycaffe import images
from netrun.pycaffe.transformer import Transformer


class NetOnImages(Net):
    """A trained net, and the `transformer` for its first input."""

    def __init__(
        self,
        model_file: PathLike,
        pretrained_file: PathLike,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ) -> None:
        super().__init__(model_file, TEST, weights=pretrained_file)
        if not self.inputs or len(self.blobs[self.inputs[0]].shape) != 4:
            raise NetrunError(
                f"`{os.fsdecode(model_file)}` has no input of the shape N x C x H x W",
                help="use the deploy net, which has an Input layer in place of its data layers",
            )
        name = self.inputs[0]
        self.transformer = Transformer({name: self.blobs[name].shape})
        self.transformer.set_transpose(name, (2, 0, 1))
        if mean is not None:
            self.transformer.set_mean(name, mean)
        if input_scale is not None:
            self.transformer.set_input_scale(name, input_scale)
        if raw_scale is not None:
            self.transformer.set_raw_scale(name, raw_scale)
        if channel_swap is not None:
            self.transformer.set_channel_swap(name, channel_swap)

    def _score(self, crops: Iterable[np.ndarray]) -> np.ndarray:
        """Return the first output for each crop."""
        name = self.inputs[0]
        rows = np.array([self.transformer.preprocess(name, crop) for crop in crops])
        return self.forward_all(None, **{name: rows})[self.outputs[0]]


class Classifier(NetOnImages):
    """Classifies images after resizing them to `image_dims` and cropping them to the input."""

    def __init__(
        self,
        model_file: PathLike,
        pretrained_file: PathLike,
        image_dims: Sequence[int] | None = None,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ) -> None:
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.crop_dims = np.array(self.blobs[self.inputs[0]].shape[2:])
        self.image_dims = self.crop_dims if image_dims is None else image_dims

    def predict(self, inputs: Iterable[ArrayLike], oversample: bool = True) -> np.ndarray:
        """Return the first output for each image: the mean over ten crops, or the centre's."""
        dims = list(self.crop_dims)
        resized = [
            np.atleast_3d(images.resize_image(image, list(self.image_dims))) for image in inputs
        ]
        if not oversample:
            return self._score(images.center_crop(image, dims) for image in resized)
        scores = self._score(images.oversample(resized, dims))
        return np.asarray(scores.reshape(len(resized), 10, -1).mean(1))
