import numpy as _np

from fake_gpu.memory import alloc_pinned as _alloc_pinned


def empty_pinned(shape, dtype=float, order="C"):
    buffer = _alloc_pinned(int(_np.prod(shape)) * _np.dtype(dtype).itemsize)
    return _np.ndarray(shape, dtype, buffer, order=order)


def zeros_pinned(shape, dtype=float, order="C"):
    array = empty_pinned(shape, dtype, order)
    array.fill(0)
    return array
