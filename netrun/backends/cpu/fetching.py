"""The table of a kernel's errands, and the code that prefetches along it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from netrun.backends.cpu.assembler import Assembler
from netrun.backends.cpu.errands import Errand
from netrun.backends.cpu.kernel import Kernel
from netrun.backends.cpu.schedule import Turns
from netrun.compiler.nest import Buffer
from netrun.memory import CACHE_LINE

HASTE = 1.3
"""The fetching should be done somewhat before the kernel is."""


class Stretch(NamedTuple):
    """A row of the table: an errand in bytes."""

    start: int
    stride: int
    length: int
    latest: int
    step: int
    """How far each turn of the innermost loop gets."""

    def in_buffer_at(self, address: int) -> Stretch:
        return self._replace(start=address + self.start, latest=address + self.latest)


def as_stretches(errands: Sequence[Errand], turns: Turns) -> Iterator[tuple[Buffer, Stretch]]:
    """Yield the rows for a kernel of so many turns. Their starts count from that of the buffer."""
    if not errands:
        return
    pace = min(CACHE_LINE, HASTE * 4 * sum(errand.length for errand in errands) / turns.in_a_task)
    for buffer, start, stride, length, latest in errands:
        # Whole runs of the loop must end with the stretch: beyond it lie other threads' lines.
        count = math.ceil(4 * length / pace / turns.in_a_row) * turns.in_a_row
        step = math.ceil(4 * length / count)
        yield buffer, Stretch(4 * start, 4 * stride, 4 * length, 4 * latest, step)
    # The kernel never gets through a row whose step is 0, and so never past the table's end.
    yield errands[-1].buffer, Stretch(start=0, stride=0, length=1, latest=0, step=0)


class Fetcher:
    def __init__(self, asm: Assembler, kernel: Kernel) -> None:
        self._asm = asm
        self._row = asm.variable("ptr")
        self._cursor, self._end, self._step = (asm.variable("i64") for _ in range(3))
        last = 1 + max(address.argument for address in kernel.addresses)
        table = asm.fresh(f"load ptr, ptr {asm.offset('%buffers', 2 * last)}")
        asm.do(f"store ptr {table}, ptr {self._row}")
        for variable in (self._cursor, self._end, self._step):
            asm.do(f"store i64 0, ptr {variable}")

    def move_on(self) -> None:
        """Take up the next stretch, if this one is done."""
        asm = self._asm
        is_done = asm.pure(f"icmp sge i64 {self._read(self._cursor)}, {self._read(self._end)}")
        with asm.only_if(is_done):
            row, words = asm.fresh(f"load ptr, ptr {self._row}"), len(Stretch._fields)
            start, stride, length, latest, step = (
                self._read(asm.offset(row, 2 * word)) for word in range(words)
            )
            start = asm.add(start, asm.pure(f"mul i64 {stride}, %task"))
            start = asm.pure(f"call i64 @llvm.smin.i64(i64 {start}, i64 {latest})")
            asm.do(f"store ptr {asm.offset(row, 2 * words)}, ptr {self._row}")
            self._write(self._cursor, start)
            self._write(self._end, asm.add(start, length))
            self._write(self._step, step)

    def fetch(self) -> None:
        cursor = self._read(self._cursor)
        self._asm.prefetch(self._asm.pure(f"inttoptr i64 {cursor} to ptr"))
        self._write(self._cursor, self._asm.add(cursor, self._read(self._step)))

    def _read(self, pointer: str) -> str:
        return self._asm.fresh(f"load i64, ptr {pointer}")

    def _write(self, pointer: str, value: str) -> None:
        self._asm.do(f"store i64 {value}, ptr {pointer}")
