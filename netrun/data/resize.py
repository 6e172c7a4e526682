"""OpenCV's bilinear resize, in its own fixed-point arithmetic for 8-bit images."""

import numpy as np

_ONE = 2048


def resize(image: np.ndarray, height: int, width: int, zoom: float | None = None) -> np.ndarray:
    """Return a (channels, rows, columns) image in another size, as `cv::resize` would.

    Bytes stay bytes, and all else becomes float32. `zoom` is the factor from which the size was
    rounded, if it was.
    """
    if image.shape[1:] == (height, width):
        return image
    above, below, above_weight, below_weight = _taps(image.shape[1], height, zoom, snap=False)
    left, right, left_weight, right_weight = _taps(image.shape[2], width, zoom, snap=True)
    if image.dtype != np.uint8:
        wide = image[..., left] * left_weight + image[..., right] * right_weight
        blend = wide[:, above] * above_weight[:, None] + wide[:, below] * below_weight[:, None]
        return np.asarray(blend, np.float32)
    above_weight, below_weight, left_weight, right_weight = (
        np.rint(weight * _ONE).astype(np.int32)
        for weight in (above_weight, below_weight, left_weight, right_weight)
    )
    if 2 * height < image.shape[1]:
        image = image[:, np.concatenate([above, below])]
        above, below = np.arange(2 * height).reshape(2, height)
    resized = np.empty((len(image), height, width), np.uint8)
    for plane, out in zip(image, resized, strict=True):
        rows = plane.take(left, axis=1) * left_weight
        rows += plane.take(right, axis=1) * right_weight
        rows >>= 4
        total = rows[above] * above_weight[:, None] >> 16
        total += rows[below] * below_weight[:, None] >> 16
        out[...] = total + 2 >> 2
    return resized


def _taps(old: int, new: int, zoom: float | None, *, snap: bool) -> tuple[np.ndarray, ...]:
    """Return, for each new position along an axis, the two old ones and their weights."""
    centres = ((np.arange(new) + 0.5) * (1 / (zoom or new / old)) - 0.5).astype(np.float32)
    if snap:
        centres = centres.clip(0, old - 1)
    floors = np.floor(centres)
    fractions = centres - floors
    neighbours = (floors.astype(np.intp) + np.array([[0], [1]])).clip(0, old - 1)
    return (*neighbours, 1 - fractions, fractions)
