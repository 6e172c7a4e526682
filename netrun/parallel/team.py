"""What ranks do together. Every rank must make the same calls, in the same order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from netrun.cell import Cell
from netrun.mirror import Device

T = TypeVar("T")


class Team:
    """A process on its own. The subclasses have company."""

    rank, size = 0, 1
    local_rank = 0
    """The rank among those on this host."""
    is_connected = True

    @property
    def leads(self) -> bool:
        """Whether this is the rank that prints and saves."""
        return self.rank == 0

    def broadcast(self, value: T) -> T:
        """Return the value that rank 0 gave."""
        return value

    def gather(self, value: T) -> list[T]:
        """Return each rank's value on rank 0, and an empty list on the others."""
        return [value]

    def sum(self, numbers: Sequence[float]) -> Sequence[float]:
        """Return the sums, over the ranks, of a few numbers."""
        return numbers

    def mean(self, number: float) -> float:
        return self.sum([number])[0] / self.size

    def barrier(self) -> None:
        """Wait for all ranks."""
        self.sum([0])

    def use_device(self, device: Device | None) -> None:
        """Get ready to sum cells that are on this GPU, or on the host for None."""

    def start_sum(self, cell: Cell, *, overlapped: bool = False) -> None:
        """Start to replace a cell by its sum over the ranks. `overlapped`: other work follows."""

    def finish_sums(self) -> None:
        """Make the sums that were started safe to read. They are the same bits on every rank."""

    def report_failure(self, message: str) -> None:
        """Doom all ranks. This returns only on the one that is to print the message."""


ALONE = Team()
