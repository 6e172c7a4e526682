"""The passes of a training iteration, as pipelines of the train net."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from netrun.cell import Cell
from netrun.compiler import full, reduce_sum
from netrun.errors import NetrunError
from netrun.layers.compiled import Check
from netrun.net.assembly import Assembly
from netrun.net.pipeline import Step, Traced
from netrun.net.tracer import Tracer
from netrun.parallel.exchange import Exchange
from netrun.solver import divergence, report
from netrun.solver.update import Update


class Passes:
    """Each pass that finds a loss returns it. One that is not finite stops the pass."""

    def __init__(self, net: Assembly, update: Update) -> None:
        self._net, self._update = net, update
        self._loss = Cell((), "internal")
        self._loss.need()
        self.exchange: Exchange | None = None
        """Set where there are other ranks. The losses stay this rank's own."""

    def whole_iteration(self, observable: bool, wait: bool) -> float | None:
        """Find the gradients and apply them in one pipeline, in which they need not be stored.

        Without `wait`, a GPU is left to it and there is no loss.
        """
        if self.exchange is None:
            self._net.pipeline((self, "iteration"), self._iteration_steps).run(observable, wait)
        else:
            self._iterate_together(self.exchange, observable)
        return float(self._loss.read()) if wait else None

    def add_gradients(self, observable: bool) -> float:
        return self._run("gradients", self._gradient_steps, observable)

    def add_gradients_with_debug_info(self) -> float:
        return self._run("debug", self._debug_steps)

    def average_gradients(self) -> None:
        if self.exchange is not None:
            self.exchange.average_gradients()

    def apply_gradients(self) -> None:
        self._run("update", lambda: [Traced(self._update.trace)])

    def forward(self) -> float:
        loss = self._run("forward", self._forward_steps)
        if self.exchange is not None:
            self.exchange.average_statistics()
        return loss

    def _iterate_together(self, exchange: Exchange, observable: bool) -> None:
        """A rank whose pass fails never sends its last bucket, so no rank gets to the update."""
        # Two pipelines, because only the last stretch of each can go unobserved.
        self._net.pipeline(
            (exchange, "backward"), lambda: [*self._forward_steps(), *exchange.backward_steps()]
        ).run(observable)
        exchange.finish_backward()
        update = [Traced(exchange.trace_unpacking), Traced(self._update.trace)]
        self._net.pipeline((exchange, "update"), lambda: update).run(observable)

    def _run(self, name: str, steps: Callable[[], list[Step]], observable: bool = True) -> float:
        self._net.pipeline((self, name), steps).run(observable)
        return float(self._loss.read())

    def _forward_steps(self) -> list[Step]:
        return [*self._net.forward_steps(), Traced(self._trace_loss)]

    def _gradient_steps(self) -> list[Step]:
        return [*self._forward_steps(), *self._net.backward_steps()]

    def _iteration_steps(self) -> list[Step]:
        # Clearing comes after the data layers, or it would be a compiled stretch of its own.
        clear, update = Traced(self._update.trace_clearing), Traced(self._update.trace)
        return [*self._forward_steps(), clear, *self._net.backward_steps(), update]

    def _debug_steps(self) -> list[Step]:
        net = self._net
        forward: list[Step] = []
        backward: list[Step] = []
        for n, node in enumerate(net.nodes):
            forward += [*net.forward_steps(n, n), partial(report.forward_magnitudes, node)]
            if node.runs_backward:
                backward[:0] = *net.backward_steps(n, n), partial(report.backward_magnitudes, node)
        return [*forward, Traced(self._trace_loss), *backward, partial(report.param_norms, net)]

    def _trace_loss(self, tracer: Tracer) -> None:
        loss = full((), 0)
        for blob, weight in self._net.losses():
            loss += weight * reduce_sum(tracer.read(blob.data_cell))
        tracer.write(self._loss, loss)
        tracer.checks.append(Check(divergence.is_not_finite(loss), loss, self._explain))

    def _explain(self, loss: float) -> NetrunError:
        return divergence.explain_loss(self._net, loss, int(self._update.count.read()))
