"""CuPy's array: NumPy does the work, but the host cannot reach the numbers."""

import math
import operator

import numpy as np

from fake_gpu import machine, memory, require, require_device, thread
from fake_gpu.streams import finish_device, get_current_stream, queue_for, queue_of


class Device:
    def __init__(self, device=None):
        self.id = thread.device if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __enter__(self):
        outer = thread.device
        self.use()
        thread.outer_devices.append(outer)
        return self

    def __exit__(self, *error):
        thread.device = thread.outer_devices.pop()

    def use(self):
        machine.check_device(self.id)
        thread.device = self.id
        return self

    @property
    def compute_capability(self):
        machine.check_device(self.id)
        return "90"

    def synchronize(self):
        machine.host_waits += 1
        finish_device(self.id)


def _unwrap(item, blocks):
    """Return `item` with NumPy's arrays for CuPy's, whose memory is added to `blocks`."""
    if isinstance(item, ndarray):
        blocks.append(item.data.mem._block)
        return item._host
    if isinstance(item, np.ndarray):
        raise TypeError(f"Unsupported type {type(item)}")
    return type(item)(_unwrap(x, blocks) for x in item) if type(item) in (list, tuple) else item


def compute(function, *args, **options):
    """Return a new array. Its shape is not known beforehand, so the stream catches up at once."""
    blocks, queue = [], queue_for()
    operands = _unwrap(args, blocks)
    for block in blocks:
        require_device(block.device, "an array")
    if queue.capture:
        memory.alloc(1)
    machine.array_operations += 1
    queue.finish()
    with np.errstate(all="ignore"):
        host = np.asarray(function(*operands, **options))
    result = ndarray(host.shape, host.dtype)
    result._host[...] = host
    return result


def update(function, *args):
    """Queue a function that writes into arrays that exist."""
    blocks = []
    operands = _unwrap(args, blocks)
    machine.array_operations += 1

    def work():
        with np.errstate(all="ignore"):
            function(*operands)

    queue_for().submit(work, blocks)


def _of_host(name):
    return property(lambda self: getattr(self._host, name))


class ndarray:
    __array_ufunc__ = None
    __hash__ = None
    shape, dtype, strides, flags = map(_of_host, ["shape", "dtype", "strides", "flags"])
    size, ndim, nbytes, itemsize = map(_of_host, ["size", "ndim", "nbytes", "itemsize"])

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        shape, dtype = tuple(shape) if np.iterable(shape) else (shape,), np.dtype(dtype)
        if dtype.kind not in "biufc":
            raise ValueError(f"Unsupported dtype {dtype}")
        if any(operator.index(size) < 0 for size in shape):
            raise ValueError("Negative dimensions are not allowed")
        self.data = memptr or memory.alloc(math.prod(shape) * dtype.itemsize)
        block = self.data.mem._block
        offset = self.data.ptr - block.ptr if math.prod(shape) else 0
        self._host = np.ndarray(shape, dtype, block.bytes, offset, strides, order)

    def _view(self, host):
        view = object.__new__(ndarray)
        shift = host.ctypes.data - self._host.ctypes.data if host.size else 0
        view._host, view.data = host, self.data + shift
        return view

    @property
    def device(self):
        return Device(self.data.device_id)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def get(self, stream=None, order="C", out=None, blocking=True):
        if out is None:
            out = np.empty(self.shape, self.dtype)
        self._check_host_side(out)
        if not out.flags.c_contiguous:
            raise RuntimeError("`out` cannot be specified when copying to non-contiguous ndarray")
        stream = stream or get_current_stream()
        with self.device, stream:
            source = self if self.flags.c_contiguous else self.copy()
            memory.download(out.ctypes.data, source.data.ptr, self.nbytes, queue_for(), blocking)
        return out

    def set(self, arr, stream=None):
        self._check_host_side(arr)
        if not self.flags.c_contiguous:
            raise RuntimeError("Cannot set to non-contiguous array")
        arr, stream = np.ascontiguousarray(arr), stream or get_current_stream()
        with self.device:
            memory.upload(self.data.ptr, arr.ctypes.data, self.nbytes, queue_for(stream))

    def _check_host_side(self, host):
        if not isinstance(host, np.ndarray) or host.dtype != self.dtype:
            raise TypeError(f"the host's side must be a numpy.ndarray of {self.dtype}")
        if host.shape != self.shape:
            raise ValueError(f"Shape mismatch: {self.shape} and {host.shape}")

    def item(self):
        return self.get().item()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __len__(self):
        return len(self._host)

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if any(isinstance(entry, ndarray | list) for entry in key):
            return compute(operator.getitem, self, key)
        # With an ellipsis, NumPy too gives a view of a single element.
        return self._view(self._host[key if ... in key else (*key, ...)])

    def __setitem__(self, key, value):
        target = self[key]
        require(target.data.mem is self.data.mem, "the stand-in assigns only to slices")
        if not isinstance(value, ndarray):
            target.fill(value)
            return
        np.broadcast_to(value._host, (1,) * (value.ndim - target.ndim) + target.shape)
        update(operator.setitem, target, ..., value)

    def fill(self, value):
        if np.ndim(value):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        update(np.ndarray.fill, self, np.asarray(value, self.dtype)[()])

    def astype(self, dtype, order="K", casting=None, subok=None, copy=True):
        if not copy and self.dtype == dtype and (order == "K" or self.flags[order]):
            return self
        strides = np.empty_like(self._host, dtype, order).strides
        result = ndarray(self.shape, dtype, strides=strides)
        result[...] = self
        return result

    def copy(self, order="C"):
        return self.astype(self.dtype, order)

    def reshape(self, *shape):
        host = self._host.reshape(*shape)
        if host.size and not np.may_share_memory(host, self._host):
            return self.copy().reshape(*shape)
        return self._view(host)

    def ravel(self):
        return (self if self.flags.c_contiguous else self.copy()).reshape(-1)

    def view(self, dtype=None):
        return self._view(self._host.view(dtype or self.dtype))

    def transpose(self, *axes):
        return self._view(self._host.transpose(*axes))

    T = property(transpose)

    def sum(self, axis=None, dtype=None, *, keepdims=False):
        return compute(np.sum, self, axis, dtype, keepdims=keepdims)

    def __matmul__(self, other):
        queue_for().refuse_in_capture("calling cuBLAS through CuPy")
        return compute(np.matmul, self, other)

    @property
    def __cuda_array_interface__(self):
        interface = self._host.__array_interface__
        return interface | {"version": 3, "stream": get_current_stream().ptr or 1}

    def __dlpack_device__(self):
        return 2, self.data.device_id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        """Only `cupy.from_dlpack` can read this capsule, as only a GPU could read the real one."""
        producer = queue_for()
        if stream != -1 and (consumer := queue_of(stream or 1)) is not producer:
            consumer.follow(producer, producer.end)
        return Capsule(self)


class Capsule:
    def __init__(self, array):
        self._array = array


class ufunc:
    def __init__(self, function):
        self._function = function

    def __call__(self, *args, out=None):
        if len(args) > self._function.nin:
            *args, out = args
        if out is None:
            return compute(self._function, *args)
        update(self._function, *args, out)
        return out

    def at(self, a, indices, b=None):
        """Positions out of range wrap around, where NumPy raises."""
        if a.dtype.char not in "ilILefd":
            raise TypeError(f"cupy.add.at does not support {a.dtype}")

        def scatter(a, indices, b):
            wrapped = tuple(entry % size for entry, size in zip(indices, a.shape, strict=False))
            self._function.at(a, wrapped, b)

        update(scatter, a, indices if isinstance(indices, tuple) else (indices,), b)


def _add_operator(name, function):
    call = ufunc(function)
    setattr(ndarray, f"__{name}__", lambda *operands: call(*operands))
    if name in _ARITHMETIC:
        setattr(ndarray, f"__r{name}__", lambda self, other: call(other, self))
        setattr(ndarray, f"__i{name}__", lambda self, other: call(self, other, self))


def _reduction(function):
    def method(self, axis=None, *, keepdims=False):
        return compute(function, self, axis, keepdims=keepdims)

    return method


_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
_OTHERS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "neg": np.negative,
    "abs": np.abs,
    "invert": np.invert,
}
for _name, _function in (_ARITHMETIC | _OTHERS).items():
    _add_operator(_name, _function)
for _name in ["max", "min", "argmax", "all", "any"]:
    setattr(ndarray, _name, _reduction(getattr(np, _name)))
