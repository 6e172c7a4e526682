"""Numbered images with labels: from arrays, from a database or from listed files."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from netrun.data.image_list import ImageFiles, ListedImage
from netrun.data.prefetch import stop_if_unwanted
from netrun.data.resize import resize
from netrun.errors import NetrunError
from netrun.formats.datum import datum_image, decode_plain_records, parse_datum
from netrun.formats.db import Database
from netrun.formats.image import Channels, decode_image

Images = np.ndarray | list[np.ndarray]
"""(channels, height, width) images: one array of them, or a list if their shapes may differ."""
Labels = np.ndarray | Sequence[float]

CACHE_BYTES = 256 << 20
"""Raw images of one shape that take no more than this are read only once."""
DECODED_BYTES = 1 << 30
"""The same for images that need decoding. Of a set up to four times as large, a part is kept."""

# Images with more values are handled one at a time, which keeps each in the processor's cache.
_SMALL_IMAGE = 1 << 14
# Up to this many small images are read in a fraction of a second.
_READ_AT_ONCE = 200_000


class ImageSource(ABC):
    first: np.ndarray
    """The image of record 0."""
    decodes = False
    """Whether reading means decoding image files."""

    @abstractmethod
    def count(self, limit: int) -> int:
        """Return the number of images, or `limit` if that is less."""

    @abstractmethod
    def read(self, records: np.ndarray) -> tuple[Images, Labels]:
        """Return these images and their labels. Several threads may ask at once."""

    def describe(self, record: int) -> str:
        """Name an image in a way that lets the user find it."""
        return f"image {record:,}"

    def stacked_if_small(self, images: list[np.ndarray]) -> Images:
        alike = all(image.shape == self.first.shape for image in images)
        return np.array(images) if alike and self.first.size <= _SMALL_IMAGE else images


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Say which image a reader's error is about."""
    try:
        yield
    except NetrunError as error:
        raise NetrunError(f"cannot read {what}: {error.message}", help=error.help) from None


class ArraySource(ImageSource):
    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
        self._images, self._labels = images, labels
        self.first = images[0]

    def count(self, limit: int) -> int:
        return min(len(self._images), limit)

    def read(self, records: np.ndarray) -> tuple[Images, Labels]:
        return self._images.take(records, axis=0), self._labels[records]


class DatabaseSource(ImageSource):
    def __init__(self, database: Database, channels: Channels) -> None:
        self._database, self._channels = database, channels
        (value,) = database.values(np.array([0]))
        self.first, _ = self._decode(0, value)
        self.decodes = parse_datum(value).encoded

    def count(self, limit: int) -> int:
        return self._database.count(limit)

    def read(self, records: np.ndarray) -> tuple[Images, Labels]:
        values = self._database.values(records)
        small = self.first.size <= _SMALL_IMAGE
        if small and (plain := decode_plain_records(values, self.first.shape)):
            return plain
        images, labels = zip(*map(self._decode, records.tolist(), values), strict=True)
        return self.stacked_if_small(list(images)), labels

    def describe(self, record: int) -> str:
        key = self._database.key(record).decode(errors="backslashreplace")
        return f"the record {key!r} of `{self._database.name}`"

    def _decode(self, record: int, value: bytes) -> tuple[np.ndarray, int]:
        stop_if_unwanted()
        try:
            datum = parse_datum(value)
            return datum_image(datum, self._channels), datum.label
        except NetrunError:
            # Finding the key takes a read, so it is not done beforehand.
            with blaming(self.describe(record)):
                raise


class ListSource(ImageSource):
    decodes = True

    def __init__(
        self,
        listed: Sequence[ListedImage],
        files: ImageFiles,
        channels: Channels,
        size: tuple[int, int] | None,
    ) -> None:
        self._listed, self._files, self._channels, self._size = listed, files, channels, size
        self.first = self._decode(0)

    def count(self, limit: int) -> int:
        return min(len(self._listed), limit)

    def read(self, records: np.ndarray) -> tuple[Images, Labels]:
        images = self.stacked_if_small([self._decode(record) for record in records])
        return images, [self._listed[record].label for record in records]

    def describe(self, record: int) -> str:
        return self._files.describe(self._listed[record].name, self._listed[record].line)

    def _decode(self, record: int) -> np.ndarray:
        stop_if_unwanted()
        with blaming(self.describe(record)):
            image = decode_image(self._files.read(self._listed[record].name), self._channels)
        return resize(image, *self._size) if self._size else image


class _CachedSource(ImageSource):
    """Keeps the first `kept` images of another source as they are read, if they are alike."""

    def __init__(self, source: ImageSource, size: int, kept: int) -> None:
        self._source = source
        self.first, self.decodes = source.first, source.decodes
        self._images = np.empty((kept, *self.first.shape), self.first.dtype)
        self._labels = np.empty(kept, np.float32)
        self._held = np.zeros(size, bool)

    def count(self, limit: int) -> int:
        return min(len(self._held), limit)

    def read(self, records: np.ndarray) -> tuple[Images, Labels]:
        held = self._held[records]
        if held.all() and self.first.size <= _SMALL_IMAGE:
            return self._images.take(records, axis=0), self._labels[records]
        if not held.any():
            return self._read_and_keep(records)
        fresh = iter(()) if held.all() else zip(*self._read_and_keep(records[~held]), strict=True)
        pairs = [
            (self._images[record], self._labels[record]) if is_held else next(fresh)
            for record, is_held in zip(records, held, strict=True)
        ]
        images, labels = zip(*pairs, strict=True)
        return self.stacked_if_small(list(images)), labels

    def describe(self, record: int) -> str:
        return self._source.describe(record)

    def _read_and_keep(self, records: np.ndarray) -> tuple[Images, Labels]:
        images, labels = self._source.read(records)
        if isinstance(images, np.ndarray) and records.max() < len(self._images):
            self._keep(records, images, labels)
        else:
            for record, image, label in zip(records, images, labels, strict=True):
                if record < len(self._images):
                    self._keep(record, image, label)
        self.decodes = self.decodes and not self._held.all()
        return images, labels

    def _keep(self, records: np.ndarray, images: np.ndarray, labels: Labels | float) -> None:
        if images.shape[-3:] == self.first.shape and images.dtype == self.first.dtype:
            self._images[records], self._labels[records] = images, labels
            self._held[records] = True


def cached_if_small(source: ImageSource) -> ImageSource:
    """Return a source with the same images, which reads each only once if all fit in memory."""
    capacity = (DECODED_BYTES if source.decodes else CACHE_BYTES) // max(source.first.nbytes, 64)
    largest = 4 * capacity if source.decodes else capacity
    size = source.count(largest + 1)
    if size > largest:
        return source
    cached = _CachedSource(source, size, min(size, capacity))
    if size <= _READ_AT_ONCE and source.first.size <= _SMALL_IMAGE and not source.decodes:
        # In bulk this takes a third of the time that it would between the steps of a small net.
        for start in range(0, size, 256):
            # A bad record is reported when its batch is due.
            with suppress(NetrunError):
                cached.read(np.arange(start, min(start + 256, size)))
    return cached
