"""A cell's second storage, on a GPU, and the record of which of the two is up to date."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

import numpy as np

DeviceArray = Any


class Device(Protocol):
    """One net's way to a GPU. All that is asked of one GPU happens in order."""

    @property
    def number(self) -> int: ...

    @property
    def stream(self) -> Any: ...

    def allocate(self, count: int, dtype: str) -> DeviceArray: ...

    def upload(self, target: DeviceArray, source: np.ndarray) -> None:
        """Start a copy. The caller may change `source` at once."""

    def download(self, target: np.ndarray, source: DeviceArray) -> None: ...

    def copy(self, array: DeviceArray) -> DeviceArray: ...

    def clear(self, array: DeviceArray) -> None: ...

    def active(self) -> AbstractContextManager[None]:
        """Make CuPy work on this GPU and its stream."""

    def wait(self) -> bool:
        """Wait for all runs. Return False if an alarm stopped one, and with it all after it."""


class Mirror:
    def __init__(self, device: Device, dtype: str) -> None:
        self.device, self._dtype = device, dtype
        self.newer: Literal["host", "device", "neither"] = "host"
        self.is_lent = False
        """Whether another library has been given the memory. Nothing tells when it lets go."""
        self.last_copy: bytes | None = None
        """If both sides are lent, only this can tell which of them has been written to."""
        self._storage: DeviceArray = None
        self._array: DeviceArray = None

    def array(self, shape: tuple[int, ...]) -> DeviceArray:
        """Return the storage in this shape. It is the same object for as long as the shape is."""
        if self._array is None or self._array.shape != shape:
            count = math.prod(shape)
            if self._storage is None or self._storage.size < count:
                self._storage = self.device.allocate(count, self._dtype)
            self._array = self._storage[:count].reshape(shape)
        return self._array
