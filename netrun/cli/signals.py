"""Turns signals into requests that the solver meets between iterations."""

from __future__ import annotations

import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from netrun.solver import Solver

EFFECTS = ("stop", "snapshot", "none")


@contextmanager
def obeying_signals(solver: Solver, effects: Mapping[str, str]) -> Iterator[list[int]]:
    """Give the signals of these names their effects. Yield a list of those that ask for a stop."""
    # Windows has no SIGHUP.
    numbered = {getattr(signal, name): effects[name] for name in effects if hasattr(signal, name)}
    stops: list[int] = []

    def handle(number: int, frame: object) -> None:
        if numbered[number] == "snapshot":
            solver.request_snapshot()
        elif numbered[number] == "stop":
            stops.append(number)
            solver.request_stop()

    former = {number: signal.signal(number, handle) for number in numbered}
    try:
        yield stops
    finally:
        for number, handler in former.items():
            signal.signal(number, handler)
