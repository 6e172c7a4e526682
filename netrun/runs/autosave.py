"""Snapshots by the clock, so that a crash costs a run only its last minutes."""

from __future__ import annotations

import threading
from contextlib import suppress
from pathlib import Path

from netrun.solver import Observer, Solver

INTERVAL = 600.0
"""In seconds."""


class Autosave(Observer):
    """While entered, asks for a snapshot at intervals. Each goes once there is a newer one."""

    def __init__(self, solver: Solver) -> None:
        self._solver = solver
        self._left, self._asked = threading.Event(), False
        self._latest: Path | None = None

    def __enter__(self) -> None:
        self._solver.observers.append(self)
        threading.Thread(target=self._keep_time, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._left.set()
        self._solver.observers.remove(self)

    def ask(self) -> None:
        self._asked = True
        self._solver.request_snapshot()

    def on_snapshot(self, state_file: str) -> None:
        state, every = Path(state_file), self._solver.param.snapshot
        if self._latest is not None and self._latest != state:
            _remove_pair(self._latest)
        is_scheduled = every and self._solver.iter % every == 0
        self._latest = state if self._asked and not is_scheduled else None
        self._asked = False

    def _keep_time(self) -> None:
        while not self._left.wait(INTERVAL):
            self.ask()


def _remove_pair(state: Path) -> None:
    # The state goes first, so that it never lacks its weights.
    with suppress(OSError):
        state.unlink()
        state.with_name("caffemodel".join(state.name.rsplit("solverstate", 1))).unlink()
