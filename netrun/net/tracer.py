"""Turns steps that read and write cells into one graph."""

from __future__ import annotations

import math

from netrun.cell import Cell, Shape
from netrun.compiler import DType, Value, narrow, to_float
from netrun.compiler.value import placeholder
from netrun.layers.compiled import Check


class Tracer:
    """Follows steps symbolically, and records what they make of each cell."""

    def __init__(self) -> None:
        self.inputs: dict[Cell, Value] = {}
        self.results: dict[Cell, Value] = {}
        self.order: list[Value] = []
        self.checks: list[Check] = []
        self.assumed: dict[Cell, Shape] = {}
        """The shapes for which the trace holds."""
        self.carried: dict[Cell, Shape] = {}
        """Layers' states. These follow the other shapes, and start again from 0 if that changes."""

    def read(self, cell: Cell) -> Value:
        if cell in self.results:
            return self.results[cell]
        self._assume(cell.leader or cell)
        if cell.source is not None:
            self._assume(cell.source)
        if shown := cell.shown:
            whole = self.read(shown)
            flat = narrow(whole.reshape(whole.size), 0, 0, math.prod(cell.shape))
            return flat.reshape(*cell.shape)
        if cell not in self.inputs:
            self.inputs[cell] = placeholder(cell.role, cell.shape, DType(cell.dtype))
        return self.inputs[cell]

    def write(self, cell: Cell, value: Value) -> None:
        cell.resize(value.shape)
        self.results[cell] = value if cell.dtype != "float32" else to_float(value)
        self.order.append(self.results[cell])

    def _assume(self, cell: Cell) -> None:
        if cell not in self.results and cell not in self.carried:
            self.assumed[cell] = cell.shape
