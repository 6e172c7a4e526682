"""netrun's log, in the form of the glog lines that Caffe writes and people's scripts parse."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

log = logging.getLogger("netrun")

NOTICE = 25
"""The level of what a person should see even where Caffe's routine lines are hidden."""

GLOG_LEVELS = (logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)
"""The levels that `GLOG_minloglevel` numbers from 0."""


class GlogFormatter(logging.Formatter):
    """Starts each line like `I0102 17:08:23.660540 10168 solver.py:272] `."""

    def format(self, record: logging.LogRecord) -> str:
        letter = "IWEF"[sum(record.levelno >= level for level in GLOG_LEVELS[1:])]
        time = datetime.fromtimestamp(record.created).strftime("%m%d %H:%M:%S.%f")
        prefix = f"{letter}{time} {record.process:5} {record.filename}:{record.lineno}] "
        return "\n".join(prefix + line for line in record.getMessage().split("\n"))


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """Send the log to `handler`, as glog lines, while the block runs. Then close the handler."""
    handler.setFormatter(GlogFormatter())
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        handler.close()
