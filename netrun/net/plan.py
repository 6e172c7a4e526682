"""A stretch of a pass, traced for one set of shapes, compiled, and run on cells."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from netrun.backends.array import ArrayBackend
from netrun.backends.base import Backend, Executable, Run
from netrun.cell import Cell, Reader, Shape, collect
from netrun.compiler import DType, Value, full, reduce_sum, to_float
from netrun.compiler.graph import Function, inputs_of, simplify, substitute
from netrun.compiler.value import placeholder
from netrun.errors import NetrunError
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
        if cell not in self.inputs:
            self.inputs[cell] = placeholder(cell.role, cell.shape, DType(cell.dtype))
            leader = cell.leader or cell
            if leader not in self.results and leader not in self.carried:
                self.assumed[leader] = leader.shape
        return self.inputs[cell]

    def write(self, cell: Cell, value: Value) -> None:
        cell.resize(value.shape)
        self.results[cell] = value if cell.dtype != "float32" else to_float(value)
        self.order.append(self.results[cell])


@dataclass
class _Variant:
    """The plan compiled to deliver some of its results and owe the rest."""

    owed: list[Cell]
    executable: Executable
    replay_inputs: dict[Cell, list[Value]]
    """The placeholders that the owed results depend on, by the cell that holds them."""
    arrays: list[np.ndarray] = field(default_factory=list)
    run: Run | None = None
    steady_version: int = -1


class Plan:
    MAX_VARIANTS = 4

    def __init__(self, tracer: Tracer, backend: Backend) -> None:
        self.assumed, self._carried, self._backend = tracer.assumed, tracer.carried, backend
        alarm = sum((reduce_sum(to_float(c.failed)) for c in tracer.checks), full((), 0))
        checked = [value for check in tracer.checks for value in (check.failed, check.culprit)]
        new = simplify([*tracer.order, alarm, *checked])
        self._order = [new[value] for value in tracer.order]
        self._alarm = new[alarm] if tracer.checks else None
        self._checks = [Check(new[c.failed], new[c.culprit], c.explain) for c in tracer.checks]
        self._results = {
            cell: new[value]
            for cell, value in tracer.results.items()
            if new[value] is not tracer.inputs.get(cell)
        }
        used = set(inputs_of([*self._results.values(), *(new[value] for value in checked)]))
        self._inputs = {cell: value for cell, value in tracer.inputs.items() if value in used}
        # State is what a run both reads and writes: weights in training, history, statistics.
        self._state = {
            cell: placeholder("updated", value.shape, value.dtype)
            for cell, value in self._results.items()
            if cell in self._inputs
        }
        self._steady = [c for c in self._inputs if c.role == "weights" and c not in self._state]
        self._variants: dict[tuple[Cell, ...], _Variant] = {}
        self._latest: _Variant | None = None
        self._saved: dict[Value, np.ndarray] = {}
        self._replays = 0
        self._reference: weakref.ref[Reader] = weakref.ref(self)

    def run(self, observable: bool) -> None:
        """Run once. Unless it is `observable`, nobody looks at the blobs before the next run."""
        for cell, shape in self._carried.items():
            cell.restart(shape)
        collect(self._inputs)
        delivered = []
        for cell, value in self._results.items():
            cell.debtor = None
            if cell.shape != value.shape:
                cell.resize(value.shape)
            if cell.needed or (observable and cell.watched) or cell in self._state:
                delivered.append(cell)
        variant = self._latest = self._variant(tuple(delivered))
        arrays = [cell.array for cell in self._inputs] + [cell.overwrite() for cell in delivered]

        self._saved, self._replays = {}, 0
        for cell in variant.owed:
            cell.debtor = self
        if observable:
            for cell in variant.replay_inputs.keys() & self._state.keys():
                self._save(cell, self._inputs[cell])
        if not self._execute(variant, arrays):
            # Nothing was written, so all but the state is owed: a script may look for the cause.
            self._owe(self._variant(tuple(self._state)))
            raise self._explain_alarm()
        if observable:
            self._owe(variant)

    def release(self) -> None:
        """Free the memory that only the next run would use."""
        for variant in self._variants.values():
            variant.run, variant.arrays = None, []

    def preserve(self, cell: Cell) -> None:
        if self._latest is not None and any(c.debtor is self for c in self._latest.owed):
            for symbol in self._latest.replay_inputs.get(cell, ()):
                self._save(cell, symbol)

    def pay(self, cells: Sequence[Cell]) -> None:
        """Run again, on the inputs as they were, for the sake of these cells alone."""
        assert self._latest is not None
        self._replays += 1
        if self._replays > 1:
            # The script is going through the blobs, and one replay for each would be quadratic.
            roles = {cell.role for cell in cells} - {"internal"}
            alike = [c for c in self._latest.owed if c.debtor is self and c.role in roles]
            cells = list(dict.fromkeys([*cells, *alike]))
        outputs = self._replayed(cells)
        holders = {s: cell for cell, symbols in self._latest.replay_inputs.items() for s in symbols}
        inputs = inputs_of(outputs)
        arrays = [self._saved.get(symbol, holders[symbol].array) for symbol in inputs]
        executable = self._backend.compile(Function(inputs, outputs))
        executable.bind(arrays, [cell.overwrite() for cell in cells])()

    def _owe(self, variant: _Variant) -> None:
        """Keep what a replay needs, until the next run."""
        self._latest = variant
        for cell in variant.owed:
            cell.debtor = self
        for cell in variant.replay_inputs:
            if cell.is_lent:
                self.preserve(cell)
            else:
                cell.readers.add(self._reference)

    def _replayed(self, cells: Sequence[Cell]) -> list[Value]:
        """Return the results for `cells`, taking from the new state whatever it already holds."""
        updated = {self._results[cell]: symbol for cell, symbol in self._state.items()}
        computed = {value: symbol for value, symbol in updated.items() if value.operands}
        return substitute([self._results[cell] for cell in cells], computed)

    def _save(self, cell: Cell, symbol: Value) -> None:
        assert self._latest is not None
        if symbol not in self._saved and symbol in self._latest.replay_inputs[cell]:
            self._saved[symbol] = cell.array.copy()

    def _variant(self, delivered: tuple[Cell, ...]) -> _Variant:
        if delivered not in self._variants:
            if len(self._variants) >= self.MAX_VARIANTS:
                del self._variants[next(iter(self._variants))]
            executable = self._backend.compile(self._function(delivered))
            written = set(delivered)
            owed = [cell for cell in self._results if cell not in written]
            needed = set(inputs_of(self._replayed(owed)))
            replay_inputs: dict[Cell, list[Value]] = {}
            for cell, symbol in (*self._inputs.items(), *self._state.items()):
                if symbol in needed:
                    replay_inputs.setdefault(cell, []).append(symbol)
            self._variants[delivered] = _Variant(owed, executable, replay_inputs)
        return self._variants[delivered]

    def _function(self, delivered: Sequence[Cell]) -> Function:
        numbers = {cell: number for number, cell in enumerate(self._inputs)}
        return Function(
            inputs=list(self._inputs.values()),
            outputs=[self._results[cell] for cell in delivered],
            overwrites={n: numbers[cell] for n, cell in enumerate(delivered) if cell in numbers},
            alarm=self._alarm,
            steady=frozenset(numbers[cell] for cell in self._steady),
            order=self._order,
        )

    def _execute(self, variant: _Variant, arrays: list[np.ndarray]) -> bool:
        if variant.run is None or list(map(id, arrays)) != list(map(id, variant.arrays)):
            count = len(self._inputs)
            variant.run = variant.executable.bind(arrays[:count], arrays[count:])
            variant.arrays, variant.steady_version = arrays, -1
        version = sum(cell.version for cell in self._steady)
        refresh = version != variant.steady_version
        # A lent array may be written to after this run and dropped before the next.
        variant.steady_version = -1 if any(cell.is_lent for cell in self._steady) else version
        return variant.run(refresh)

    def _explain_alarm(self) -> NetrunError:
        given = {symbol: cell.array for cell, symbol in self._inputs.items()}
        for check in self._checks:
            failed, culprits = ArrayBackend().evaluate([check.failed, check.culprit], given)
            if failed.any():
                return check.explain(float(culprits[failed].flat[0]))
        return self._checks[0].explain(float("nan"))
