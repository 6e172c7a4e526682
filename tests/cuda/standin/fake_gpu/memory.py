"""Device memory, pinned memory, and the copies between them."""

import ctypes
import mmap
import weakref
from contextlib import contextmanager

import numpy as np

from fake_gpu import Misuse, current_device, machine, require, thread
from fake_gpu.streams import queue_for

ALIGNMENT = 256
POISON = 0xFF  # NaN as a float, -1 as an integer.
_live = set()
_pinned = weakref.WeakValueDictionary()
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(
            f"Out of memory allocating {size:,} bytes (allocated so far: {total:,} bytes)."
        )


class Block:
    """Poisoned bytes between two pages that cannot be touched. Queued work keeps them mapped."""

    def __init__(self, size):
        page = mmap.PAGESIZE
        inner = size + -size % page
        pages = np.frombuffer(mmap.mmap(-1, inner + 2 * page, mmap.MAP_PRIVATE), np.uint8)
        for guard in (0, page + inner):
            _mprotect(pages.ctypes.data + guard, page, 0)
        usable = pages[page:-page]
        usable.fill(POISON)
        start = (inner - size) // ALIGNMENT * ALIGNMENT
        self.margins = usable[:start], usable[start + size :]
        self.bytes = usable[start : start + size]
        self.ptr, self.size = self.bytes.ctypes.data if size else 0, size
        self.device, self.freed = current_device(), False

    def overrun(self):
        return any(margin.tobytes().strip(b"\xff") for margin in self.margins)


class Memory:
    """Owns a block, and frees it when the last array of it goes."""

    def __init__(self, size):
        self._queue = queue_for()
        self._queue.refuse_in_capture("allocation")
        if size + (used := used_bytes()) > machine.memory_limit:
            raise OutOfMemoryError(size, used)
        machine.allocations += 1
        self._block = Block(size)
        self.ptr, self.size, self.device_id = self._block.ptr, size, self._block.device
        _live.add(self._block)
        weakref.finalize(self, _free, self._block, self._queue).atexit = False


def _free(block, queue):
    block.freed = True
    _live.discard(block)
    # CuPy's pool may hand the bytes out again at once, to work on the stream that allocated them.
    remains = weakref.ref(block)
    queue.waiting.append(lambda: (block := remains()) and block.bytes.fill(POISON))


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self._block, self._owner = block_at(ptr, size), owner
        self.ptr, self.size, self.device_id = ptr, size, self._block.device


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    def __int__(self):
        return self.ptr


class MemoryPool:
    def malloc(self, size):
        return MemoryPointer(Memory(size), 0)

    def used_bytes(self):
        return used_bytes()

    def free_all_blocks(self, stream=None):
        queue_for().refuse_in_capture("freeing memory")


pool = MemoryPool()


def alloc(size):
    return (thread.allocator or pool.malloc)(size)


@contextmanager
def using_allocator(allocator=None):
    outer, thread.allocator = thread.allocator, allocator
    try:
        yield
    finally:
        thread.allocator = outer


def used_bytes():
    return sum(block.size for block in _live.copy() if block.device == thread.device)


def _find(address):
    return next((b for b in _live.copy() if b.ptr <= address < b.ptr + b.size), None)


def block_at(address, size=1, what="an address"):
    block = _find(address)
    if not block or address + size > block.ptr + block.size:
        raise Misuse(f"{what} ({size} bytes at {address:#x}) is not in live device memory")
    return block


def floats_at(address, shape, strides, what):
    """Return a strided view of device memory, and its block. Strides count floats."""
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    block = block_at(address, 4 * count, what)
    steps = [4 * stride for stride in strides]
    return np.ndarray(shape, np.float32, block.bytes, address - block.ptr, steps), block


def bytes_at(address, size, what="a copy's device side"):
    block = block_at(address, size, what)
    return block.bytes[address - block.ptr :][:size], block


def alloc_pinned(size):
    queue_for().refuse_in_capture("allocation")
    buffer = np.full(size, POISON, np.uint8)
    _pinned[buffer.ctypes.data] = buffer
    return buffer


def _host_bytes(address, size):
    """Return host memory, and whether it is pinned."""
    require(not _find(address), "a copy's host side is device memory")
    for start, buffer in list(_pinned.items()):
        if start <= address < start + buffer.size:
            require(address + size <= start + buffer.size, "a copy overruns its pinned buffer")
            return buffer[address - start :][:size], True
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8), False


def _copy(queue, target, source, *blocks):
    queue.submit(lambda: np.copyto(target, source), blocks)


def upload(target, source, size, queue):
    """Pinned memory is read when the copy runs, and any other before the call returns."""
    queue.refuse_in_capture("a copy from the host")
    machine.uploads += 1
    if size:
        (device, block), (host, pinned) = bytes_at(target, size), _host_bytes(source, size)
        _copy(queue, device, host if pinned else host.copy(), block)


def download(target, source, size, queue, blocking=False):
    queue.refuse_in_capture("a copy to the host")
    machine.downloads += 1
    if size:
        (device, block), (host, pinned) = bytes_at(source, size), _host_bytes(target, size)
        _copy(queue, host, device, block)
        if blocking or not pinned:
            queue.synchronize()


def copy_on_device(target, source, size, queue):
    require(abs(target - source) >= size, "the two sides of a copy overlap")
    if size:
        views, blocks = zip(bytes_at(target, size), bytes_at(source, size), strict=True)
        _copy(queue, *views, *blocks)
