"""A run's metrics as TensorBoard's events."""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar


class Events:
    """Writes at once. With SummaryWriter's thread, a full disk would block the training."""

    def __init__(self, folder: Path, iteration: int) -> None:
        folder.mkdir(exist_ok=True)
        self._writer = EventsWriter(str(folder.absolute() / "events"), f".{iteration:010}")
        # This tells TensorBoard to forget what an earlier try logged from here on.
        self._write(iteration, session_log=SessionLog(status=SessionLog.START))

    def add(self, iteration: int, values: Mapping[str, float]) -> None:
        for column, value in values.items():
            # A slash gathers the charts under "train" and "test".
            tag = column.replace("_", "/", 1) if column.startswith("t") else column
            self._write(iteration, summary=scalar(tag, value))

    def close(self) -> None:
        self._writer.close()

    def _write(self, iteration: int, **content: object) -> None:
        self._writer.write_event(Event(wall_time=time.time(), step=iteration, **content))
        self._writer.flush()
