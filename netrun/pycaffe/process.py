"""pycaffe's functions for the process as a whole: its log, its clock and its peers."""

from __future__ import annotations

import logging
import os
import sys
import time

from netrun import logs
from netrun.errors import NetrunError


class Timer:
    """A stopwatch. Reading `ms` stops it."""

    def __init__(self) -> None:
        self._started: float | None = None
        self._seconds = 0.0

    def start(self) -> None:
        if self._started is None:
            self._started = time.perf_counter()

    def stop(self) -> None:
        if self._started is not None:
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
    return 1


def solver_rank() -> int:
    return 0


def set_solver_count(count: int) -> None:
    if count != solver_count():
        raise _alone(f"use {count} solvers")


def set_solver_rank(rank: int) -> None:
    if rank != solver_rank():
        raise _alone(f"be the solver of rank {rank}")


def set_multiprocess(value: bool) -> None:
    """Say whether each solver has a process of its own, which with one solver changes nothing."""


def has_nccl() -> bool:
    return False


class NCCL:
    """Joins solvers on several GPUs, where `has_nccl()` holds."""

    def __init__(self, solver: object, uid: bytes) -> None:
        raise _alone("use NCCL")

    @staticmethod
    def new_uid() -> bytes:
        raise _alone("use NCCL")


def _alone(action: str) -> NetrunError:
    return NetrunError(
        f"cannot {action}: netrun trains with one solver in one process",
        help="`iter_size: n` in the solver gives the batch of n solvers",
    )
