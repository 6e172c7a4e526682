"""NCCL's all-reduce between the processes of one machine, which meet in a folder."""

import itertools
import os
import tempfile
import time
from operator import index
from pathlib import Path

import numpy as np

from fake_gpu import current_device, machine, require, require_device
from fake_gpu.memory import bytes_at
from fake_gpu.streams import queue_of

available = "nccl" not in machine.missing_libraries

NCCL_UINT8, NCCL_FLOAT32, NCCL_FLOAT64 = 1, 7, 8
NCCL_SUM = 0

_TYPES = {NCCL_UINT8: np.uint8, NCCL_FLOAT32: np.float32, NCCL_FLOAT64: np.float64}
_PATIENCE = 120


class NcclError(RuntimeError):
    pass


def get_unique_id():
    return os.fsencode(Path(tempfile.mkdtemp(prefix="nccl")).name).ljust(128, b"\0")


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        require(isinstance(commId, bytes) and len(commId) == 128, "that is no unique id")
        self._folder = Path(tempfile.gettempdir(), os.fsdecode(commId.rstrip(b"\0")))
        self._size, self._rank, self._device = index(ndev), index(rank), current_device()
        self._calls = itertools.count()
        if len(set(self._meet("start", bytes([self._device])))) < ndev:
            raise NcclError("NCCL_ERROR_INVALID_USAGE: invalid usage")

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        require_device(self._device, "a communicator")
        require(op == NCCL_SUM, "the stand-in only sums")
        kind, call = np.dtype(_TYPES[datatype]), next(self._calls)
        size = index(count) * kind.itemsize
        (source, read), (target, written) = (bytes_at(index(x), size) for x in (sendbuf, recvbuf))

        def work():
            parts = self._meet(call, source.tobytes())
            require({len(part) for part in parts} == {size}, "the ranks' counts differ")
            target.view(kind)[:] = sum(np.frombuffer(part, kind) for part in parts)

        queue_of(index(stream)).submit(work, [read, written])

    def _meet(self, call, content):
        paths = [self._folder / f"{call}-{rank}" for rank in range(self._size)]
        draft = self._folder / f"draft-{self._rank}"
        draft.write_bytes(content)
        draft.replace(paths[self._rank])
        deadline = time.monotonic() + _PATIENCE
        while not all(path.exists() for path in paths):
            require(time.monotonic() < deadline, "a rank never came to a collective call")
            time.sleep(0.001)
        return [path.read_bytes() for path in paths]
