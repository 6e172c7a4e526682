"""Turns images into a net's input, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from netrun.blob import describe_shape
from netrun.errors import did_you_mean
from netrun.pycaffe.images import BadArray, resize_image


class Transformer:
    """Preprocessing for each input of a net, given as `{name: (N, C, H, W)}`."""

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, np.ndarray] = {}
        self.input_scale: dict[str, float] = {}

    def preprocess(self, in_: str, data: ArrayLike) -> np.ndarray:
        """Return a new array: resized, transposed, swapped, raw-scaled, less the mean, scaled."""
        dims = self._shape(in_)[2:]
        image = np.array(data, np.float32)
        if len(dims) == 2 and image.shape[:2] != dims:
            image = resize_image(image, dims)
        if (order := self.transpose.get(in_)) is not None:
            image = (np.atleast_3d(image) if len(dims) == 2 else image).transpose(order)
        if (order := self.channel_swap.get(in_)) is not None:
            self._check_channels(in_, image, len(order))
            image = image[list(order)]
        if (scale := self.raw_scale.get(in_)) is not None:
            image *= scale
        if (mean := self.mean.get(in_)) is not None:
            if mean.ndim == 3 and len(mean) > 1:
                self._check_channels(in_, image, len(mean))
            image -= mean
        if (scale := self.input_scale.get(in_)) is not None:
            image *= scale
        return image

    def deprocess(self, in_: str, data: ArrayLike) -> np.ndarray:
        """Undo all of `preprocess` but the resize."""
        axes = len(self._shape(in_)) - 1
        image = np.array(data)
        image = image.astype(np.result_type(image, np.float32), copy=False)
        while image.ndim > axes and len(image) == 1:
            image = image[0]
        if (scale := self.input_scale.get(in_)) is not None:
            image /= scale
        if (mean := self.mean.get(in_)) is not None:
            image += mean
        if (scale := self.raw_scale.get(in_)) is not None:
            image /= scale
        if (order := self.channel_swap.get(in_)) is not None:
            image = image[np.argsort(order)]
        order = self.transpose.get(in_)
        return image.squeeze() if order is None else image.transpose(np.argsort(order))

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        """Set the order of the axes: (2, 0, 1) turns H x W x C into C x H x W."""
        axes = len(self._shape(in_)) - 1
        if len(order) != axes:
            raise BadArray(f"the order {tuple(order)} must name the {axes} axes of one `{in_}`")
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        """Set the order of the channels: (2, 1, 0) turns RGB into BGR."""
        channels = self._shape(in_)[1]
        if len(order) != channels:
            raise BadArray(f"the order {tuple(order)} must name the {channels} channels of `{in_}`")
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        """Set the factor that comes before the mean: 255 for a net trained on bytes."""
        self._shape(in_)
        self.raw_scale[in_] = scale

    def set_mean(self, in_: str, mean: ArrayLike) -> None:
        """Set a mean for each channel, or a C x H x W image, which is resized to fit.

        Its channels are in the net's order, that is, after the swap.
        """
        shape, values = self._shape(in_)[1:], np.asarray(mean)
        if values.ndim == 1:
            values = values.reshape(-1, *(1,) * (len(shape) - 1))
        image = values[None] if values.ndim == len(shape) - 1 else values
        if image.ndim != len(shape) or len(image) not in (1, shape[0]):
            raise BadArray(
                f"a mean of {describe_shape(np.shape(mean))} does not fit `{in_}`, "
                f"which is {describe_shape(shape)}",
                help="give a value for each channel, or an array of channels x height x width",
            )
        if np.ndim(mean) > 1 and len(shape) == 3 and image.shape[1:] != shape[1:]:
            values = resize_image(image.transpose(1, 2, 0), shape[1:]).transpose(2, 0, 1)
        self.mean[in_] = values

    def set_input_scale(self, in_: str, scale: float) -> None:
        """Set the factor that comes after the mean."""
        self._shape(in_)
        self.input_scale[in_] = scale

    def _shape(self, in_: str) -> tuple[int, ...]:
        if in_ not in self.inputs:
            hint = did_you_mean(in_, self.inputs) or f"its inputs are {list(self.inputs)}"
            raise BadArray(f"the Transformer has no input `{in_}`", help=hint)
        return tuple(self.inputs[in_])

    def _check_channels(self, in_: str, image: np.ndarray, channels: int) -> None:
        if len(image) < channels or (in_ not in self.transpose and len(image) != channels):
            raise BadArray(
                f"`{in_}` needs its {channels} channels first, "
                f"but the image is {describe_shape(image.shape)}",
                help=None if in_ in self.transpose else f"call `set_transpose({in_!r}, (2, 0, 1))`",
            )
