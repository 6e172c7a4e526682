"""Images as pycaffe has them: height x width x channels, RGB, from 0 to 1."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import IO

import numpy as np
from numpy.typing import ArrayLike

from netrun.blob import describe_shape
from netrun.errors import NetrunError
from netrun.pycaffe import resampling

# The weights of scikit-image's `rgb2gray`.
_LUMINANCE = (0.2125, 0.7154, 0.0721)


class BadArray(NetrunError, ValueError):
    """An array that does not fit. pycaffe's scripts catch it as a ValueError."""


class UnreadableImage(NetrunError, OSError):
    """pycaffe's scripts catch an IOError to skip such a file."""


def load_image(filename: str | os.PathLike[str] | IO[bytes], color: bool = True) -> np.ndarray:
    """Return an image as float32, with three channels or else one. Alpha is dropped."""
    from PIL import Image

    try:
        with Image.open(filename) as file:
            if file.mode == "F" or file.mode.startswith("I"):
                pixels, white = np.asarray(file), 1 if file.mode == "F" else 65535
            elif file.mode in ("1", "L", "LA"):
                pixels, white = np.asarray(file.convert("L")), 255
            else:
                pixels, white = np.asarray(file.convert("RGBA"))[..., :3], 255
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UnreadableImage(f"cannot read the image `{filename}`: {cause}") from None
    image = np.atleast_3d(np.divide(pixels, white, dtype=np.float32))
    if color and image.shape[2] == 1:
        return np.tile(image, 3)
    if not color and image.shape[2] == 3:
        return np.asarray(image @ np.array(_LUMINANCE)[:, None], np.float32)
    return image


def resize_image(im: ArrayLike, new_dims: Sequence[int], interp_order: int = 1) -> np.ndarray:
    """Return a float32 image of the size `new_dims`, by a spline of order 0 (nearest) to 5.

    As in pycaffe, one or three channels are resized as scikit-image's `resize` does it, and any
    other number as SciPy's `zoom` does.
    """
    image = source = np.asarray(im, np.float32)
    sizes = [int(size) for size in new_dims]
    if len(sizes) == image.ndim == 3 and sizes[2] == image.shape[2]:
        del sizes[2]
    if image.ndim not in (2, 3) or not image.size or len(sizes) != 2 or min(sizes) < 1:
        raise BadArray(
            f"cannot resize an array of {describe_shape(image.shape)} to {tuple(sizes)}",
            help="an image is height x width x channels, and its new size is (height, width)",
        )
    if interp_order not in range(resampling.MAX_ORDER + 1):
        raise BadArray(f"`interp_order` is {interp_order}, not 0 to {resampling.MAX_ORDER}")
    is_picture = image.shape[2:] in ((), (1,), (3,))
    resize = resampling.resize_smoothly if is_picture else resampling.zoom
    for axis, size in enumerate(sizes):
        if size != image.shape[axis]:
            image = resize(image, axis, size, interp_order)
    if is_picture:
        image = np.clip(image, np.fmin.reduce(source, None), np.fmax.reduce(source, None))
    return np.array(image, order="C")


def oversample(images: Sequence[np.ndarray], crop_dims: Sequence[int]) -> np.ndarray:
    """Return ten crops of each image: the four corners and the centre, then those mirrored."""
    crops = []
    for image in images:
        five = [*corner_crops(image, crop_dims), center_crop(image, crop_dims)]
        crops += five + [crop[:, ::-1] for crop in five]
    return np.array(crops, np.float32)


def corner_crops(image: np.ndarray, dims: Sequence[int]) -> list[np.ndarray]:
    """Return the top-left, top-right, bottom-left and bottom-right crops."""
    down, across = _margins(image, dims)
    return [image[y : y + dims[0], x : x + dims[1]] for y in (0, down) for x in (0, across)]


def center_crop(image: np.ndarray, dims: Sequence[int]) -> np.ndarray:
    y, x = (margin // 2 for margin in _margins(image, dims))
    return image[y : y + dims[0], x : x + dims[1]]


def _margins(image: np.ndarray, dims: Sequence[int]) -> tuple[int, int]:
    if image.ndim != 3 or image.shape[0] < dims[0] or image.shape[1] < dims[1]:
        raise BadArray(
            f"cannot crop {dims[0]}x{dims[1]} from an image of {describe_shape(image.shape)}"
        )
    return image.shape[0] - dims[0], image.shape[1] - dims[1]
