"""The array back end on CuPy."""

from __future__ import annotations

from collections.abc import Sequence

import cupy

from netrun.backends.array import ArrayBackend
from netrun.backends.base import Executable, Run
from netrun.backends.cuda.queue import Queue
from netrun.compiler.graph import Function
from netrun.mirror import DeviceArray


class PlainBackend:
    def __init__(self, gpu: int) -> None:
        self.device = Queue(gpu)

    def compile(self, function: Function) -> PlainExecutable:
        return PlainExecutable(self.device, ArrayBackend(cupy).compile(function))


class PlainExecutable:
    def __init__(self, queue: Queue, executable: Executable) -> None:
        self._queue, self._executable = queue, executable

    def bind(self, inputs: Sequence[DeviceArray], outputs: Sequence[DeviceArray]) -> Run:
        bound = self._executable.bind(inputs, outputs)

        def run(refresh: bool = True) -> bool:
            with self._queue.active():
                return bound(refresh)

        return run
