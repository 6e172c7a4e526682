"""Ranks that `mpiexec` or `srun` has started."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from functools import partial
from types import TracebackType
from typing import NamedTuple, NoReturn

import numpy as np
from mpi4py import MPI

from netrun.backends.cpu.pool import thread_count
from netrun.cell import Cell
from netrun.errors import NetrunError
from netrun.logs import log
from netrun.mirror import Device
from netrun.parallel import nccl
from netrun.parallel.team import T, Team

PATIENCE = 3.0
"""The seconds for which a rank that has failed leaves it to rank 0 to say so."""

_yield_core = getattr(os, "sched_yield", partial(time.sleep, 0))


class _Farewell(NamedTuple):
    """A rank's last message. It goes to rank 0, whose own goes to rank 1."""

    rank: int
    calls: int
    error: str | None


class MpiTeam(Team):
    """No call blocks inside MPI until all ranks have come, so each can hear that one never will."""

    def __init__(self, launched: int) -> None:
        self._comm = MPI.COMM_WORLD.Dup()
        self.rank, self.size = self._comm.rank, self._comm.size
        if self.size != launched:
            raise NetrunError(
                f"netrun was started as {launched} processes, but MPI counts {self.size}",
                help="use the `mpiexec` of the MPI that mpi4py loads, or give `srun` its `--mpi`",
            )
        host = self._comm.Split_type(MPI.COMM_TYPE_SHARED)
        self.local_rank = host.rank
        _share_cores(host)
        self._calls, self._has_failed = 0, False
        self._farewells: list[_Farewell] = []
        self._sums: list[MPI.Request] = []
        self._sums_finished: threading.Event | None = None
        self._gpus: nccl.Communicator | None = None
        self._print_exception, sys.excepthook = sys.excepthook, self._on_exception
        atexit.register(self._leave)

    def broadcast(self, value: T) -> T:
        self.barrier()
        received: T = self._comm.bcast(value)
        return received

    def gather(self, value: T) -> list[T]:
        self.barrier()
        return self._comm.gather(value) or []

    def sum(self, numbers: Sequence[float]) -> Sequence[float]:
        array = np.array(numbers, float)
        self._wait([self._comm.Iallreduce(MPI.IN_PLACE, array)])
        return list(map(float, array))

    def use_device(self, device: Device | None) -> None:
        if self._gpus is not None:
            return
        (ready,) = self.sum([device is not None and nccl.is_available()])
        if device is not None and ready == self.size:
            uid = self.broadcast(nccl.new_uid() if self.leads else b"")
            self._gpus = nccl.Communicator(self, uid, device)
        elif device is not None:
            log.warning("NCCL is missing on some rank, so gradients go through the hosts' memory.")

    def start_sum(self, cell: Cell, *, overlapped: bool = False) -> None:
        if self._gpus is not None:
            self._gpus.start_sum(cell)
            return
        cell.read()
        self._sums.append(self._comm.Iallreduce(MPI.IN_PLACE, cell.overwrite()))
        if overlapped and not self._sums_finished and MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            self._sums_finished = finished = threading.Event()
            threading.Thread(target=self._keep_moving, args=[finished], daemon=True).start()

    def finish_sums(self) -> None:
        if self._gpus is not None:
            self._gpus.finish_sums()
        if self._sums_finished:
            self._sums_finished.set()
        sums, self._sums, self._sums_finished = self._sums, [], None
        self._wait(sums)

    def report_failure(self, message: str) -> None:
        self._has_failed = True
        if self.leads:
            return
        sending = self._comm.isend(_Farewell(self.rank, self._calls, message), 0)
        # If rank 0 is busy and many have failed, the first to lose patience ends the rest.
        deadline = time.monotonic() + PATIENCE * (1 + self.rank / self.size)
        # The only farewell that comes here is that of rank 0.
        while time.monotonic() < deadline and not self._farewells:
            sending.Test()
            time.sleep(0.01)
        print(f"error: rank {self.rank}: {message}", file=sys.stderr)
        self._abort()

    def _wait(self, requests: list[MPI.Request]) -> None:
        self._calls += 1
        while not MPI.Request.Testall(requests):
            if self._comm.Iprobe():
                self._farewells.append(self._comm.recv())
            for rank, calls, error in self._farewells:
                if error is not None:
                    raise NetrunError(f"rank {rank}: {error}")
                if calls < self._calls:
                    raise NetrunError(f"rank {rank} has ended, while the others still need it")
            # MPI's own waits spin, which starves a rank or a prefetching thread on the same core.
            _yield_core()

    def _keep_moving(self, finished: threading.Event) -> None:
        """MPI moves data only while it is being called."""
        while not finished.wait(0.0002):
            self._comm.Iprobe()

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        self.report_failure("".join(traceback.format_exception(error)).rstrip())
        self._print_exception(kind, error, frames)

    def _leave(self) -> None:
        if MPI.Is_finalized():
            return
        if self._has_failed:
            self._abort()
        self._comm.send(_Farewell(self.rank, self._calls, None), int(self.leads))
        # MPI complains of messages that nobody has taken.
        expected = {0: self.size - 1, 1: 1}.get(self.rank, 0)
        for _ in range(expected - len(self._farewells)):
            self._comm.recv()

    def _abort(self) -> NoReturn:
        sys.stdout.flush()
        sys.stderr.flush()
        # The launcher needs a moment to pass the message on. MPI's own would only bury it.
        time.sleep(0.2)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        self._comm.Abort(1)


def _share_cores(host: MPI.Comm) -> None:
    """Divide this rank's threads between the ranks of its host that may run on the same cores."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    rivals = sum(not cores.isdisjoint(others) for others in host.allgather(cores))
    if not os.environ.get("NETRUN_THREADS", "").strip():
        os.environ["NETRUN_THREADS"] = str(max(thread_count() // rivals, 1))
