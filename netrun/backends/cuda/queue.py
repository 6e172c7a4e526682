"""One net's way to a GPU: its copies in both directions, and the flag that its alarms raise."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from contextlib import AbstractContextManager

import cupy
import cupyx
import numpy as np

from netrun.backends.cuda.gpu import Gpu
from netrun.backends.cuda.mapping import MOST_SPLIT_BLOCKS
from netrun.mirror import DeviceArray

PIECE_WORDS = 2**21
FEWEST_SLOTS, MOST_SLOTS = 4, 48
"""Of one size: enough for a few small batches, or for the pieces of two large ones."""
BLOCK = 256

# Once the flag is up, no input changes: the GPU keeps the batch that raised it, for the error.
_PLACE_WORD = """
extern "C" __global__ void KERNEL(const unsigned* control, unsigned* target, unsigned word) {
  if (!control[0]) *target = word;
}
"""
_PLACE_WORDS = """
extern "C" __global__ void KERNEL(
    const unsigned* control, unsigned* target, const unsigned* words, unsigned count) {
  const unsigned n = blockIdx.x * blockDim.x + threadIdx.x;
  if (n < count && !control[0]) target[n] = words[n];
}
"""


class _Slot:
    """The stages of an upload, whose target the previous step may still be reading."""

    def __init__(self, words: int, gpu: Gpu) -> None:
        self.pinned = cupyx.empty_pinned(words, np.uint32)
        self.staged = cupy.empty(words, np.uint32)
        self.arrived, self.vacated = (cupy.cuda.Event(disable_timing=True) for _ in range(2))
        # Work that is still queued may be using the memory that the pool has just handed out.
        self.vacated.record(gpu.stream)


class Queue:
    def __init__(self, number: int) -> None:
        self.number, self.gpu = number, Gpu.numbered(number)
        self.stream = self.gpu.stream
        self._slots: defaultdict[int, deque[_Slot]] = defaultdict(deque)
        with self.active():
            self.control = cupy.zeros(1 + MOST_SPLIT_BLOCKS, np.uint32)
            """The flag, then a count for each sum that several blocks share."""
            self._place_word, self._place_words = self.gpu.load([_PLACE_WORD, _PLACE_WORDS])

    def active(self) -> AbstractContextManager[None]:
        return self.gpu.active()

    def allocate(self, count: int, dtype: str) -> DeviceArray:
        with self.active():
            return cupy.empty(count, dtype)

    def upload(self, target: DeviceArray, source: np.ndarray) -> None:
        words = source.reshape(-1).view(np.uint32)
        with self.active():
            if words.size == 1:
                self._place_word((1,), (1,), (address(self.control), address(target), words[0]))
                return
            for start in range(0, words.size, PIECE_WORDS):
                self._upload_piece(address(target, 4 * start), words[start : start + PIECE_WORDS])

    def download(self, target: np.ndarray, source: DeviceArray) -> None:
        with self.active():
            source.get(out=target)

    def copy(self, array: DeviceArray) -> DeviceArray:
        with self.active():
            return array.copy()

    def clear(self, array: DeviceArray) -> None:
        with self.active():
            array.fill(0)

    def wait(self) -> bool:
        with self.active():
            is_halted = self.control[:1].get()[0]
            if is_halted:
                self.control.fill(0)
        return not is_halted

    def _upload_piece(self, target: np.uint64, words: np.ndarray) -> None:
        runtime, gpu, slot = cupy.cuda.runtime, self.gpu, self._vacant_slot(words.size)
        slot.pinned[: words.size] = words
        route = slot.staged.data.ptr, slot.pinned.ctypes.data
        runtime.memcpyAsync(*route, words.nbytes, runtime.memcpyHostToDevice, gpu.copy_stream.ptr)
        slot.arrived.record(gpu.copy_stream)
        gpu.stream.wait_event(slot.arrived)
        arguments = address(self.control), target, address(slot.staged), np.uint32(words.size)
        self._place_words((math.ceil(words.size / BLOCK),), (BLOCK,), arguments)
        slot.vacated.record(gpu.stream)

    def _vacant_slot(self, words: int) -> _Slot:
        size = 1 << (words - 1).bit_length()
        slots = self._slots[size]
        is_full = len(slots) >= (MOST_SLOTS if size == PIECE_WORDS else FEWEST_SLOTS)
        if slots and (is_full or slots[0].vacated.done):
            slots.rotate(-1)
        else:
            slots.append(_Slot(size, self.gpu))
        slots[-1].vacated.synchronize()
        return slots[-1]


def address(array: DeviceArray, offset: int = 0) -> np.uint64:
    """Return a kernel's pointer argument, `offset` bytes into an array."""
    return np.uint64(array.data.ptr + offset)
