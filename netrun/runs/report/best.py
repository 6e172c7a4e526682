"""The weights that have done best in a run's first test net."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from netrun.formats.atomic import atomic_write
from netrun.net import Net
from netrun.net.assembly import Assembly
from netrun.runs.folder import Run


class Record(NamedTuple):
    iteration: int
    metric: str
    value: float


class Best:
    """Goes by the net's accuracy or, if it has none, by its loss."""

    def __init__(self, run: Run, test_net: Assembly, columns: Mapping[str | None, str]) -> None:
        self._run, self._note = run, run.folder / "best.json"
        accuracies = [
            columns[name]
            for node in test_net.nodes
            for name in node.top_names
            if node.layer.type.endswith("Accuracy") and name in columns
            if node.layer.spec.accuracy_param.top_k == 1
        ]
        # Side heads, such as GoogLeNet's, come before the main one.
        self._metric, self._sign = (accuracies[-1], 1) if accuracies else (columns.get(None), -1)
        self.record: Record | None = None
        with suppress(OSError, TypeError, ValueError):
            earlier = Record(**json.loads(self._note.read_bytes()))
            self.record = earlier if earlier.metric == self._metric else None

    def consider(self, iteration: int, values: Mapping[str, float], net: Net) -> None:
        """Save the net if it has been trained at all, and beats every earlier test."""
        if self._metric is None or not iteration or not math.isfinite(values[self._metric]):
            return
        record = Record(iteration, self._metric, values[self._metric])
        if self.record is None or self._sign * (record.value - self.record.value) > 0:
            self._run.save_weights(net, "best")
            with atomic_write(self._note) as file:
                file.write(f"{json.dumps(record._asdict())}\n".encode())
            self.record = record
