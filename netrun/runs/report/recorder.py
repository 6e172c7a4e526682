"""Follows a solver, and keeps the run's metrics, best weights and report up to date."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from netrun.logs import log
from netrun.runs.folder import Run
from netrun.runs.report import page
from netrun.runs.report.answers import Answers, Examiner
from netrun.runs.report.best import Best
from netrun.runs.report.metrics import RATE, TRAIN_LOSS, Metrics, columns_of_test
from netrun.solver import Observer, Solver
from netrun.solver.scores import Evaluation

if TYPE_CHECKING:
    from netrun.runs.report.tensorboard import Events

_SECONDS_BETWEEN_REPORTS = 30
_METRICS, _BEST, _ANSWERS = "the metrics", "the best weights", "the test's answers"
_EVENTS, _REPORT = "TensorBoard's events", "the report"


class Recorder(Observer):
    """Records during a `with` block, going on from what the run holds of earlier iterations.

    It reads only what is displayed or tested anyway. What fails here costs a warning, no more.
    """

    def __init__(self, solver: Solver, run: Run, class_names: Sequence[str] = ()) -> None:
        self._solver, self._run, self._class_names = solver, run, class_names
        self._tests = [columns_of_test(n, net.assembly) for n, net in enumerate(solver.test_nets)]
        self._metrics: Metrics | None = None
        self._best: Best | None = None
        self._events: Events | None = None
        self._examiner: Examiner | None = None
        self._answers: tuple[int, Answers] | None = None
        self._has_failed: set[str] = set()
        self._reported_at = time.monotonic()

    def __enter__(self) -> Recorder:
        solver, folder = self._solver, self._run.folder
        with self._attempting(_METRICS):
            columns = [RATE, TRAIN_LOSS, *(c for test in self._tests for c in test.values())]
            self._metrics = Metrics(folder / "metrics.csv", columns, solver.iter)
        for net in solver.test_nets[:1]:
            with self._attempting(_BEST):
                self._best = Best(self._run, net.assembly, self._tests[0])
            with self._attempting(_ANSWERS):
                self._examiner = Examiner.of(net.assembly)
        if find_spec("tensorboardX"):
            with self._attempting(_EVENTS):
                from netrun.runs.report.tensorboard import Events

                self._events = Events(folder / "tensorboard", solver.iter)
        solver.observers.append(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        solver = self._solver
        solver.observers.remove(self)
        if self._events is not None:
            with self._attempting(_EVENTS):
                self._events.close()
        if isinstance(error, Exception):
            self._write_report("Failed", str(error).partition("\n")[0])
        else:
            done = solver.latest_iteration >= solver.param.max_iter
            self._write_report("Finished" if done else "Stopped")

    def on_display(self, iteration: int, loss: float, rate: float) -> None:
        self._add(iteration, {RATE: rate, TRAIN_LOSS: loss})

    def on_test_batch(self, number: int, batch: int) -> None:
        if number == 0 and self._examiner is not None:
            with self._attempting(_ANSWERS):
                self._examiner.watch(batch)

    def on_test(self, number: int, evaluation: Evaluation) -> None:
        iteration, columns = self._solver.latest_iteration, self._tests[number]
        scores: dict[str | None, float] = {None: evaluation.loss}
        scores.update((score.name, score.value) for score in evaluation.scores)
        values = {column: scores[name] for name, column in columns.items() if name in scores}
        if number == 0 and self._best is not None:
            with self._attempting(_BEST):
                self._best.consider(iteration, values, self._solver.net)
        if number == 0 and self._examiner is not None and _ANSWERS not in self._has_failed:
            self._answers = (iteration, self._examiner.answers)
        self._add(iteration, values)

    def _add(self, iteration: int, values: dict[str, float]) -> None:
        for what, sink in ((_METRICS, self._metrics), (_EVENTS, self._events)):
            if sink is not None:
                with self._attempting(what):
                    sink.add(iteration, values)
        if time.monotonic() - self._reported_at > _SECONDS_BETWEEN_REPORTS:
            self._write_report("Running")

    def _write_report(self, status: str, cause: str = "") -> None:
        if self._metrics is not None:
            with self._attempting(_REPORT):
                best = self._best.record if self._best else None
                facts = page.Facts(
                    self._solver,
                    status,
                    cause,
                    self._metrics,
                    best,
                    self._answers,
                    self._class_names,
                )
                page.write(self._run.folder / "report.html", facts)
        self._reported_at = time.monotonic()

    @contextmanager
    def _attempting(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if what not in self._has_failed:
                log.warning(
                    "Training is not affected, but netrun cannot record %s: %s", what, error
                )
            self._has_failed.add(what)
