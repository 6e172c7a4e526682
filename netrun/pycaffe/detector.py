"""Scores windows of images, as R-CNN does."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from netrun.errors import NetrunError
from netrun.net.net import PathLike
from netrun.pycaffe.classifier import NetOnImages
from netrun.pycaffe.images import BadArray, load_image, resize_image

Window = Sequence[int]
"""Top, left, bottom, right."""

_PROPOSER = "selective_search_ijcv_with_python"


class Detector(NetOnImages):
    """Warps windows to the net's input, `context_pad` pixels of whose border are surroundings."""

    def __init__(
        self,
        model_file: PathLike,
        pretrained_file: PathLike,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        context_pad: int | None = None,
    ) -> None:
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.configure_crop(context_pad)

    def configure_crop(self, context_pad: int | None) -> None:
        name, transformer = self.inputs[0], self.transformer
        _, channels, height, width = self.blobs[name].shape
        if context_pad and not 0 < 2 * context_pad < min(height, width):
            raise BadArray(f"a `context_pad` of {context_pad} does not fit in {height}x{width}")
        self.context_pad = context_pad
        self.crop_dims = np.array([height, width, channels])
        # What lies outside the image gets the colour that the net sees as zero.
        self.crop_mean = transformer.deprocess(name, np.zeros((channels, height, width), "float32"))

    def detect_windows(
        self, images_windows: Iterable[tuple[str | Path, Iterable[Window]]]
    ) -> list[dict[str, Any]]:
        """Return a dict of `filename`, `window` and `prediction` for each window of each file."""
        detections: list[dict[str, Any]] = []
        crops = []
        for filename, windows in images_windows:
            image = load_image(filename, color=self.crop_dims[2] != 1)
            for window in windows:
                detections.append({"filename": filename, "window": window})
                crops.append(self.crop(image, window))
        for detection, scores in zip(detections, self._score(crops) if crops else (), strict=True):
            detection["prediction"] = scores
        return detections

    def detect_selective_search(self, image_fnames: Iterable[str | Path]) -> list[dict[str, Any]]:
        """Score the windows that R-CNN's wrapper of Selective Search, in MATLAB, proposes."""
        try:
            proposer = importlib.import_module(_PROPOSER)
        except ImportError as error:
            raise NetrunError(
                f"cannot import `{_PROPOSER}`: {error}",
                help="install it, or pass windows of your own to `detect_windows`",
            ) from None
        paths = [str(Path(name).absolute()) for name in image_fnames]
        windows = proposer.get_windows(paths, cmd="selective_search_rcnn")
        return self.detect_windows(zip(paths, windows, strict=True))

    def crop(self, im: np.ndarray, window: Window) -> np.ndarray:
        """Return a window of the image. With `context_pad`, it has the size of the net's input."""
        start, stop = np.array(window[:2]), np.array(window[2:])
        if not self.context_pad:
            return _cut(im, start, stop, window)
        dims = self.crop_dims[:2]
        half = (stop - start + 1) / 2
        reach = half * dims / (dims - 2 * self.context_pad)
        start, stop = np.round(start + half - reach), np.round(start + half + reach)
        zoom = dims / (stop - start + 1)
        y, x = corner = np.round(np.maximum(-start, 0) * zoom).astype(int)
        start, stop = np.clip([start, stop], 0, im.shape[:2])
        height, width = np.minimum(np.round((stop - start + 1) * zoom).astype(int), dims - corner)
        visible = resize_image(_cut(im, start, stop, window), (height, width))
        crop = np.full(self.crop_dims, self.crop_mean, np.float32)
        crop[y : y + height, x : x + width] = visible
        return crop


def _cut(image: np.ndarray, start: np.ndarray, stop: np.ndarray, window: Window) -> np.ndarray:
    (top, left), (bottom, right) = np.maximum([start, stop], 0).astype(int)
    part = image[top:bottom, left:right]
    if not part.size:
        raise BadArray(
            f"the window {np.asarray(window).tolist()} holds no pixel "
            f"of an image of {image.shape[0]}x{image.shape[1]}",
            help="a window is top, left, bottom, right",
        )
    return part
