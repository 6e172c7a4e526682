"""Streams, events and graphs. Work runs as late as CUDA allows, so a missing wait shows."""

import itertools
import threading
import weakref
from collections import deque

from fake_gpu import current_device, machine, require, require_device, thread

LONGEST_QUEUE = 1024
_lock = threading.RLock()
_handles = itertools.count(0x7000_0000_0000, 64)  # Too large for an undeclared ctypes argument.
_queues = {}


class Queue:
    """What a stream's handle stands for."""

    def __init__(self, device, legacy=False, blocking=True):
        self.device, self.legacy, self.blocking = device, legacy, blocking
        self.waiting, self.finished, self.capture = deque(), 0, None

    @property
    def end(self):
        with _lock:
            return self.finished + len(self.waiting)

    def submit(self, work, blocks=()):
        """Queue or capture `work`, which touches the memory `blocks`."""
        require_device(self.device, "a stream")
        for block in blocks:
            require_device(block.device, "memory")
        if self.capture:
            self.capture.work.append(work)
            self.capture.blocks.update(blocks)
            return
        with _lock:
            for other in self._ordered_with():
                self.follow(other, other.end)
            self.waiting.append(lambda alive=blocks: work())
            self.run_until(self.end - LONGEST_QUEUE)

    def _ordered_with(self):
        """The default stream and the blocking streams of a device wait for each other."""
        peers = [q for q in _queues.values() if q.device == self.device and q.blocking]
        return [q for q in peers if self.blocking and q.legacy != self.legacy and q.waiting]

    def follow(self, other, position):
        self.waiting.append(lambda: other.run_until(position))

    def run_until(self, position):
        with _lock:
            while self.finished < position:
                self.finished += 1
                self.waiting.popleft()()

    def finish(self):
        self.submit(lambda: None)
        self.run_until(self.end)

    def synchronize(self):
        self.refuse_in_capture("waiting")
        machine.host_waits += 1
        if self.legacy:
            self.finish()
        self.run_until(self.end)

    def refuse_in_capture(self, what):
        require(not self.capture, f"{what} during stream capture")


def queue_of(handle):
    if handle in (0, 1):
        with _lock:
            return _queues.setdefault(current_device(), Queue(current_device(), legacy=True))
    require(handle > 0xFFFF and handle in _queues, f"{handle:#x} is no stream")
    return _queues[handle]


def get_current_stream():
    entered = [stream for device, stream in thread.streams if device == current_device()]
    return entered[-1] if entered else Stream.null


def queue_for(stream=None):
    return queue_of((stream or get_current_stream()).ptr)


def finish_device(device):
    for queue in list(_queues.values()):
        if queue.device == device:
            queue.refuse_in_capture("waiting for the device")
            queue.run_until(queue.end)


def _poll(queue, position):
    """Work is unfinished when it is first asked about, and finished the next time."""
    finished = queue.finished >= position
    queue.run_until(position)
    return finished


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.device_id = (0, -1) if null else (next(_handles), current_device())
        if not null:
            with _lock:
                _queues[self.ptr] = Queue(self.device_id, blocking=not non_blocking)

    def __enter__(self):
        if self.device_id not in (-1, current_device()):
            raise RuntimeError(f"the stream is of device {self.device_id}, not {thread.device}")
        thread.streams.append((thread.device, self))
        return self

    def __exit__(self, *error):
        thread.streams.pop()

    @property
    def done(self):
        queue = queue_for(self)
        queue.refuse_in_capture("asking about the stream")
        return _poll(queue, queue.end)

    def synchronize(self):
        queue_for(self).synchronize()

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        queue_for(self).refuse_in_capture("waiting for an event")
        if event._mark:
            queue_for(self).follow(*event._mark)

    def is_capturing(self):
        return bool(queue_for(self).capture)

    def begin_capture(self, mode=None):
        if not self.ptr:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        queue_for(self).refuse_in_capture("beginning a capture")
        queue_for(self).capture = _Capture()

    def end_capture(self):
        queue = queue_for(self)
        require(queue.capture, "the stream is not capturing")
        capture, queue.capture = queue.capture, None
        return Graph(capture, queue.device)


Stream.null = Stream(null=True)


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._device, self._mark = current_device(), None

    def record(self, stream=None):
        queue = queue_for(stream)
        require(queue.device == self._device, "an event is recorded on another GPU's stream")
        queue.refuse_in_capture("recording an event")
        if queue.legacy:
            queue.submit(lambda: None)
        self._mark = queue, queue.end

    @property
    def done(self):
        return not self._mark or _poll(*self._mark)

    def synchronize(self):
        # A wait counts only if there is something to wait for.
        machine.host_waits += not self.done


class Lifetime:
    """Stands among a graph's blocks for another object that the graph needs alive."""

    def __init__(self, owner):
        self._owner, self.device = weakref.ref(owner), current_device()

    @property
    def freed(self):
        return self._owner() is None


class _Capture:
    def __init__(self):
        self.work, self.blocks = [], set()


class Graph:
    def __init__(self, capture, device):
        self._capture, self._device = capture, device

    def launch(self, stream=None):
        capture, queue = self._capture, queue_for(stream)
        require_device(self._device, "a graph")
        queue.refuse_in_capture("launching a graph")
        require(
            not any(block.freed for block in capture.blocks), "a graph uses freed memory or plans"
        )
        machine.graph_launches += 1
        queue.submit(lambda: [work() for work in capture.work])
