"""One thread at a time runs a net. In pycaffe the GIL sees to that, but a pass here releases it."""

from __future__ import annotations

import os
import threading
import weakref


class Turn:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        _turns.add(self)


_turns: weakref.WeakSet[Turn] = weakref.WeakSet()


def _free_turns() -> None:
    for turn in _turns:
        turn.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    # A thread that had the turn does not exist in the child.
    os.register_at_fork(after_in_child=_free_turns)
