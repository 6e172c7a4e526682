"""Writes the body of a nest as C statements."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from netrun.compiler.affine import Affine, Axis, flatten
from netrun.compiler.nest import PICKED, TIME, Access, Buffer, Inside, Nest
from netrun.compiler.primitives import Constant, DType, Iota, Map
from netrun.compiler.scalar_ops import SCALAR_OPS

C_TYPES = {DType.FLOAT: "float", DType.INT: "int", DType.BOOL: "int"}


class Code:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 1

    def add(self, *lines: str) -> None:
        self.lines += ["  " * self._depth + line for line in lines]

    @contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        self.add(f"{header} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.add("}")


class Terms:
    """Declares a nest's terms in one scope of the code, each when it is first needed."""

    def __init__(
        self, code: Code, nest: Nest, buffers: Sequence[Buffer], merged: Mapping[Axis, Affine]
    ) -> None:
        self._code, self._nest, self._buffers, self._merged = code, nest, buffers, merged
        self.names: dict[int, str] = {}

    def __getitem__(self, number: int) -> str:
        if number not in self.names:
            what, arguments, dtype = self._nest.terms[number]
            operands = [self[argument] for argument in arguments]
            match what:
                case Constant():
                    expression = literal(what.number, dtype)
                case Iota(entry):
                    expression = self._index(entry)
                case Inside(entry, size):
                    expression = self._inside(entry, size)
                case Map(op):
                    expression = spell(op, dtype, *operands)
                case Access():
                    expression = self._load(what, operands)
            self._code.add(f"const {C_TYPES[dtype]} t{number} = {expression};")
            self.names[number] = f"t{number}"
        return self.names[number]

    def element(self, access: Access, picked: Sequence[str] = ()) -> str:
        offset = self._index(flatten(access.index, access.shape), picked)
        return f"b{self._buffers.index(access.buffer)}[{offset}]"

    def _load(self, access: Access, picked: Sequence[str]) -> str:
        sizes = zip(access.index, access.shape, strict=True)
        guards = [self._inside(e, size, picked) for e, size in sizes if not e.fits(size)]
        element = self.element(access, picked)
        return f"{' && '.join(guards)} ? {element} : 0" if guards else element

    def _inside(self, entry: Affine, size: int, picked: Sequence[str] = ()) -> str:
        return f"(unsigned)({self._index(entry, picked)}) < {size}u"

    def _index(self, entry: Affine, picked: Sequence[str] = ()) -> str:
        entry = entry.substitute(self._merged)
        parts = []
        for axis, scale in entry.terms:
            name = picked[PICKED - axis.number] if axis.number <= PICKED else variable(axis)
            parts.append(name if scale == 1 else f"{name} * {scale}")
        return " + ".join([*parts, str(entry.offset)] if entry.offset or not parts else parts)


def variable(axis: Axis) -> str:
    return "time" if axis.number == TIME else f"i{axis.number}"


def spell(op: str, dtype: DType, *operands: str) -> str:
    return SCALAR_OPS[op].cuda.format(*operands, wrap="(unsigned)" if dtype is DType.INT else "")


def literal(number: float, dtype: DType) -> str:
    if dtype is not DType.FLOAT:
        return str(int(number))
    with np.errstate(over="ignore"):
        single = np.float32(number)
    # NVRTC has no headers, and so no INFINITY or NAN.
    return f"{single!s}f" if math.isfinite(single) else f"__int_as_float({single.view(np.int32)})"
