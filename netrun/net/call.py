"""A script's request for a pass, worked out once so that repeating it costs next to nothing."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from netrun.blob import Blob
from netrun.cell import Cell
from netrun.net.assembly import Assembly
from netrun.net.pipeline import Step


@dataclass(slots=True)
class Call:
    net: Assembly
    key: Hashable
    steps: Callable[[], list[Step]]
    wanted: list[tuple[str, Cell]]

    def __post_init__(self) -> None:
        for _, cell in self.wanted:
            cell.watch()

    @staticmethod
    def forward(net: Assembly, first: int, last: int, wanted: Mapping[str, Blob]) -> Call:
        cells = [(name, blob.data_cell) for name, blob in wanted.items()]
        return Call(net, f"forward {first} {last}", partial(net.forward_steps, first, last), cells)

    @staticmethod
    def backward(net: Assembly, first: int, last: int, wanted: Mapping[str, Blob]) -> Call:
        cells = [(name, blob.diff_cell) for name, blob in wanted.items()]
        return Call(
            net, f"backward {first} {last}", partial(net.backward_steps, first, last), cells
        )

    def run(self) -> dict[str, np.ndarray]:
        self.net.pipeline(self.key, self.steps).run()
        arrays = {}
        for name, cell in self.wanted:
            arrays[name] = cell.lend()
        return arrays
