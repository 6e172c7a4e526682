"""A stretch of a pass, traced for one set of shapes, compiled, and run on cells."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from netrun.backends.array import ArrayBackend
from netrun.backends.base import Backend, Executable, Run
from netrun.cell import Cell, collect
from netrun.compiler import Value, full, reduce_sum, to_float
from netrun.compiler.graph import Function, inputs_of, simplify, substitute
from netrun.compiler.value import placeholder
from netrun.errors import NetrunError
from netrun.layers.compiled import Check
from netrun.mirror import DeviceArray
from netrun.net.tracer import Tracer


@dataclass
class _Variant:
    """The plan as it is when it delivers some of its results and owes the rest."""

    delivered: tuple[Cell, ...]
    owed: list[Cell]
    replay_inputs: dict[Cell, list[Value]]
    """The placeholders that the owed results depend on, by the cell that holds them."""
    executable: Executable | None = None
    arrays: list[DeviceArray] = field(default_factory=list)
    run: Run | None = None


class Plan:
    """It is `settled` while none of its cells has changed in anything but contents."""

    MAX_VARIANTS = 4

    def __init__(self, tracer: Tracer, backend: Backend) -> None:
        self.assumed, self._carried, self._backend = tracer.assumed, tracer.carried, backend
        self._device = backend.device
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
        self._steady = {c for c in self._inputs if c.role == "weights" and c not in self._state}
        self._variants: dict[tuple[Cell, ...], _Variant] = {}
        self._latest = _Variant((), [], {})
        self.settled = self._observable = self._refresh = False
        self._shared: list[Cell] = []
        """The delivered cells that others follow too."""
        self._overwritten: list[Cell] = []
        """The state that a replay needs as it was."""
        self._touched: set[Cell] = set()
        """The inputs that may have been lent."""
        self._saved: dict[Value, DeviceArray] = {}
        self._replays = 0
        self._is_unchecked = False
        """Whether a GPU has runs of it whose alarm nobody has looked at."""

    def run(self, observable: bool, wait: bool = True) -> None:
        """Run once. Unless it is `observable`, nobody looks at the blobs before the next run.

        Without `wait`, a check that fails on a GPU may be raised only by a later call.
        """
        if not self.settled or observable is not self._observable:
            self._settle(observable)
        spare, self._saved, self._replays, device = self._saved, {}, 0, self._device
        for cell in self._touched:
            if cell.mirror is not None:
                cell.send_to(device)
        for cell in self._shared:
            cell.overwrite_on(device, self)
        for cell in self._overwritten:
            self._save(cell, self._inputs[cell], spare.pop(self._inputs[cell], None))
        assert self._latest.run is not None
        succeeded, self._refresh = self._latest.run(self._refresh), False
        if not succeeded:
            raise self._failure()
        if device is not None:
            for cell in self._latest.delivered:
                cell.written_on(device)
            self._is_unchecked = self._alarm is not None
            if wait:
                self.wait()
        if self._touched:
            self._watch_lent_inputs()

    def wait(self) -> None:
        """Raise the error of any check that has failed on a GPU."""
        if self._is_unchecked and self._device is not None:
            self._is_unchecked = False
            if not self._device.wait():
                # The GPU has ignored everything since, so it holds the inputs of the failed run.
                for cell in self._inputs:
                    cell.written_on(self._device)
                raise self._failure()

    def release(self) -> None:
        """Free the memory that only the next run would use."""
        self.unsettle()
        # Telling dozens of idle plans of each change takes time. Only a replay's inputs must.
        for cell in self._results.keys() - self._inputs.keys():
            cell.unfollow(self)
        for variant in self._variants.values():
            variant.run, variant.arrays = None, []

    def unsettle(self) -> None:
        self.settled = False
        # A failure can be explained only while the cells are as the run had them.
        self.wait()

    def before_write(self, cell: Cell) -> None:
        if cell in self._inputs:
            self._touched.add(cell)
            self._refresh = self._refresh or cell in self._steady
            if not self.settled and not any(c.debtor is self for c in self._latest.owed):
                cell.unfollow(self)
                self._refresh = True
            elif self._observable:
                for symbol in self._latest.replay_inputs.get(cell, ()):
                    self._save(cell, symbol)

    def _watch_lent_inputs(self) -> None:
        touched, self._touched = self._touched, set()
        for cell in touched:
            # A lent array can be written to at any moment, with no warning.
            if cell.is_lent or (cell.mirror is not None and cell.mirror.is_lent):
                self.before_write(cell)

    def _failure(self) -> NetrunError:
        # Nothing was written, so all but the state is owed: a script may look for the cause.
        self._owe(self._variant(tuple(self._state)))
        self.settled, self._observable = False, True
        self._touched = set(self._inputs)
        self._watch_lent_inputs()
        return self._explain_alarm()

    def _settle(self, observable: bool) -> None:
        """Decide what to deliver, and get everything ready for as long as nothing changes."""
        self.wait()
        for cell, shape in self._carried.items():
            cell.restart(shape)
        variant = self._variant(
            tuple(
                cell
                for cell in self._results
                if cell.needed or (observable and cell.watched) or cell in self._state
            )
        )
        # First, so that a net too large for memory is refused before its weights are filled.
        if variant.executable is None:
            variant.executable = self._backend.compile(self._function(variant.delivered))
        collect(self._inputs)
        for cell in self._inputs:
            cell.send_to(self._device)
        for cell, value in self._results.items():
            cell.resize(value.shape)
        for cell in (*self.assumed, *self._carried, *self._inputs, *self._results):
            cell.follow(self)
        self._bind(variant)
        self._owe(variant)
        self._shared = [cell for cell in variant.delivered if len(cell.followers) > 1]
        self._overwritten = [c for c in self._state if observable and c in variant.replay_inputs]
        self._touched = set(self._inputs)
        self.settled, self._observable = True, observable

    def _bind(self, variant: _Variant) -> None:
        assert variant.executable is not None
        inputs = [cell.array_on(self._device) for cell in self._inputs]
        outputs = [cell.overwrite_on(self._device, self) for cell in variant.delivered]
        if variant.run is None or list(map(id, inputs + outputs)) != list(map(id, variant.arrays)):
            variant.run, variant.arrays = variant.executable.bind(inputs, outputs), inputs + outputs
        # Only the variant that ran last is known to have seen the steady inputs as they are.
        self._refresh = self._refresh or variant is not self._latest

    def _owe(self, variant: _Variant) -> None:
        self._latest = variant
        for cell in variant.owed:
            cell.owe(self)

    def pay(self, cells: Sequence[Cell]) -> None:
        """Run again, on the inputs as they were, for the sake of these cells alone."""
        self._replays += 1
        if self._replays > 1:
            # The script is going through the blobs, and one replay for each would be quadratic.
            roles = {cell.role for cell in cells} - {"internal"}
            alike = [c for c in self._latest.owed if c.debtor is self and c.role in roles]
            cells = list(dict.fromkeys([*cells, *alike]))
        outputs = self._replayed(cells)
        holders = {s: cell for cell, symbols in self._latest.replay_inputs.items() for s in symbols}
        inputs = inputs_of(outputs)
        device = self._device
        arrays = [
            self._saved[x] if x in self._saved else holders[x].array_on(device) for x in inputs
        ]
        executable = self._backend.compile(Function(inputs, outputs))
        executable.bind(arrays, [cell.overwrite_on(device) for cell in cells])()
        if device is not None:
            for cell in cells:
                cell.written_on(device)

    def _replayed(self, cells: Sequence[Cell]) -> list[Value]:
        """Return the results for `cells`, taking from the new state whatever it already holds."""
        updated = {self._results[cell]: symbol for cell, symbol in self._state.items()}
        computed = {value: symbol for value, symbol in updated.items() if value.operands}
        return substitute([self._results[cell] for cell in cells], computed)

    def _save(self, cell: Cell, symbol: Value, spare: DeviceArray = None) -> None:
        """Keep a copy for replays. A `spare` array from the run before has its pages already."""
        if symbol not in self._saved and symbol in self._latest.replay_inputs[cell]:
            array = cell.array_on(self._device)
            if self._device is not None:
                self._saved[symbol] = self._device.copy(array)
            else:
                self._saved[symbol] = np.empty_like(array) if spare is None else spare
                self._saved[symbol][...] = array

    def _variant(self, delivered: tuple[Cell, ...]) -> _Variant:
        if delivered not in self._variants:
            if len(self._variants) >= self.MAX_VARIANTS:
                del self._variants[next(iter(self._variants))]
            written = set(delivered)
            owed = [cell for cell in self._results if cell not in written]
            needed = set(inputs_of(self._replayed(owed)))
            replay_inputs: dict[Cell, list[Value]] = {}
            for cell, symbol in (*self._inputs.items(), *self._state.items()):
                if symbol in needed:
                    replay_inputs.setdefault(cell, []).append(symbol)
            self._variants[delivered] = _Variant(delivered, owed, replay_inputs)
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

    def _explain_alarm(self) -> NetrunError:
        given = {symbol: cell.read() for cell, symbol in self._inputs.items()}
        for check in self._checks:
            failed, culprits = ArrayBackend().evaluate([check.failed, check.culprit], given)
            if failed.any():
                return check.explain(float(culprits[failed].flat[0]))
        return self._checks[0].explain(float("nan"))
