"""What a back end offers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from netrun.compiler.graph import Function


class Run(Protocol):
    def __call__(self, refresh: bool = True) -> bool:
        """Run once, and return False if the function's alarm stopped it.

        `refresh=False` promises that no steady input has changed since the last call.
        """


class Executable(Protocol):
    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Run:
        """Tie the function to C-ordered arrays, which every run then reads and writes."""


class Backend(Protocol):
    def compile(self, function: Function) -> Executable: ...
