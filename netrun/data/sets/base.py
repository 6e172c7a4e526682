"""What all kinds of data have in common."""

from __future__ import annotations

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from netrun.data.sources import Images, blaming
from netrun.errors import NetrunError
from netrun.formats.image import fit_pixels

Shape = tuple[int, ...]

TRAIN_WORDS = ("train", "training")
# Where there are both, the test set is meant to stay unseen, and often has no labels.
TEST_WORDS = ("val", "valid", "validation", "test", "testing")
LABEL_WORDS = ("label", "labels", "target", "targets", "class", "category", "y")


class Unlabelled(NetrunError):
    """The data is sound, but lacks the labels that were asked for."""


class Examples(ABC):
    """Numbered records: images, or rows of numbers, which have the shape (columns, 1, 1)."""

    size: int
    labels: np.ndarray | None
    """A number, a text or an array of numbers for each record."""
    decodes = False
    """Whether reading means decoding image files."""

    @abstractmethod
    def shape_of(self, record: int) -> Shape: ...

    @abstractmethod
    def read(self, records: np.ndarray, shape: Shape) -> Images:
        """Return these records in this shape. Several threads may ask at once."""

    @abstractmethod
    def describe(self, record: int) -> str:
        """Name a record in a way that lets the user find it."""

    @abstractmethod
    def contents(self) -> Iterator[bytes]:
        """Yield for each record some bytes that tell it from others, wherever it is moved."""

    def lots(self) -> np.ndarray:
        """Return a fixed random number for each record. The lowest are held out."""
        # Unlike Generator's, this stream is the same in every version of NumPy.
        return np.random.RandomState(0).random_sample(self.size)

    def sample(self, count: int) -> np.ndarray:
        """Return up to `count` record numbers from all over the set."""
        return np.unique(np.linspace(0, self.size - 1, count).astype(int))

    def _in_pieces(self) -> Iterator[np.ndarray]:
        return (np.arange(start, min(start + 256, self.size)) for start in range(0, self.size, 256))

    def _fitted(self, images: Images, records: np.ndarray, shape: Shape) -> Images:
        if isinstance(images, np.ndarray) and images.shape[1:] == shape:
            return images
        fitted = []
        for record, image in zip(records, images, strict=True):
            with blaming(self.describe(record)):
                fitted.append(in_shape(image, shape))
        return fitted


@dataclass(eq=False)
class DataSet:
    train: Examples
    test: Examples | None = None
    class_names: Sequence[str] = ()
    """What the labels 0, 1 and so on stand for, if the data says."""
    label_source: str = ""
    columns: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)
    """What a user should know of how the data was read."""


def words(name: str) -> list[str]:
    """Split a name such as `X_train.npy` into lower-case words."""
    return re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def few(names: Sequence[str], shown: int = 5) -> str:
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    # A name from a file must not steer the terminal.
    return ", ".join(f"`{x}`" if x.isprintable() else repr(x) for x in names[:shown]) + more


def as_text(name: str) -> str:
    """Return a name as a prototxt can hold it, and the same on systems that split accents off."""
    escaped = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", escaped)


def is_flat(shape: Shape) -> bool:
    return shape[1:] == (1, 1)


def in_shape(image: np.ndarray, shape: Shape) -> np.ndarray:
    """Return a record in the net's shape: an image is resized, and a row is folded."""
    if image.shape == shape:
        return image
    if not is_flat(image.shape) and not is_flat(shape):
        return fit_pixels(image, shape)
    if image.size != np.prod(shape):
        raise NetrunError(f"it has {image.size:,} values, and the net takes {np.prod(shape):,}")
    return image.reshape(shape)
