from cupy.cuda import compiler, driver, memory, nvrtc, runtime
from fake_gpu import machine as _machine
from fake_gpu.arrays import Device
from fake_gpu.memory import MemoryPointer, UnownedMemory, alloc, using_allocator
from fake_gpu.streams import Event, Graph, Stream, get_current_stream


def is_available():
    return _machine.driver and _machine.devices > 0
