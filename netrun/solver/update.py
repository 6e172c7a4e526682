"""From the params' gradients to their new values, stated in primitives."""

from __future__ import annotations

import operator

import numpy as np

from netrun.cell import Cell
from netrun.compiler import Value, full, reduce_sum, sign, sqrt, where
from netrun.compiler.value import is_constant
from netrun.net.assembly import Param
from netrun.net.tracer import Tracer
from netrun.proto.caffe_pb2 import SolverParameter
from netrun.solver.rules import Rule

compiled_settings = operator.attrgetter(
    "momentum",
    "momentum2",
    "rms_decay",
    "delta",
    "weight_decay",
    "regularization_type",
    "clip_gradients",
    "iter_size",
)
"""Picks the settings that become constants in the update's code."""


class Update:
    """The state of an update rule, and the step that it adds to a pass."""

    def __init__(
        self, params: list[Param], settings: SolverParameter, rule: Rule, ranks: int = 1
    ) -> None:
        self._params, self._settings, self._rule, self._ranks = params, settings, rule, ranks
        self._states = [
            [Cell(cell.shape, "internal", leader=cell) for _ in rule.state]
            for cell in (param.blob.data_cell for param in params)
        ]
        self._rate = Cell((), "internal")
        self.count = Cell((), "internal", "int32")
        """The updates so far. The pass itself counts, so Ctrl-C cannot part it from the weights."""
        self.norm = Cell((), "internal")
        """The gradients' L2 norm before the latest clipping."""
        self.norm.need()

    @property
    def history(self) -> list[Cell]:
        """The rule's state in a solverstate's order: quantity by quantity, param by param."""
        return [cell for cells in zip(*self._states, strict=True) for cell in cells]

    def set_rate(self, rate: float, iteration: int) -> None:
        if self._rule.rate_factor is not None:
            rate *= self._rule.rate_factor(self._settings, iteration)
        # A rate that stays the same then costs a GPU no copy.
        if self._rate.read() != np.float32(rate):
            self._rate.overwrite()[...] = rate

    def trace_clearing(self, tracer: Tracer) -> None:
        for param in self._params:
            tracer.write(param.blob.diff_cell, full(param.blob.data_cell.shape, 0))

    def trace(self, tracer: Tracer) -> None:
        """Subtract each param's step from its data and, as Caffe does, leave it in its diff."""
        settings, rate = self._settings, tracer.read(self._rate)
        scale = self._clipping(tracer) / settings.iter_size
        for param, cells in zip(self._params, self._states, strict=True):
            data, diff = param.blob.data_cell, param.blob.diff_cell
            if not param.spec.lr_mult:
                tracer.write(diff, full(data.shape, 0))
                continue
            weights, grad = tracer.read(data), tracer.read(diff) * scale
            if decay := settings.weight_decay * param.spec.decay_mult:
                grad += decay * (sign(weights) if settings.regularization_type == "L1" else weights)
            step, *state = self._rule.formula(
                settings, rate * param.spec.lr_mult, grad, *map(tracer.read, cells)
            )
            for cell, value in zip(cells, state, strict=True):
                tracer.write(cell, value)
            tracer.write(diff, step)
            tracer.write(data, weights - step)
        tracer.write(self.count, tracer.read(self.count) + 1)

    def _clipping(self, tracer: Tracer) -> Value | float:
        """Return the factor that brings the gradients' norm within `clip_gradients`."""
        limit = self._settings.clip_gradients
        if limit < 0:
            return 1
        grads = (tracer.read(param.blob.diff_cell) for param in self._params)
        squares = (reduce_sum(grad * grad) for grad in grads if not is_constant(grad, 0))
        # The diffs are means over the ranks. The limit is on their sum, as it is with `iter_size`.
        norm = sqrt(sum(squares, full((), 0))) * self._ranks
        tracer.write(self.norm, norm)
        return where(norm > limit, limit / norm, 1)
