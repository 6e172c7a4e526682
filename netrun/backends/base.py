"""What a back end offers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from netrun.compiler.graph import Function
from netrun.mirror import Device


class Run(Protocol):
    def __call__(self, refresh: bool = True) -> bool:
        """Run once, and return False if the function's alarm stopped it.

        On a GPU the run may only have been queued. Then `Device.wait` tells of the alarm.
        `refresh=False` promises that no steady input has changed since the last call.
        """


class Executable(Protocol):
    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Run:
        """Tie the function to C-ordered arrays, which every run then reads and writes."""


class Backend(Protocol):
    @property
    def device(self) -> Device | None:
        """The GPU whose arrays it works on, or None for NumPy's."""

    def compile(self, function: Function) -> Executable: ...
