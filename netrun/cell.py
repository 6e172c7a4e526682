"""The storage behind a blob's data or diff, and the bookkeeping that lets a pass skip writing it.

A compiled pass writes only the cells that somebody is known to read. It *owes* the others, and
pays by running again when one is first read. To run again it needs its inputs as they were, so a
cell tells its *readers* before it changes.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Literal, Protocol

import numpy as np

from netrun.memory import aligned_zeros

Shape = tuple[int, ...]
Role = Literal["data", "diff", "weights", "internal"]


class Debtor(Protocol):
    def pay(self, cells: Sequence[Cell]) -> None:
        """Write the contents of these cells."""


class Reader(Protocol):
    def preserve(self, cell: Cell) -> None:
        """Copy the contents of `cell` if they may still be needed: they are about to change."""


class Cell:
    def __init__(
        self, shape: Shape, role: Role, dtype: str = "float32", leader: Cell | None = None
    ) -> None:
        self.shape, self.role, self.dtype = shape, role, dtype
        self.blank = 0.0
        """What fresh storage holds. It is the loss weight in the diff of a loss."""
        self.debtor: Debtor | None = None
        self.readers: set[weakref.ref[Reader]] = set()
        self.needed = False
        """Whether netrun itself reads it after the pass that computes it."""
        self.watched = False
        """Whether a script has looked at it."""
        self.version = 0
        """Grows whenever the contents may have changed."""
        self.leader = leader
        """The cell whose shape this one follows."""
        self._followers: list[Cell] = []
        self._storage = np.empty(0, dtype)
        self._array: np.ndarray | None = None
        self._lease: weakref.ref[_Lease] | None = None
        if leader is not None:
            leader._followers.append(self)

    @property
    def array(self) -> np.ndarray:
        """The storage as it is, with no bookkeeping. It is allocated on first use."""
        if self._array is None:
            count = math.prod(self.shape)
            if self._storage.size < count:
                self._storage, self._lease = aligned_zeros(count, self.dtype), None
            self._array = self._storage[:count].reshape(self.shape)
            if self.blank:
                self._array[...] = self.blank
        return self._array

    @property
    def is_lent(self) -> bool:
        """Whether a script holds an array through which it can write at any moment."""
        return self._lease is not None and self._lease() is not None

    def read(self) -> np.ndarray:
        """Return the contents, which the caller must not change."""
        if self.debtor is not None:
            self.debtor.pay([self])
        return self.array

    def overwrite(self) -> np.ndarray:
        """Return the storage, all of which the caller is about to write."""
        while self.readers:
            if (reader := self.readers.pop()()) is not None:
                reader.preserve(self)
        self.debtor = None
        self.version += 1
        return self.array

    def lend(self) -> np.ndarray:
        """Return the contents as a live array that a script may keep and write to."""
        self.watched = True
        self.read()
        array = self.overwrite()
        lease = None if self._lease is None else self._lease()
        if lease is None:
            lease = _Lease(self._storage)
            self._lease = weakref.ref(lease)
        return np.asarray(lease)[: array.size].reshape(array.shape)

    def resize(self, shape: Shape) -> None:
        """Change the shape. As in Caffe, the flat contents stay unless the storage must grow."""
        if shape == self.shape:
            return
        if self.readers:
            self.overwrite()
        self.shape, self._array, self.debtor = shape, None, None
        self.version += 1
        for follower in self._followers:
            follower.resize(shape)

    def restart(self, shape: Shape) -> None:
        """Become zeros of this shape, unless that is the shape already."""
        if shape != self.shape:
            self.resize(shape)
            self.overwrite()[...] = 0


class _Lease:
    """The owner of a lent array: NumPy keeps it alive as long as any view of that array lives.

    A weak reference to the array itself would not tell, because views skip over it.
    """

    def __init__(self, storage: np.ndarray) -> None:
        self.storage, self.__array_interface__ = storage, storage.__array_interface__


def collect(cells: Iterable[Cell]) -> None:
    """Bring cells up to date, with one replay for each pass that owes some of them."""
    debts: dict[Debtor, list[Cell]] = {}
    for cell in cells:
        if cell.debtor is not None:
            cell.needed = True
            debts.setdefault(cell.debtor, []).append(cell)
    for debtor, owed in debts.items():
        debtor.pay(owed)
