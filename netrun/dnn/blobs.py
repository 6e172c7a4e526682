"""Between OpenCV's images, (height, width, channels), and batches for a net."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from netrun.blob import describe_shape
from netrun.data.resize import resize
from netrun.errors import NetrunError

_CV_8U, _CV_32F = 0, 5


def blobFromImage(
    image: ArrayLike,
    scalefactor: float | None = 1.0,
    size: Sequence[int] | None = None,
    mean: ArrayLike | None = None,
    swapRB: bool = False,
    crop: bool = False,
    ddepth: int = _CV_32F,
) -> np.ndarray:
    """Like `blobFromImages`, for a batch of one."""
    return blobFromImages([image], scalefactor, size, mean, swapRB, crop, ddepth)


def blobFromImages(
    images: Sequence[ArrayLike],
    scalefactor: float | None = 1.0,
    size: Sequence[int] | None = None,
    mean: ArrayLike | None = None,
    swapRB: bool = False,
    crop: bool = False,
    ddepth: int = _CV_32F,
) -> np.ndarray:
    """Resize images to (width, height), swap red and blue, subtract the mean and scale them.

    With `crop`, an image keeps its proportions and loses its edges.
    """
    stack = [_planes(image) for image in images]
    if len({len(planes) for planes in stack}) != 1:
        raise NetrunError("a blob needs at least one image, and all with the same channels")
    width, height = size if size is not None and any(size) else stack[0].shape[:0:-1]
    if min(width, height) < 1:
        raise NetrunError(f"images cannot be resized to ({width}, {height})")
    if ddepth not in (_CV_8U, _CV_32F):
        raise NetrunError(f"`ddepth` must be CV_32F or CV_8U, not {ddepth}")
    blob = np.empty((len(stack), len(stack[0]), height, width), np.float32)
    order = [2, 1, 0, 3][: len(stack[0])] if swapRB and len(stack[0]) > 2 else slice(None)
    for planes, out in zip(stack, blob, strict=True):
        out[...] = (_cover if crop else resize)(planes, height, width)[order]
    normalize(blob, scalefactor, mean)
    if ddepth == _CV_8U and (scalefactor not in (None, 1) or np.any(mean or 0)):
        raise NetrunError("a blob of CV_8U can have neither a `scalefactor` nor a `mean`")
    return blob.astype(np.uint8) if ddepth == _CV_8U else blob


def imagesFromBlob(blob_: ArrayLike) -> tuple[np.ndarray, ...]:
    """Return each image of a batch as (height, width, channels), or (height, width) if grey."""
    blob = np.asarray(blob_, np.float32)
    if blob.ndim != 4:
        raise NetrunError(f"a blob of images has four axes, not {describe_shape(blob.shape)}")
    return tuple((x[0] if len(x) == 1 else x.transpose(1, 2, 0)).copy() for x in blob)


def normalize(blob: np.ndarray, scalefactor: float | None, mean: ArrayLike | None) -> None:
    """Subtract and scale in place. As in OpenCV, channels without a mean of their own have 0."""
    if mean is not None:
        for channel, value in enumerate(np.ravel(mean)[: blob.shape[1]].astype(np.float32)):
            blob[:, channel] -= value
    if scalefactor not in (None, 1):
        blob *= np.float32(scalefactor)


def _planes(image: ArrayLike | None) -> np.ndarray:
    if image is None:
        raise NetrunError("the image is None", help="`cv2.imread` gives that for a missing file")
    pixels = np.asarray(image)
    if pixels.ndim not in (2, 3) or not pixels.size or pixels.shape[2:] > (4,):
        shape = describe_shape(pixels.shape)
        raise NetrunError(f"an image is height x width x channels, but this array is {shape}")
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def _cover(planes: np.ndarray, height: int, width: int) -> np.ndarray:
    rows, columns = planes.shape[1:]
    # OpenCV rounds the factor to single precision, which shows in the pixels.
    zoom = float(np.float32(max(height / rows, width / columns)))
    planes = resize(planes, round(rows * zoom), round(columns * zoom), zoom)
    top, left = (planes.shape[1] - height) // 2, (planes.shape[2] - width) // 2
    return planes[:, top : top + height, left : left + width]
