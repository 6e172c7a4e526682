"""Arrays that start on a cache line, so that no vector load straddles two."""

import numpy as np

CACHE_LINE = 64


def aligned_zeros(count: int, dtype: str) -> np.ndarray:
    size = count * np.dtype(dtype).itemsize
    raw = np.zeros(size + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype)
