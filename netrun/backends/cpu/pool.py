"""The threads that run kernels: Python daemon threads that stay inside generated code."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from netrun.backends.cpu import jit, runtime
from netrun.backends.cpu.target import host_target
from netrun.errors import NetrunError
from netrun.memory import aligned_zeros

MAX_THREADS = 1024
CGROUP = Path("/sys/fs/cgroup")
# Where a container states its quota and the period of that, under cgroups 2 and 1.
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])

_ENTRY = ctypes.CFUNCTYPE(
    ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p
)
_NO_POOL = ctypes.c_void_p(None)


def thread_count() -> int:
    """Return NETRUN_THREADS, or else the cores that affinity and the container's quota allow."""
    if setting := os.environ.get("NETRUN_THREADS", "").strip():
        if not setting.isdecimal() or not 1 <= int(setting) <= MAX_THREADS:
            raise NetrunError(
                f"NETRUN_THREADS is `{setting}`, not a number from 1 to {MAX_THREADS}"
            )
        return int(setting)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):
            words = " ".join((CGROUP / name).read_text() for name in names).split()
            quota, period = map(int, words)
            if quota > 0:
                cores = min(cores or 1, math.ceil(quota / period))
    return cores or 1


def runner(first_step: int, end: int, threads: int) -> Callable[[], int]:
    """Return a function that runs a table of steps, and returns 1 if a flag stopped it."""
    if first_step == end:
        return lambda: 0
    # Converted once, because that takes as long as the call itself.
    table = (ctypes.c_int64(0), ctypes.c_void_p(first_step), ctypes.c_void_p(end))
    if threads == 1:
        return functools.partial(_entry(), _NO_POOL, *table)
    return lambda: _pool(threads).run(table)


@functools.cache
def _entry() -> Callable[..., int]:
    return _ENTRY(jit.load_for_good("runtime", runtime.runtime_module, host_target()))


class _Pool:
    def __init__(self, threads: int) -> None:
        self._entry, self._threads = _entry(), threads
        self._in_use = threading.Lock()
        self._address = ctypes.c_void_p(self._start())

    def run(self, table: tuple[object, ...]) -> int:
        # A second caller runs alone rather than wait: it is keeping a core busy in any case.
        if not self._in_use.acquire(blocking=False):
            return self._entry(_NO_POOL, *table)
        try:
            return self._entry(self._address, *table)
        finally:
            self._in_use.release()

    def _start(self) -> int:
        api = ctypes.pythonapi
        new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", api))
        hold = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
            ("PyThread_acquire_lock", api)
        )
        words = aligned_zeros(runtime.THREAD_BASE + runtime.THREAD_WORDS * self._threads, "uint64")
        # Never freed, because the workers outlive the interpreter.
        api.Py_IncRef(ctypes.py_object(words))
        words[runtime.THREADS] = self._threads
        for word, function in (
            (runtime.ACQUIRE, api.PyThread_acquire_lock_timed),
            (runtime.RELEASE, api.PyThread_release_lock),
            (runtime.YIELD, _yield_function()),
        ):
            words[word] = ctypes.cast(function, ctypes.c_void_p).value
        for thread in range(self._threads):
            lock = new_lock()
            hold(lock, 0)
            words[runtime.THREAD_BASE + runtime.THREAD_WORDS * thread + runtime.LOCK] = lock
        address: int = words.ctypes.data
        for thread in range(1, self._threads):
            arguments = (address, thread, None, None)
            threading.Thread(target=self._entry, args=arguments, name="netrun", daemon=True).start()
        return address


def _yield_function() -> Any:
    if sys.platform == "win32":
        return ctypes.windll.kernel32.SwitchToThread
    return ctypes.CDLL(None).sched_yield


@functools.cache
def _pool(threads: int) -> _Pool:
    return _Pool(threads)


if hasattr(os, "register_at_fork"):
    # Threads do not survive a fork, so the child starts its own.
    os.register_at_fork(after_in_child=_pool.cache_clear)
