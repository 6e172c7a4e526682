"""OpenCV's bilinear resize of 8-bit images, in its own fixed-point arithmetic."""

import numpy as np

_ONE = 2048


def resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return a (channels, rows, columns) image of bytes in another size, as `cv::resize` would."""
    if image.shape[1:] == (height, width):
        return image
    above, below, above_weight, below_weight = _taps(image.shape[1], height, snap_to_edge=False)
    left, right, left_weight, right_weight = _taps(image.shape[2], width, snap_to_edge=True)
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


def _taps(old: int, new: int, *, snap_to_edge: bool) -> tuple[np.ndarray, ...]:
    """Return, for each new position along an axis, the two old ones and their weights."""
    centres = ((np.arange(new) + 0.5) * (1 / (new / old)) - 0.5).astype(np.float32)
    if snap_to_edge:
        centres = centres.clip(0, old - 1)
    floors = np.floor(centres)
    fractions = centres - floors
    neighbours = (floors.astype(np.intp) + np.array([[0], [1]])).clip(0, old - 1)
    weights = np.rint(np.stack([1 - fractions, fractions]) * _ONE).astype(np.int32)
    return (*neighbours, *weights)
