"""What is done to a record between its file and the net."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from netrun.blob import describe_shape
from netrun.data.resize import resize
from netrun.errors import NetrunError
from netrun.formats import image as image_files

Size = tuple[int, int]
"""A height and a width."""


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """The steps, in their order. Pictures start as OpenCV reads them: bytes, grey or BGR."""

    size: Size | None = None
    smooth: bool = False
    """Whether pictures are fitted to `size` as by `--data`, rather than by OpenCV's resize."""
    rgb: bool = False
    crop: Size | None = None
    """What is cut from the middle."""
    mean: np.ndarray | None = None
    """(channels, 1, 1), or an image of the size before the crop."""
    scale: tuple[float, ...] = (1,)
    """One factor, or one for each channel."""
    lost_mean: NetrunError | None = None
    """Why the net's mean file cannot be read, which matters only once there are records."""
    columns: tuple[str, ...] = ()
    """For a net that was trained on a table, the names of its inputs."""

    def decode(self, content: bytes, channels: int) -> np.ndarray:
        """Return the pixels of an image file."""
        if self.smooth and self.size:
            return image_files.decode_fitted(content, (channels, *self.size))
        return image_files.decode_image(content, "gray" if channels == 1 else "color")

    def apply(self, image: np.ndarray) -> np.ndarray:
        """Return a (channels, height, width) record as the net takes it."""
        if self.size and image.shape[1:] != self.size:
            shape = (len(image), *self.size)
            image = (
                image_files.fit_pixels(image, shape) if self.smooth else resize(image, *self.size)
            )
        top, left, height, width = self._crop_window(*image.shape[1:])
        if min(top, left) < 0:
            size = describe_shape(image.shape[1:])
            raise NetrunError(f"it is {size}, too small for the crop of {height}x{width}")
        values = (image[::-1] if self.rgb else image).astype(np.float32)
        if self.mean is not None:
            if self.mean.shape[1:] not in ((1, 1), values.shape[1:]):
                mean, size = map(describe_shape, (self.mean.shape, values.shape))
                raise NetrunError(f"it is {size}, but the mean image is {mean}")
            values -= self.mean
        return np.asarray(values[:, top : top + height, left : left + width] * self._factors)

    def undo(self, values: np.ndarray) -> np.ndarray:
        """Return as grey or BGR levels a picture that a net has made in the units of its input."""
        levels = values / self._factors
        if self.mean is not None:
            levels += self.mean.mean(axis=(1, 2), keepdims=True)
        return np.asarray(levels[::-1] if self.rgb else levels)

    def seen_part(self, height: int, width: int) -> tuple[float, float, float, float]:
        """Return the left, top, width and height of what the net sees of a picture of this size."""
        rows, columns = self.size or (height, width)
        top, left, kept_rows, kept_columns = self._crop_window(rows, columns)
        across, down = width / columns, height / rows
        return left * across, top * down, kept_columns * across, kept_rows * down

    def describe(self, channels: int) -> str:
        steps = {1: ["grey"], 3: ["RGB" if self.rgb else "BGR"]}.get(channels, [])
        if self.columns:
            steps = [f"the columns {', '.join(self.columns)}"]
        if self.size:
            steps.append(f"resized to {describe_shape(self.size)}")
        if self.crop and self.crop != self.size:
            steps.append(f"cropped to {describe_shape(self.crop)}")
        if self.lost_mean:
            steps.append("minus the mean image, which is missing")
        elif self.mean is not None:
            is_image = self.mean[0].size > 1
            steps.append(f"minus {'the mean image' if is_image else _numbers(self.mean)}")
        if np.any(self._factors != 1):
            steps.append(f"times {_numbers(self._factors)}")
        return ", ".join(steps) or "none"

    @property
    def _factors(self) -> np.ndarray:
        return np.array(self.scale, np.float32).reshape(-1, 1, 1)

    def _crop_window(self, height: int, width: int) -> tuple[int, int, int, int]:
        rows, columns = self.crop or (height, width)
        return (height - rows) // 2, (width - columns) // 2, rows, columns


def _numbers(values: np.ndarray) -> str:
    text = ", ".join(f"{value:g}" for value in values.flat)
    return f"({text})" if values.size > 1 else text
