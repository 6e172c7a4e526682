"""Writes one LLVM function as text.

llvmlite's IR builder would take longer to run than LLVM takes to compile what it builds.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from netrun.compiler.primitives import DType

SCALAR_TYPES = {DType.FLOAT: "float", DType.INT: "i32", DType.BOOL: "i1"}


class Assembler:
    """Instructions are strings, and so are the values that they give."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self._variables: list[str] = []
        self._lines: list[str] = []
        # What has been computed in the blocks that dominate the present one.
        self._known: dict[str, str] = {}
        self._names = 0

    def function(self, name: str, parameters: str) -> str:
        # Stack probes are inlined because there is no runtime library to call for them.
        head = f'define void @{name}({parameters}) nounwind "probe-stack"="inline-asm" {{'
        return "\n".join([head, *self._variables, *self._lines, "ret void", "}"])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def fresh(self, instruction: str) -> str:
        """Emit an instruction whose result may differ each time, such as a load of a variable."""
        name = "%" + self._name("v")
        self._lines.append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        """Emit an instruction, unless the same one has already given its result."""
        name = self._known.get(instruction)
        if name is None:
            name = self._known[instruction] = self.fresh(instruction)
        return name

    def prefetch(self, pointer: str) -> None:
        """Ask for a line, unless that has been done. An absent page is slow, but never faults."""
        instruction = f"call void @llvm.prefetch(ptr {pointer}, i32 0, i32 2, i32 1)"
        if instruction not in self._known:
            self._known[instruction] = ""
            self.do(instruction)

    def variable(self, type_: str) -> str:
        """Return the address of a variable. LLVM will keep it in a register."""
        name = "%" + self._name("slot")
        self._variables.append(f"{name} = alloca {type_}")
        return name

    @contextmanager
    def loop(self, start: str, count: int, step: int) -> Iterator[str]:
        """Repeat the block `count` times, at least once. Yield `start + step * iteration`."""
        counter, body, done = self.variable("i64"), self._name("loop"), self._name("done")
        self.do(f"store i64 0, ptr {counter}")
        self.do(f"br label %{body}")
        with self._block(body):
            current = self.fresh(f"load i64, ptr {counter}")
            yield self.add(start, current)
            following = self.fresh(f"add nsw i64 {current}, {step}")
            self.do(f"store i64 {following}, ptr {counter}")
            more = self.fresh(f"icmp ne i64 {following}, {count * step}")
            self.do(f"br i1 {more}, label %{body}, label %{done}")
        self.do(f"{done}:")

    @contextmanager
    def only_if(self, condition: str) -> Iterator[None]:
        body, done = self._name("then"), self._name("done")
        self.do(f"br i1 {condition}, label %{body}, label %{done}")
        with self._block(body):
            yield
            self.do(f"br label %{done}")
        self.do(f"{done}:")

    def add(self, a: str, b: str | int) -> str:
        if is_number(a) and is_number(b):
            return str(int(a) + int(b))
        return str(b) if a == "0" else a if str(b) == "0" else self.pure(f"add nsw i64 {a}, {b}")

    def scale(self, a: str, factor: int) -> str:
        if is_number(a):
            return str(int(a) * factor)
        return a if factor == 1 else self.pure(f"mul nsw i64 {a}, {factor}")

    def offset(self, pointer: str, elements: str | int) -> str:
        if str(elements) == "0":
            return pointer
        return self.pure(f"getelementptr float, ptr {pointer}, i64 {elements}")

    def vector_type(self, element: DType | str) -> str:
        return (
            f"<{self.lanes} x {SCALAR_TYPES[element] if isinstance(element, DType) else element}>"
        )

    def constant(self, number: float, dtype: DType) -> Vector:
        return Vector(self, f"splat ({SCALAR_TYPES[dtype]} {_literal(number, dtype)})", dtype)

    def constants(self, numbers: Sequence[float], dtype: DType) -> Vector:
        elements = ", ".join(f"{SCALAR_TYPES[dtype]} {_literal(n, dtype)}" for n in numbers)
        return Vector(self, f"<{elements}>", dtype)

    def splat(self, scalar: str, dtype: DType) -> Vector:
        element = f"{SCALAR_TYPES[dtype]} {scalar}"
        first = self.pure(f"insertelement {self.vector_type(dtype)} poison, {element}, i32 0")
        return Vector(self, first, dtype).spread(0)

    @contextmanager
    def _block(self, label: str) -> Iterator[None]:
        self.do(f"{label}:")
        outer, self._known = self._known, self._known.copy()
        yield
        self._known = outer

    def _name(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"


@dataclass(slots=True)
class Vector:
    """A value in a vector register. As a string it is an operand with its type."""

    asm: Assembler
    name: str
    dtype: DType

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        return self.asm.vector_type(self.dtype)

    def derive(self, instruction: str, dtype: DType | None = None) -> Vector:
        return Vector(self.asm, self.asm.pure(instruction), dtype or self.dtype)

    def shuffle(self, other: Vector, picks: Sequence[int]) -> Vector:
        """Return lanes of the two vectors, those of `other` counting on from those of this one."""
        mask = ", ".join(f"i32 {pick}" for pick in picks)
        return self.derive(f"shufflevector {self}, {other}, <{len(picks)} x i32> <{mask}>")

    def spread(self, lane: int) -> Vector:
        """Return one lane in all lanes."""
        mask = f"{self.asm.vector_type(DType.INT)} splat (i32 {lane})"
        return self.derive(f"shufflevector {self}, {self.type} poison, {mask}")

    def first(self) -> str:
        return self.asm.pure(f"extractelement {self}, i32 0")


def is_number(value: str | int) -> bool:
    return isinstance(value, int) or not value.startswith("%")


def _literal(number: float, dtype: DType) -> str:
    if dtype is DType.BOOL:
        return "true" if number else "false"
    if dtype is DType.INT:
        return str(int(number))
    # LLVM spells a float as the bits of the double that equals it.
    return "0x" + struct.pack(">d", ctypes.c_float(number).value).hex().upper()
