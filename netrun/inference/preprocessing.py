"""What is done to an image between its file and the net."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from netrun.blob import describe_shape
from netrun.data.resize import resize
from netrun.errors import NetrunError


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """The steps, in their order. Images start as bytes, grey or BGR, as OpenCV reads them."""

    size: tuple[int, int] | None = None
    """The height and width to resize to."""
    rgb: bool = False
    crop: int = 0
    """The side of the square that is cut from the middle."""
    mean: np.ndarray | None = None
    """(channels, 1, 1), or an image of the size before the crop."""
    scale: float = 1
    lost_mean: NetrunError | None = None
    """Why the net's mean file cannot be read, which matters only once there are images."""

    def apply(self, image: np.ndarray) -> np.ndarray:
        """Return a (channels, height, width) image as the net takes it."""
        if self.size:
            image = resize(image, *self.size)
        if self.rgb:
            image = image[::-1]
        if self.crop > min(image.shape[1:]):
            size = describe_shape(image.shape[1:])
            raise NetrunError(f"it is {size}, too small for the crop of {self.crop}x{self.crop}")
        values = image.astype(np.float32)
        if self.mean is not None:
            values -= self.mean
        top, left, height, width = self._crop_window(*image.shape[1:])
        return values[:, top : top + height, left : left + width] * np.float32(self.scale)

    def seen_part(self, height: int, width: int) -> tuple[float, float, float, float]:
        """Return the left, top, width and height, in its own pixels, of what is left of an image."""
        rows, columns = self.size or (height, width)
        top, left, kept_rows, kept_columns = self._crop_window(rows, columns)
        across, down = width / columns, height / rows
        return left * across, top * down, kept_columns * across, kept_rows * down

    def describe(self, channels: int) -> str:
        steps = ["grey" if channels == 1 else "RGB" if self.rgb else "BGR"]
        if self.size:
            steps.append(f"resized to {describe_shape(self.size)}")
        if self.crop:
            steps.append(f"cropped to {self.crop}x{self.crop}")
        if self.mean is not None:
            values = ", ".join(f"{value:g}" for value in self.mean.flat[: len(self.mean)])
            steps.append(f"minus {'the mean image' if self.mean[0].size > 1 else f'({values})'}")
        if self.lost_mean:
            steps.append("minus the mean image, which is missing")
        if self.scale != 1:
            steps.append(f"times {self.scale:g}")
        return ", ".join(steps)

    def _crop_window(self, height: int, width: int) -> tuple[int, int, int, int]:
        rows, columns = self.crop or height, self.crop or width
        return (height - rows) // 2, (width - columns) // 2, rows, columns
