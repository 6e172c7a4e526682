"""Compiles a Function to a table of steps, which one native call runs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netrun.backends.cpu import jit
from netrun.backends.cpu.codegen import generate
from netrun.backends.cpu.kernel import Kernel, make_kernel
from netrun.backends.cpu.layout import round_up
from netrun.backends.cpu.passes import plan_nests
from netrun.backends.cpu.pool import runner, thread_count
from netrun.backends.cpu.runtime import STEP_WORDS, chain_module
from netrun.backends.cpu.schedule import make_schedule
from netrun.backends.cpu.streams import share_streams
from netrun.backends.cpu.target import Target, host_target
from netrun.compiler.graph import Function
from netrun.compiler.nest import Buffer, Nest, Recurrence
from netrun.compiler.stages import lay_out_memory
from netrun.memory import CACHE_LINE, aligned_zeros, require


class CpuBackend:
    device = None

    def __init__(self) -> None:
        self.target, self.threads = host_target(), thread_count()
        self.arena = aligned_zeros(0, "uint8")
        """Scratch memory. All executables share it, since it keeps nothing between runs."""

    def compile(self, function: Function) -> CpuExecutable:
        return CpuExecutable(self, function)

    def reserve(self, size: int) -> None:
        if self.arena.size < size:
            self.arena = aligned_zeros(size, "uint8")


class Step(NamedTuple):
    """A row of the table that the runtime reads."""

    kernel: int
    buffers: int
    tasks: int
    time: int
    flag: int


class Launch(NamedTuple):
    nest: Nest
    address: int
    tasks: int
    buffers: list[Buffer]


@functools.lru_cache(4096)
def _load_kernel(kernel: Kernel, target: Target) -> tuple[int, int]:
    """Return the address of a kernel's code, and its number of tasks."""
    schedule = make_schedule(kernel, target)
    address = jit.load(repr(kernel), target, lambda n: generate(n, kernel, schedule, target.lanes))
    return address, schedule.task_count


class CpuExecutable:
    def __init__(self, backend: CpuBackend, function: Function) -> None:
        self.backend, lanes = backend, backend.target.lanes
        self.arguments = [*function.inputs, *function.outputs]
        nests, layouts = plan_nests(function, lanes)
        self.shares = share_streams(nests, lanes, backend.threads)
        self.launches = []
        for nest in nests:
            kernel, buffers = make_kernel(nest, layouts, lanes, self.shares.get(nest))
            self.launches.append(Launch(nest, *_load_kernel(kernel, backend.target), buffers))

        self.offsets, self.arena_size, self.kept = lay_out_memory(
            nests, lambda b: round_up(4 * layouts[b].floats(b.size, lanes), CACHE_LINE)
        )
        fresh = [y for n, y in enumerate(function.outputs) if n not in function.overwrites]
        arguments = 4 * sum(value.size for value in (*function.inputs, *fresh))
        require(arguments + self.arena_size + sum(self.kept.values()), "a pass of the net")

    def bind(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> BoundExecutable:
        arrays = [*inputs, *outputs]
        for array, value in zip(arrays, self.arguments, strict=True):
            fits = array.shape == value.shape and array.itemsize == 4 and array.flags.c_contiguous
            if not fits:
                raise ValueError(f"cannot bind an array of {array.dtype}{array.shape} to {value}")
        return BoundExecutable(self, arrays)


class BoundExecutable:
    def __init__(self, executable: CpuExecutable, arrays: Sequence[np.ndarray]) -> None:
        self._executable, self._arrays = executable, arrays
        self._kept = {b: aligned_zeros(size, "uint8") for b, size in executable.kept.items()}
        self._backend = executable.backend
        self._backend.reserve(executable.arena_size)
        self._link(self._backend.arena)
        self._is_set_up = False

    def __call__(self, refresh: bool = True) -> bool:
        backend = self._backend
        # The arena only ever grows, so one of the same size is the same one.
        if backend.arena.size != self._arena_size:
            self._link(backend.arena)
        run = self._run_main if self._is_set_up and not refresh else self._run_all
        self._is_set_up = True
        return not run()

    def _link(self, arena: np.ndarray) -> None:
        """Write the tables of addresses that the native code reads."""
        launches, base = self._executable.launches, arena.ctypes.data

        def address(buffer: Buffer) -> int:
            if buffer in self._executable.offsets:
                return int(base + self._executable.offsets[buffer])
            array = self._kept[buffer] if buffer.argument is None else self._arrays[buffer.argument]
            return int(array.ctypes.data)

        self._tables: list[np.ndarray] = []
        steps: list[Step] = []
        for stage, group in itertools.groupby(launches, lambda launch: launch.nest.stage):
            body = []
            for nest, kernel, tasks, buffers in group:
                flag = address(nest.stores[0].access.buffer) if nest.halts else 0
                body.append(
                    Step(kernel, self._table(list(map(address, buffers)))[0], tasks, 0, flag)
                )
            if isinstance(stage, Recurrence):
                times = range(stage.time.extent)[:: -1 if stage.reverse else 1]
                body = [step._replace(time=time) for time in times for step in body]
                if nest in self._executable.shares:
                    chain = jit.load("chain", self._executable.backend.target, chain_module)
                    body = [Step(chain, self._table(self._table(body))[0], tasks, 0, 0)]
            steps += body

        first, end = self._table(steps)
        main = first + 8 * STEP_WORDS * sum(x.nest.stage == "setup" for x in launches)
        threads = self._backend.threads if any(step.tasks > 1 for step in steps) else 1
        self._run_all, self._run_main = runner(first, end, threads), runner(main, end, threads)
        self._arena_size = arena.size

    def _table(self, words: Sequence[int] | Sequence[Step]) -> tuple[int, int]:
        """Put words into memory that lasts until the next link, and return its start and end."""
        table = np.array(words, np.uint64)
        self._tables.append(table)
        return table.ctypes.data, table.ctypes.data + table.nbytes
