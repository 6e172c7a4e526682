"""The part of CuPy that netrun uses, on the CPU. See `fake_gpu`."""

import numpy as _np
from numpy import bool_, float32, float64, int32, int64, uint8, uint32, uint64

from cupy import cuda, lib
from fake_gpu import arrays as _arrays
from fake_gpu import memory as _memory
from fake_gpu.arrays import ndarray
from fake_gpu.kernels import RawModule

__version__ = "14.3.0"

_UFUNCS = """abs absolute add bitwise_and bitwise_or bitwise_xor divide equal exp floor floor_divide
    greater greater_equal isfinite isnan less less_equal log maximum minimum multiply negative
    not_equal power right_shift sqrt subtract tanh"""
globals().update({name: _arrays.ufunc(getattr(_np, name)) for name in _UFUNCS.split()})


def get_default_memory_pool():
    return _memory.pool


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def full(shape, fill_value, dtype=None, order="C"):
    array = empty(shape, dtype or _np.asarray(fill_value).dtype, order)
    array.fill(fill_value)
    return array


def zeros(shape, dtype=float, order="C"):
    return full(shape, 0, dtype, order)


def empty_like(prototype, dtype=None):
    return empty(prototype.shape, dtype or prototype.dtype)


def zeros_like(a, dtype=None):
    return zeros(a.shape, dtype or a.dtype)


def asarray(a, dtype=None, order=None, *, blocking=False):
    if not isinstance(a, ndarray) and hasattr(a, "__cuda_array_interface__"):
        a = _from_interface(a, a.__cuda_array_interface__)
    if isinstance(a, ndarray):
        return a.astype(dtype or a.dtype, order or "K", copy=False)
    host = _np.asarray(a, dtype)
    if not host.ndim:
        return full((), host, host.dtype)
    # As in CuPy, an array in Fortran's order keeps it.
    if host.flags.fnc and order != "C":
        return asarray(host.T, blocking=blocking).T
    array = empty(host.shape, host.dtype)
    array.set(host)
    if blocking:
        cuda.get_current_stream().synchronize()
    return array


def _from_interface(owner, interface):
    address = interface["data"][0]
    if stream := interface.get("stream"):
        cuda.runtime.streamSynchronize(stream)
    memory = _memory.UnownedMemory(address, 1, owner)
    pointer = cuda.MemoryPointer(memory, 0)
    return ndarray(interface["shape"], interface["typestr"], pointer, interface.get("strides"))


def from_dlpack(array):
    if array.__dlpack_device__()[0] != 2:
        raise TypeError("CPU arrays cannot be directly imported to CuPy")
    return array.__dlpack__(stream=cuda.get_current_stream().ptr or 1)._array.view()


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    return a.get(stream, order, out, blocking) if isinstance(a, ndarray) else _np.asarray(a)


def ascontiguousarray(a, dtype=None):
    array = a.astype(dtype or a.dtype, "C", copy=False)
    return array if array.ndim else array.reshape(1)


def copyto(dst, src):
    _arrays.update(_np.copyto, dst, src)


def broadcast_to(array, shape):
    return array._view(_np.broadcast_to(array._host, shape))


def ravel(a):
    return a.ravel()


def matmul(x1, x2):
    return x1 @ x2


def arange(start, stop=None, step=1, dtype=None):
    return _arrays.compute(_np.arange, start, stop, step, dtype=dtype)


def indices(dimensions, dtype=int):
    return _arrays.compute(_np.indices, dimensions, dtype)


def where(condition, x, y):
    return _arrays.compute(_np.where, condition.astype("?", copy=False), x, y)


def concatenate(tup, axis=0):
    if not all(isinstance(part, ndarray) for part in tup):
        raise TypeError("Only cupy arrays can be concatenated")
    return _arrays.compute(_np.concatenate, tup, axis)


def pad(array, pad_width, mode="constant", **kwargs):
    return _arrays.compute(_np.pad, array, pad_width, mode, **kwargs)


def take_along_axis(a, indices, axis):
    """Positions out of range wrap around, where NumPy raises."""
    return _arrays.compute(lambda x, i: _np.take_along_axis(x, i % x.shape[axis], axis), a, indices)
