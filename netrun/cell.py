"""The storage behind a blob's data or diff, and the bookkeeping that lets a pass skip writing it.

A compiled pass writes only the cells that somebody is known to read. It *owes* the others, and
pays by running again when one is first read. For that it needs its inputs as they were, so a cell
tells the passes that *follow* it before it changes. They rely on this, and check no cell that has
kept quiet.

On a GPU a cell has a mirror, and its contents cross only when the other side reads them.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import Literal, Protocol

import numpy as np

from netrun.memory import aligned_zeros
from netrun.mirror import Device, DeviceArray, Mirror

Shape = tuple[int, ...]
Role = Literal["data", "diff", "weights", "internal"]


class Debtor(Protocol):
    def pay(self, cells: Sequence[Cell]) -> None:
        """Write the contents of these cells."""


class Follower(Protocol):
    def before_write(self, cell: Cell) -> None:
        """The contents of `cell` are about to change."""

    def unsettle(self) -> None:
        """Something else about a cell has changed: its shape, its debtor, or who reads it."""


class Cell:
    def __init__(
        self, shape: Shape, role: Role, dtype: str = "float32", leader: Cell | None = None
    ) -> None:
        self.shape, self.role, self.dtype = shape, role, dtype
        self.blank = 0.0
        """What fresh storage holds. It is the loss weight in the diff of a loss."""
        self.debtor: Debtor | None = None
        """Who has yet to write the contents. Set it with `owe`."""
        self.needed = False
        """Whether netrun itself reads it after the pass that computes it."""
        self.watched = False
        """Whether a script has looked at it."""
        self.followers: list[weakref.ref[Follower]] = []
        """Changed only by single calls, since threads whose nets share weights all follow them."""
        self.leader = leader
        """The cell whose shape this one has."""
        self.source: Cell | None = None
        """The cell whose contents this one shows in its own shape, as the top of a Reshape does."""
        self.mirror: Mirror | None = None
        self._led: list[Cell] = []
        self._storage: np.ndarray | None = None
        self._array: np.ndarray | None = None
        self._owner: object = None
        self._own_references = sys.maxsize
        if leader is not None:
            leader._led.append(self)

    @property
    def array(self) -> np.ndarray:
        """The storage as it is, with no bookkeeping. It is allocated on first use."""
        if self._array is None:
            count = math.prod(self.shape)
            is_new = self._storage is None or self._storage.size < count
            if self._storage is None or is_new:
                self._storage = aligned_zeros(count, self.dtype)
            self._array = _start_of(self._storage, self.shape)
            if is_new:
                self._owner = self._storage.base
                self._own_references = sys.getrefcount(self._owner)
            if self.blank:
                self._array[...] = self.blank
        return self._array

    def array_on(self, device: Device | None) -> DeviceArray:
        """Return the storage on a GPU, or on the host for None, with no bookkeeping."""
        return self.array if device is None else self._mirror_on(device).array(self.shape)

    def send_to(self, device: Device | None) -> None:
        """Bring the storage on a GPU, or on the host for None, up to date with the other one."""
        mirror = self.mirror if device is None else self._mirror_on(device)
        if mirror is None:
            return
        if mirror.last_copy is not None and mirror.last_copy == self.array.tobytes():
            mirror.newer = "device"
        if device is not None and mirror.newer == "host":
            device.upload(mirror.array(self.shape), self.array)
        elif device is None and mirror.newer == "device":
            mirror.device.download(self.array, mirror.array(self.shape))
        else:
            return
        mirror.newer = "host" if self.is_lent else "device" if mirror.is_lent else "neither"
        mirror.last_copy = self.array.tobytes() if mirror.is_lent else None

    def written_on(self, device: Device) -> None:
        self._mirror_on(device).newer = "device"
        if self.is_lent:
            self.send_to(None)

    @property
    def is_lent(self) -> bool:
        """Whether a script holds an array through which it can write at any moment."""
        # Every view refers to the array that owns the memory, even a view of a view. A weak
        # reference to the lent array would not do: it dies while `blob.data[0]` lives.
        return sys.getrefcount(self._owner) > self._own_references

    @property
    def shown(self) -> Cell | None:
        """The `source`, unless a reshape has left it too small. Then this cell stands alone."""
        fits = self.source is not None and math.prod(self.shape) <= math.prod(self.source.shape)
        return self.source if fits else None

    def read(self) -> np.ndarray:
        """Return the contents, which the caller must not change."""
        if self.source is not None and (shown := self.shown):
            return _start_of(shown.read(), self.shape)
        if self.debtor is not None:
            self.debtor.pay([self])
        if self.mirror is not None:
            self.send_to(None)
        return self.array

    def overwrite(self, writer: Follower | None = None) -> np.ndarray:
        """Return the storage, all of which the caller is about to write."""
        self._announce(writer)
        if self.mirror is not None:
            self.mirror.newer, self.mirror.last_copy = "host", None
        return self.array if self._array is None else self._array

    def overwrite_on(self, device: Device | None, writer: Follower | None = None) -> DeviceArray:
        """As `overwrite`, on either side. After writing on a GPU, call `written_on`."""
        if device is None:
            return self.overwrite(writer)
        self._announce(writer)
        return self.array_on(device)

    def clear(self) -> None:
        if self.mirror is None:
            self.overwrite()[...] = 0
        else:
            self.mirror.device.clear(self.overwrite_on(self.mirror.device))
            self.written_on(self.mirror.device)

    def lend(self) -> np.ndarray:
        """Return the contents as a live array that a script may keep and write to."""
        if self.source is not None and (shown := self.shown):
            return _start_of(shown.lend(), self.shape)
        if self.debtor is not None or self.mirror is not None or not self.watched:
            self.watch()
            self.read()
        self._announce(None)
        if self.mirror is not None:
            self.mirror.newer = "host"
        return (self.array if self._array is None else self._array).view()

    def lend_on(self, device: Device) -> DeviceArray:
        """Return the contents as a live array on a GPU."""
        if shown := self.shown:
            return _start_of(shown.lend_on(device), self.shape)
        self.watch()
        collect([self])
        self.send_to(device)
        array = self.overwrite_on(device)
        self._mirror_on(device).is_lent = True
        self.written_on(device)
        return array

    def watch(self) -> None:
        if shown := self.shown:
            shown.watch()
        elif not self.watched:
            self.watched = True
            self._unsettle()

    def need(self) -> None:
        if shown := self.shown:
            shown.need()
        elif not self.needed:
            self.needed = True
            self._unsettle()

    def owe(self, debtor: Debtor | None) -> None:
        if debtor is not self.debtor:
            self.debtor = debtor
            self._unsettle()

    def follow(self, follower: Follower) -> None:
        if weakref.ref(follower) not in self.followers:
            self._unsettle()
            self.followers.append(weakref.ref(follower, self.followers.remove))

    def unfollow(self, follower: Follower) -> None:
        if weakref.ref(follower) in self.followers:
            self.followers.remove(weakref.ref(follower))

    def resize(self, shape: Shape) -> None:
        """Change the shape. As in Caffe, the flat contents stay unless the storage must grow."""
        if shape == self.shape:
            return
        self._unsettle()
        self.send_to(None)
        if self._array is not None or self.mirror is not None:
            self.overwrite()
        self.shape, self._array, self.debtor = shape, None, None
        for cell in self._led:
            cell.resize(shape)

    def restart(self, shape: Shape) -> None:
        """Become zeros of this shape, unless that is the shape already."""
        if shape != self.shape:
            self.resize(shape)
            self.clear()

    def _mirror_on(self, device: Device) -> Mirror:
        if self.mirror is None or self.mirror.device.number != device.number:
            if self.mirror is not None:
                self.send_to(None)
                self._announce(None)
                self._unsettle()
            self.mirror = Mirror(device, self.dtype)
        return self.mirror

    def _announce(self, writer: Follower | None) -> None:
        for reference in self.followers[:]:
            follower = reference()
            if follower is not writer and follower is not None:
                follower.before_write(self)
        if self.debtor is not None:
            self.owe(None)

    def _unsettle(self) -> None:
        for reference in self.followers[:]:
            if (follower := reference()) is not None:
                follower.unsettle()


def _start_of(array: np.ndarray, shape: Shape) -> np.ndarray:
    return array.ravel()[: math.prod(shape)].reshape(shape)


def collect(cells: Iterable[Cell]) -> None:
    """Bring cells up to date, with one replay for each pass that owes some of them."""
    debts: dict[Debtor, list[Cell]] = {}
    for cell in cells:
        if cell.debtor is not None:
            cell.need()
            debts.setdefault(cell.debtor, []).append(cell)
    for debtor, owed in debts.items():
        debtor.pay(owed)
