"""Ties a compiled program to memory, as a table of steps that one native call runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from netrun.backends.cpu import jit
from netrun.backends.cpu.pool import runner, thread_count
from netrun.backends.cpu.program import Launch, Place, Section, compile_program
from netrun.backends.cpu.runtime import STEP_WORDS, chain_module
from netrun.backends.cpu.target import host_target
from netrun.compiler.graph import Function
from netrun.memory import aligned_zeros, require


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


class CpuExecutable:
    def __init__(self, backend: CpuBackend, function: Function) -> None:
        self.backend, self.arguments = backend, [*function.inputs, *function.outputs]
        program = compile_program(function, backend.target, backend.threads)
        fresh = [y for n, y in enumerate(function.outputs) if n not in function.overwrites]
        arguments = 4 * sum(value.size for value in (*function.inputs, *fresh))
        require(arguments + program.arena_size + sum(program.kept_sizes), "a pass of the net")
        self.library, self.program = jit.Library(program.objects), program._replace(objects={})

    def bind(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> BoundExecutable:
        arrays = [*inputs, *outputs]
        for array, value in zip(arrays, self.arguments, strict=True):
            fits = array.shape == value.shape and array.itemsize == 4 and array.flags.c_contiguous
            if not fits:
                raise ValueError(f"cannot bind an array of {array.dtype}{array.shape} to {value}")
        return BoundExecutable(self, arrays)


class BoundExecutable:
    def __init__(self, executable: CpuExecutable, arrays: Sequence[np.ndarray]) -> None:
        self._executable, self._backend = executable, executable.backend
        kept = [aligned_zeros(size, "uint8") for size in executable.program.kept_sizes]
        self._arrays = {"argument": arrays, "kept": kept}
        self._backend.reserve(executable.program.arena_size)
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
        sections = self._executable.program.sections
        starts = {where: [x.ctypes.data for x in arrays] for where, arrays in self._arrays.items()}
        base: int = arena.ctypes.data

        def address(place: Place, thread: int) -> int:
            where, number, spacing = place
            return base + number + spacing * thread if where == "arena" else starts[where][number]

        self._tables: list[np.ndarray] = []
        steps = [step for section in sections for step in self._steps(section, address)]
        first, end = self._table(steps)
        main = first + 8 * STEP_WORDS * sum(len(x.launches) for x in sections if x.is_setup)
        threads = self._backend.threads if any(step.tasks > 1 for step in steps) else 1
        self._run_all, self._run_main = runner(first, end, threads), runner(main, end, threads)
        self._arena_size = arena.size

    def _steps(self, section: Section, address: Callable[[Place, int], int]) -> list[Step]:
        def errand_table(launch: Launch) -> list[int]:
            rows = [row.in_buffer_at(address(place, 0)) for place, row in launch.errands]
            return [self._table(rows)[0]] if rows else []

        # Errands name no thread's own buffers, so all threads share their tables.
        launches = [(launch, errand_table(launch)) for launch in section.launches]

        def steps(thread: int) -> list[Step]:
            body = []
            for (kernel, tasks, buffers, flag, _), errands in launches:
                table = self._table([*(address(place, thread) for place in buffers), *errands])[0]
                code = self._executable.library.addresses[kernel]
                body.append(Step(code, table, tasks, 0, address(flag, 0) if flag else 0))
            return [step._replace(time=time) for time in section.times for step in body]

        if not section.is_chained:
            return steps(0)
        threads = self._backend.threads
        has_own = any(place.spacing for launch in section.launches for place in launch.buffers)
        tables = [self._table(steps(thread)) for thread in range(threads if has_own else 1)]
        bounds = [word for thread in range(threads) for word in tables[thread % len(tables)]]
        chain = jit.load_for_good("chain", chain_module, self._backend.target)
        return [Step(chain, self._table(bounds)[0], section.launches[0].tasks, 0, 0)]

    def _table(self, words: Sequence[int] | Sequence[tuple[int, ...]]) -> tuple[int, int]:
        """Put words into memory that lasts until the next link, and return its start and end."""
        table = np.array(words, np.int64)
        self._tables.append(table)
        return table.ctypes.data, table.ctypes.data + table.nbytes
