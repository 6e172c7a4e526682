"""Params on their way to and from a file of weights, in any of its formats."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from netrun.errors import NetrunError


class Arrays(NamedTuple):
    """A param to write."""

    data: np.ndarray
    diff: np.ndarray | None = None


class Unread(NamedTuple):
    """Values that stay in their file until wanted, so that a model is never in memory twice."""

    shape: tuple[int, ...]
    read_into: Callable[[NDArray[np.float32]], None]


@dataclass(frozen=True, eq=False)
class StoredBlob:
    """A blob from a file. A `legacy` one has four axes, whatever its layer's blob had."""

    values: NDArray[np.float32] | Unread
    legacy: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def array(self) -> NDArray[np.float32]:
        """The values, in a new array."""
        array = np.empty(self.shape, np.float32)
        self.read_into(array)
        return array

    def read_into(self, out: NDArray[np.float32]) -> None:
        """Write the values into a C-ordered array of the same count."""
        if isinstance(self.values, Unread):
            self.values.read_into(out)
        else:
            out[...] = self.values.reshape(out.shape)

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether Caffe would load this blob into one of `shape`."""
        padding = (1,) * (4 - len(shape)) if self.legacy else ()
        return self.shape == (*padding, *shape)


Weights = dict[str, list[StoredBlob | None]]
"""The blobs of each layer. None stands for one that HDF5 omits because another layer owns it."""


def change_detector(path: Path) -> Callable[[], None]:
    """Return a function that raises if the file is no longer the one that it is now."""
    absolute = path.absolute()

    def identity() -> tuple[int, int, int]:
        try:
            status = absolute.stat()
        except OSError as error:
            raise NetrunError(f"cannot read `{path}`: {error.strerror}") from None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def check() -> None:
        if identity() != original:
            raise NetrunError(f"`{path}` changed while it was being read")

    original = identity()
    return check
