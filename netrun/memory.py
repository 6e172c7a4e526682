"""The host's memory: how much there is, and arrays that start on a cache line."""

import contextlib
import functools
from pathlib import Path

import numpy as np

from netrun.errors import NetrunError

CACHE_LINE = 64

# Where a container states its limit, under cgroups 2 and 1.
_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ALWAYS_FITS = 64 << 20
_REMEDY = "use a smaller batch or input. In training, `iter_size` adds up several small batches"


class OutOfMemory(NetrunError, MemoryError):
    pass


def require(size: int, what: str) -> None:
    """Refuse to go on if `what` takes more bytes than the machine has.

    Linux would grant them, and kill the process when it came to use them.
    """
    if size > _ALWAYS_FITS and size > capacity():
        raise OutOfMemory(
            f"{what} needs {_describe(size)} of memory, but there is only {_describe(capacity())}",
            help=_REMEDY,
        )


@functools.cache
def capacity() -> int:
    """Return the bytes of memory and swap, or the container's limit if that is less."""
    import psutil

    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    for name in _LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return int(min(limits))


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def aligned_zeros(count: int, dtype: str) -> np.ndarray:
    """No vector load from the result straddles two cache lines."""
    size = count * np.dtype(dtype).itemsize
    try:
        raw = np.zeros(size + CACHE_LINE, np.uint8)
    except MemoryError:
        message = f"the net needs another {_describe(size)} of memory, which the system refuses"
        raise OutOfMemory(message, help=_REMEDY) from None
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype)


def _describe(size: int) -> str:
    from rich.filesize import decimal

    return decimal(size)
