"""Sums between GPUs, through CuPy's binding of NCCL."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from netrun.cell import Cell
from netrun.errors import NetrunError
from netrun.mirror import Device, DeviceArray
from netrun.parallel.team import T, Team


def is_available() -> bool:
    try:
        with warnings.catch_warnings():
            # CuPy warns if the library is missing.
            warnings.simplefilter("ignore")
            from cupy.cuda import nccl
    except ImportError:
        return False
    return bool(nccl.available)


def new_uid() -> bytes:
    """Return the name under which a group of ranks will find each other."""
    uid: bytes = _library().get_unique_id()
    return uid


class Communicator:
    """Works on a stream of its own, so that the net's stream can go on with the backward pass."""

    def __init__(self, team: Team, uid: bytes, device: Device) -> None:
        self._nccl, self._device = _library(), device
        import cupy

        with device.active():
            self._stream = cupy.cuda.Stream(non_blocking=True)
            try:
                self._comm = self._nccl.NcclCommunicator(team.size, uid, team.rank)
            except self._nccl.NcclError as error:
                raise NetrunError(
                    f"NCCL cannot connect GPU {device.number} to the other ranks: {error}",
                    help="give each rank its own GPU, as `-gpu all` does",
                ) from None
        self._summed: list[Cell] = []

    def start_sum(self, cell: Cell) -> None:
        device = self._device
        cell.send_to(device)
        array = cell.overwrite_on(device)
        with device.active():
            self._stream.wait_event(device.stream.record())
            self._sum_in_place(array)
        self._summed.append(cell)

    def finish_sums(self) -> None:
        with self._device.active():
            self._device.stream.wait_event(self._stream.record())
        while self._summed:
            self._summed.pop().written_on(self._device)

    def sum_on_host(self, array: np.ndarray) -> np.ndarray:
        import cupy

        with self._device.active(), self._stream:
            copy = cupy.asarray(array)
            self._sum_in_place(copy)
            total: np.ndarray = copy.get()
        return total

    def _sum_in_place(self, array: DeviceArray) -> None:
        nccl, address = self._nccl, array.data.ptr
        kind = getattr(nccl, f"NCCL_{array.dtype.name.upper()}")
        self._comm.allReduce(address, address, array.size, kind, nccl.NCCL_SUM, self._stream.ptr)


class NcclTeam(Team):
    """Processes that a pycaffe script has started and numbered itself, with no MPI between them."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size, self.is_connected = rank, size, False

    def connect(self, uid: bytes, device: Device | None) -> None:
        if device is None:
            raise NetrunError(
                "NCCL joins solvers on GPUs, but this one is on the CPU",
                help="call `set_mode_gpu()`, or start the script with `mpiexec -n N`",
            )
        self._communicator, self.is_connected = Communicator(self, uid, device), True

    def broadcast(self, value: T) -> T:
        return self._from(0, value)

    def gather(self, value: T) -> list[T]:
        values = [self._from(rank, value) for rank in range(self.size)]
        return values if self.leads else []

    def sum(self, numbers: Sequence[float]) -> Sequence[float]:
        return list(map(float, self._gpus.sum_on_host(np.array(numbers, float))))

    def start_sum(self, cell: Cell, *, overlapped: bool = False) -> None:
        self._gpus.start_sum(cell)

    def finish_sums(self) -> None:
        self._gpus.finish_sums()

    @property
    def _gpus(self) -> Communicator:
        if not self.is_connected:
            raise NetrunError(
                f"solver {self.rank} of {self.size} has not been joined to the others",
                help="call `NCCL(solver, uid)` first, or start the script with `mpiexec -n N`",
            )
        return self._communicator

    def _from(self, sender: int, value: T) -> T:
        """Return the sender's value: the sum of its bytes and everyone else's zeros."""
        content = pickle.dumps(value) if self.rank == sender else b""
        (length,) = self.sum([len(content)])
        padded = np.frombuffer(content.ljust(int(length), b"\0"), np.uint8)
        received: T = pickle.loads(self._gpus.sum_on_host(padded).tobytes())
        return received


def _library() -> Any:
    if not is_available():
        raise NetrunError(
            "cannot use NCCL: it or CuPy is not installed",
            help="install netrun's `cuda12` or `cuda13` extra. On CPUs, use `mpiexec -n N`",
        )
    from cupy.cuda import nccl

    return nccl
