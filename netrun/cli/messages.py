"""What the command writes to stderr: Caffe's log lines, or plain notes for a person."""

from __future__ import annotations

import logging
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import click

from netrun.logs import NOTICE


class StderrHandler(logging.Handler):
    """Writes to whatever `sys.stderr` is at the moment, which a progress bar replaces."""

    def __init__(self, level: int, wants_lines: bool) -> None:
        super().__init__(level)
        self._wants_lines = wants_lines

    @property
    def is_watched(self) -> bool:
        """Whether a person sees the output, and has asked neither for log lines nor for quiet."""
        on_terminal = sys.stdout.isatty() and sys.stderr.isatty()
        return on_terminal and not self._wants_lines and self.level <= NOTICE

    def keep_to_notes(self) -> None:
        """Hide Caffe's routine lines from now on, and write the rest without their prefix."""
        self.setLevel(max(self.level, NOTICE))
        self.setFormatter(_NoteFormatter())

    def emit(self, record: logging.LogRecord) -> None:
        # Training goes on when its terminal or its pipe has been closed.
        with suppress(OSError):
            print(self.format(record), file=sys.stderr, flush=True)


class _NoteFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{'warning: ' * (record.levelno > NOTICE)}{record.getMessage()}"


pass_stderr = click.make_pass_decorator(StderrHandler)


def open_log_file(folder: Path, level: int) -> logging.Handler:
    """Return a handler for a new file in `folder`. As in glog, `caffe.INFO` there leads to it."""
    name = f"caffe.log.INFO.{time.strftime('%Y%m%d-%H%M%S')}.{os.getpid()}"
    handler = logging.FileHandler(folder / name, "w", "utf-8", errors="replace")
    handler.setLevel(level)
    link = folder / "caffe.INFO"
    # Windows allows few users to make links.
    with suppress(OSError):
        if link.is_symlink():
            link.unlink()
        link.symlink_to(name)
    return handler
