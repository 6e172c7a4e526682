"""pycaffe's functions for the process as a whole: its log, its clock and its peers."""

from __future__ import annotations

import logging
import os
import sys
import time

from netrun import devices, logs
from netrun.errors import NetrunError
from netrun.net.net import IdleHook
from netrun.parallel import ALONE, adopt, current_team, nccl
from netrun.parallel.launch import launched_ranks
from netrun.solver import Solver


class Timer:
    """A stopwatch. Reading `ms` stops it."""

    def __init__(self) -> None:
        self._started: float | None = None
        self._seconds = 0.0

    def start(self) -> None:
        if self._started is None:
            devices.wait()
            self._started = time.perf_counter()

    def stop(self) -> None:
        if self._started is not None:
            devices.wait()
            self._seconds, self._started = time.perf_counter() - self._started, None

    @property
    def ms(self) -> float:
        """The milliseconds from the latest `start` to its `stop`."""
        self.stop()
        return 1000 * self._seconds


class _Fallback(logging.Handler):
    """Writes to stderr, unless the program has made its own arrangements for the log."""

    def emit(self, record: logging.LogRecord) -> None:
        if logs.log.handlers == [self] and not logging.getLogger().handlers and sys.stderr:
            print(self.format(record), file=sys.stderr)


_fallback = _Fallback()


def init_log(level: int | None = None, stderr: bool = True) -> None:
    """Print Caffe's log lines, from `level` (0 info to 3 fatal; by default GLOG_minloglevel) on.

    They always go to stderr: netrun writes no log files unasked.
    """
    if level is None:
        setting = os.environ.get("GLOG_minloglevel", "").strip()  # noqa: SIM112
        level = int(setting) if setting.isdecimal() else 0
    _fallback.setFormatter(logs.GlogFormatter())
    logs.log.addHandler(_fallback)
    # Under the `netrun` command, a Python layer's `import caffe` must not change the level.
    if logs.log.handlers == [_fallback]:
        logs.log.setLevel(logs.GLOG_LEVELS[min(max(level, 0), 3)])


def log(message: str) -> None:
    """Add a line to the log."""
    logs.log.info("%s", message, stacklevel=2)


def solver_count() -> int:
    """Return the number of ranks that train together."""
    return current_team().size


def solver_rank() -> int:
    return current_team().rank


def set_solver_count(count: int) -> None:
    """Say how many processes `NCCL` will join. 1 makes a process under `mpiexec` train alone."""
    if count < 1:
        raise NetrunError(f"cannot train with {count} solvers")
    if count == 1:
        adopt(ALONE)
    elif count != solver_count():
        adopt(nccl.NcclTeam(solver_rank(), count))


def set_solver_rank(rank: int) -> None:
    if rank != solver_rank():
        adopt(nccl.NcclTeam(rank, solver_count()))


def set_multiprocess(value: bool) -> None:
    """Say whether each solver has a process of its own. In netrun it always has."""


def has_nccl() -> bool:
    return nccl.is_available()


class NCCL(IdleHook):
    """Joins the solvers of processes that a script has started. `mpiexec` has joined its own."""

    def __init__(self, solver: Solver, uid: bytes) -> None:
        self._solver = solver
        if isinstance(solver.team, nccl.NcclTeam) and not solver.team.is_connected:
            solver.team.connect(uid, solver.net.assembly.device)

    @staticmethod
    def new_uid() -> bytes:
        """Return what every process of one group must pass as `uid`."""
        return b"" if launched_ranks() > 1 and not has_nccl() else nccl.new_uid()

    def bcast(self) -> None:
        """Give every solver the weights of the first."""
        self._solver.synchronize()
