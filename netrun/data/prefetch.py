"""Loads batches ahead of the net, each on a thread that ends with it.

No thread waits for work, so none outlives its net by more than a moment, and a process that forks
has no queue to repair.
"""

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

Request = TypeVar("Request", bound=Hashable)
Result = TypeVar("Result")


class Prefetcher(Generic[Request, Result]):
    """Calls `load`, early where that was asked for. `load` must not refer to this object."""

    def __init__(self, load: Callable[[Request], Result]) -> None:
        self._load = load
        self._jobs: dict[Request, _Job[Result]] = {}
        weakref.finalize(self, _cancel, self._jobs.values())

    def get(self, request: Request) -> Result:
        """Return `load(request)`, or raise its error. A request out of turn ends all others."""
        if job := self._jobs.get(request):
            job.join()
            del self._jobs[request]
            if job.results:
                return job.results.pop()
        # A load that failed on its thread runs again here, and so raises in the caller's.
        self.clear()
        return self._load(request)

    def clear(self) -> None:
        """End all loads, and forget their results."""
        _cancel(self._jobs.values())
        _wait_for(self._jobs.values())
        self._jobs.clear()

    def expect(self, requests: Collection[Request]) -> None:
        """Start on those of the requests that are new, and give up on all others."""
        for request in self._jobs.keys() - requests:
            self._jobs.pop(request).cancelled = True
        for request in requests:
            if request not in self._jobs:
                job = _Job(partial(self._load, request))
                # If the system has no thread to spare, `get` does the work.
                with suppress(RuntimeError):
                    job.start()
                    self._jobs[request] = job


def stop_if_unwanted() -> None:
    """End the calling load if nobody will ask for its result. Long loads call this as they go."""
    job = threading.current_thread()
    if isinstance(job, _Job) and job.cancelled:
        raise InterruptedError


class _Job(threading.Thread, Generic[Result]):
    def __init__(self, work: Callable[[], Result]) -> None:
        super().__init__(name="netrun-prefetch", daemon=True)
        self._work = work
        self.results: list[Result] = []
        self.cancelled = False

    def run(self) -> None:
        with suppress(Exception):
            self.results.append(self._work())


def _cancel(jobs: Iterable[_Job[Result]]) -> None:
    for job in list(jobs):
        job.cancelled = True


def _wait_for(jobs: Iterable[_Job[Result]]) -> None:
    for job in jobs:
        job.join()


def _running_jobs() -> list[_Job[object]]:
    return [job for job in threading.enumerate() if isinstance(job, _Job) and job.is_alive()]


@atexit.register
def _stop_all() -> None:
    _cancel(_running_jobs())
    _wait_for(_running_jobs())


# A thread that held a lock, in a reader or in a library, would leave it locked in the child.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _wait_for(_running_jobs()))
