"""The WindowData layer's feed: boxes cut from images and warped to a square, as R-CNN trains."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from netrun.blob import describe_shape
from netrun.data.cursor import InOrder
from netrun.data.feed import Batch, Feed, Loader
from netrun.data.image_list import ImageFiles
from netrun.data.prefetch import stop_if_unwanted
from netrun.data.resize import resize
from netrun.data.settings import (
    PREFETCH,
    check_batch_fits,
    check_source_and_batch_size,
    reported_at,
    warn_of_old_transforms,
)
from netrun.data.sources import blaming
from netrun.data.text_lines import numbered_lines
from netrun.data.transform import read_mean
from netrun.errors import NetrunError
from netrun.formats.diagnostics import Place
from netrun.formats.image import decode_image
from netrun.proto import caffe_pb2

T = TypeVar("T")

# Columns of a window: its image's number, its class, its overlap, then its inclusive corners.
_IMAGE, _LABEL, _OVERLAP, _CORNERS = 0, 1, 2, slice(3, 7)
_FORMAT = (
    "an image has the lines `# number`, path, channels, height, width and count of windows, "
    "then `class overlap x1 y1 x2 y2` for each window"
)


class WindowFile(NamedTuple):
    images: list[tuple[str, int]]
    """The name of each image, and the line that gives it."""
    windows: np.ndarray


def read_window_file(path: Path) -> WindowFile:
    words = ((number, word) for number, line in numbered_lines(path) for word in line.split())
    line = 0

    def take(what: str, convert: Callable[[str], T]) -> T:
        nonlocal line
        line, word = next(words, (line, ""))
        try:
            if word:
                return convert(word)
        except (ValueError, OverflowError):
            pass
        found = repr(word) if word else "the end of the file"
        raise NetrunError(f"line {line} of `{path}`: expected {what}, found {found}", help=_FORMAT)

    def whole(word: str) -> int:
        if abs(number := float(word)) > 2**24 or not number.is_integer():
            raise ValueError(word)
        return int(number)

    images: list[tuple[str, int]] = []
    windows = []
    for line, word in words:
        if word != "#":
            raise NetrunError(
                f"line {line} of `{path}`: expected `#`, found {word!r}", help=_FORMAT
            )
        take("the image's number", whole)
        images.append((take("a path", str), line))
        for size in ("channels", "height", "width"):
            take(f"the image's {size}", whole)
        for _ in range(take("the count of windows", whole)):
            label, overlap = take("a class", whole), take("an overlap", float)
            corners = [take("a whole coordinate", whole) for _ in range(4)]
            windows.append([len(images) - 1, label, overlap, *corners])
    if not windows:
        raise NetrunError(f"`{path}` has no windows", help=_FORMAT)
    return WindowFile(images, np.array(windows, np.float32))


class _Cut(NamedTuple):
    """Along one axis: the pixels to take, and the room around them once they are resized."""

    pixels: slice
    size: int
    before: int
    after: int


class WindowLoader(Loader):
    """Draws a batch's background windows at random, and then its objects."""

    def __init__(
        self, layer: caffe_pb2.LayerParameter, place: Place, rng: np.random.Generator
    ) -> None:
        self._param = param = layer.window_data_param
        transform, source = layer.transform_param, place.at("window_data_param", "source")
        self._side, self._mirror = transform.crop_size, transform.mirror
        self._scale = param.scale if param.HasField("scale") else transform.scale
        self._mean = _centred_mean(transform, place.at("transform_param"))
        self.seed = int(rng.integers(2**63))

        path = source.find(param.source, "window file")
        with reported_at(source):
            self._images, windows = read_window_file(path)
        self._files = ImageFiles(param.root_folder, path, self._images[0][0], source)
        self._read = cache(self._files.read) if param.cache_images else self._files.read
        is_object = windows[:, _OVERLAP] >= param.fg_threshold
        self._objects = windows[is_object]
        self._background = windows[~is_object & (windows[:, _OVERLAP] < param.bg_threshold)]
        self._background[:, _LABEL] = 0
        self.size = len(self._objects) + len(self._background)
        if (self._objects[:, _LABEL] < 1).any():
            raise source.error(f"an object in `{path}` has a class below 1; 0 is the background")
        if param.fg_fraction > 0 and not len(self._objects):
            raise source.error(f"no window in `{path}` has an overlap of `fg_threshold` or more")
        if param.fg_fraction < 1 and not len(self._background):
            raise source.error(f"no window in `{path}` has an overlap below `bg_threshold`")

    def batches_ahead(self, batch_size: int) -> int:
        return PREFETCH

    def load(self, records: np.ndarray, position: int) -> Batch:
        rng, count = np.random.default_rng([self.seed, position]), len(records)
        objects = int(np.float32(count) * np.float32(self._param.fg_fraction))
        windows = np.concatenate(
            [rng.choice(self._background, count - objects), rng.choice(self._objects, objects)]
        )
        mirrored = (rng.random(count) < 0.5) & self._mirror
        out = np.zeros((count, 3, self._side, self._side), np.float32)
        for number in np.unique(windows[:, _IMAGE]):
            stop_if_unwanted()
            name, line = self._images[int(number)]
            with blaming(self._files.describe(name, line)):
                image = decode_image(self._read(name), "color")
                for n in np.flatnonzero(windows[:, _IMAGE] == number):
                    self._warp(image, windows[n, _CORNERS], mirrored[n], out[n])
        return [out, windows[:, _LABEL]]

    def _warp(self, image: np.ndarray, box: np.ndarray, mirror: bool, out: np.ndarray) -> None:
        """Write a window into `out`, which stays 0 where the window's context leaves the image."""
        first, last = self._with_context(box[:2], box[2:])
        height, width = image.shape[1:]
        if (box[2:] < box[:2]).any() or (last < 0).any() or (first >= (width, height)).any():
            corners = " ".join(f"{corner:.0f}" for corner in box)
            raise NetrunError(f"its window {corners} covers none of its {width}x{height} pixels")
        columns, rows = (
            self._cut(*ends) for ends in zip(first, last, (width, height), strict=True)
        )
        left = columns.after if mirror else columns.before
        size = min(rows.size, self._side - rows.before), min(columns.size, self._side - left)
        if min(size) > 0:
            pixels = resize(image[:, rows.pixels, columns.pixels], *size)
            target = np.s_[:, rows.before : rows.before + size[0], left : left + size[1]]
            out[target] = (pixels[..., :: -1 if mirror else 1] - self._mean[target]) * self._scale

    def _with_context(self, first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Widen a box so that, once warped, it has `context_pad` pixels on each side."""
        square = self._param.crop_mode == "square"
        if not (square or self._param.context_pad):
            return first, last
        half = (last - first + 1) / 2
        centre = first + half
        growth = np.float32(self._side) / np.float32(self._side - 2 * self._param.context_pad)
        reach = (half.max() if square else half) * growth
        return _round(centre - reach), _round(centre + reach)

    def _cut(self, first: float, last: float, extent: int) -> _Cut:
        start, stop = max(int(first), 0), min(int(last) + 1, extent)
        lengths = np.array([stop - start, start - first, last + 1 - stop], np.float32)
        scale = np.float32(self._side) / np.float32(last - first + 1)
        return _Cut(slice(start, stop), *map(int, _round(lengths * scale)))


def _round(values: np.ndarray) -> np.ndarray:
    """Round as C does: halves go away from zero."""
    return np.asarray(np.trunc(values + np.copysign(0.5, values, dtype=np.float64)))


def _centred_mean(param: caffe_pb2.TransformationParameter, place: Place) -> np.ndarray:
    mean, side = read_mean(param, place), param.crop_size
    if mean is None:
        mean = np.zeros((1, 1, 1), np.float32)
    elif param.mean_file:
        if len(mean) != 3 or min(mean.shape[1:]) < side:
            raise place.at("mean_file").error(
                f"the mean is {describe_shape(mean.shape)}, but a window is 3x{side}x{side}"
            )
        top, left = ((extent - side) // 2 for extent in mean.shape[1:])
        mean = mean[:, top : top + side, left : left + side]
    elif len(mean) not in (1, 3):
        raise place.at("mean_value").error(f"there are {len(mean)} of `mean_value` for 3 channels")
    return np.broadcast_to(mean, (3, side, side))


def open_windows(layer: caffe_pb2.LayerParameter, place: Place, rng: np.random.Generator) -> Feed:
    """Return the feed of the WindowData layer at `place`."""
    param, at = layer.window_data_param, place.at("window_data_param")
    check_source_and_batch_size(param, at)
    warn_of_old_transforms(param, at, ("mean_file", "crop_size", "mirror"))
    side = layer.transform_param.crop_size
    if side <= 2 * param.context_pad:
        raise place.at("transform_param", "crop_size").error(
            f"a WindowData layer needs a `crop_size` above {2 * param.context_pad}",
            help="it is the side of a warped window, with `context_pad` at both ends",
        )
    if param.crop_mode not in ("warp", "square"):
        raise at.at("crop_mode").error('`crop_mode` must be "warp" or "square"')
    if not 0 <= param.fg_fraction <= 1:
        raise at.at("fg_fraction").error("`fg_fraction` must be between 0 and 1")
    check_batch_fits(param.batch_size, 3 * side**2, at)
    loader = WindowLoader(layer, place, rng)
    return Feed(loader, InOrder(lambda limit: min(loader.size, limit)), param.batch_size)
