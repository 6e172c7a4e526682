"""A pass: compiled stretches, with calls into Python between them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from netrun.backends.base import Backend
from netrun.net.plan import Plan
from netrun.net.tracer import Tracer


@dataclass(frozen=True)
class Traced:
    """A step that is stated in primitives. Neighbouring ones are compiled together."""

    trace: Callable[[Tracer], None]


Step = Traced | Callable[[], object]
BackendChoice = Callable[[int], Backend]
"""Gives the back end for new shapes, given for how many others there are plans."""


class Pipeline:
    def __init__(self, steps: Iterable[Step], backend_for: BackendChoice) -> None:
        self._stages: list[_Stretch | Callable[[], object]] = []
        for is_traced, group in itertools.groupby(steps, lambda step: isinstance(step, Traced)):
            neighbours = list(group)
            if is_traced:
                traced = [step for step in neighbours if isinstance(step, Traced)]
                self._stages.append(_Stretch(traced, backend_for))
            self._stages += [step for step in neighbours if not isinstance(step, Traced)]
        self._stretches = [stage for stage in self._stages if isinstance(stage, _Stretch)]

    def run(self, observable: bool = True, wait: bool = True) -> None:
        """Run all steps. `observable=False` promises that no blob is read before the next run.

        That spares copying the weights, which a blob that was fused away is recomputed from.
        `wait=False` lets the host run ahead of a GPU: call `wait` before any other pass.
        """
        for stage in self._stages:
            if isinstance(stage, _Stretch):
                plan = stage.plans[0] if stage.plans and stage.plans[0].settled else stage.plan()
                is_last = stage is self._stages[-1]
                plan.run(observable or not is_last, wait or not is_last or len(self._stretches) > 1)
            else:
                stage()

    def wait(self) -> None:
        for stretch in self._stretches:
            for plan in stretch.plans[:1]:
                plan.wait()


class _Stretch:
    """Traced steps in a row, with their plans for the shapes seen lately, the latest first."""

    MAX_PLANS = 32

    def __init__(self, steps: list[Traced], backend_for: BackendChoice) -> None:
        self._steps, self._backend_for = steps, backend_for
        self.plans: list[Plan] = []

    def plan(self) -> Plan:
        """Return the plan for the present shapes, and make it the first."""
        for plan in self.plans:
            if all(cell.shape == shape for cell, shape in plan.assumed.items()):
                break
        else:
            tracer = Tracer()
            for step in self._steps:
                step.trace(tracer)
            plan = Plan(tracer, self._backend_for(len(self.plans)))
        if self.plans[:1] != [plan]:
            for former in self.plans[:1]:
                former.release()
            others = [other for other in self.plans if other is not plan]
            self.plans = [plan, *others][: self.MAX_PLANS]
        return plan
