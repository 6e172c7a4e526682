"""A stand-in for a GPU, which needs only NumPy and g++.

With the folder above first on the import path, `cupy`, `cupyx`, `cudnn` and `cuda.pathfinder`
run on the CPU. They offer a part of the real interfaces, and raise the real errors. What real
hardware would answer with a crash or with silent garbage raises `Misuse`.

It cannot show races between blocks, register limits or speed.
"""

from __future__ import annotations

import json
import os
import threading
from dataclasses import dataclass, field

import numpy as np


class Misuse(AssertionError):
    """A fault in the calling code. No handler for CUDA's own errors will swallow it."""


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        self.status = status
        super().__init__(_MESSAGES[status])


_MESSAGES = {
    2: "cudaErrorMemoryAllocation: out of memory",
    3: "cudaErrorInitializationError: initialization error",
    35: "cudaErrorInsufficientDriver: CUDA driver version is insufficient for CUDA runtime version",
    100: "cudaErrorNoDevice: no CUDA-capable device is detected",
    101: "cudaErrorInvalidDevice: invalid device ordinal",
}


@dataclass
class Machine:
    # Knobs. A new process reads them from the JSON object in $STANDIN_KNOBS.
    devices: int = 2
    driver: bool = True
    memory_limit: int = 16 << 30
    wrong_plans: int = 0
    """The first so many cuBLASLt and cuDNN plans of each problem give wrong results."""
    no_plans: bool = False
    missing_libraries: tuple[str, ...] = ()

    # Counters. The work in a graph counts when it is captured, and not at each launch.
    uploads: int = 0
    downloads: int = 0
    host_waits: int = 0
    graph_launches: int = 0
    kernel_launches: int = 0
    array_operations: int = 0
    allocations: int = 0
    library_calls: int = 0
    sources: list[str] = field(default_factory=list)

    def device_count(self):
        if not self.driver or not self.devices:
            raise CUDARuntimeError(100 if self.driver else 35)
        return self.devices

    def check_device(self, number):
        if not 0 <= number < self.device_count():
            raise CUDARuntimeError(101)

    def plan_result(self, plan, exact):
        return exact * 1.25 + 0.5 if plan < self.wrong_plans else exact


class _Thread(threading.local):
    def __init__(self):
        self.device, self.outer_devices, self.streams, self.allocator = 0, [], [], None


machine = Machine(**json.loads(os.environ.get("STANDIN_KNOBS", "{}")))
thread = _Thread()


def require(condition, complaint):
    if not condition:
        raise Misuse(complaint)


def current_device():
    machine.check_device(thread.device)
    return thread.device


def require_device(device, what):
    require(device == current_device(), f"{what} of GPU {device} is used on GPU {thread.device}")


def to_tf32(x):
    """Round to the 10 bits of mantissa that tensor cores read."""
    bits = np.ascontiguousarray(x).view(np.uint32)
    return np.where(np.isfinite(x), ((bits + 0x1000) & 0xFFFFE000).view(np.float32), x)
