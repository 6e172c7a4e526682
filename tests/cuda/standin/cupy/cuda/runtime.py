from operator import index as _index

from fake_gpu import CUDARuntimeError
from fake_gpu import current_device as getDevice
from fake_gpu import machine as _machine
from fake_gpu import memory as _memory
from fake_gpu.arrays import Device as _Device
from fake_gpu.streams import queue_of as _queue_of

memcpyHostToDevice, memcpyDeviceToHost, memcpyDeviceToDevice = 1, 2, 3
_COPIES = {1: _memory.upload, 2: _memory.download, 3: _memory.copy_on_device}


def getDeviceCount():
    return _machine.device_count()


def setDevice(device):
    _Device(device).use()


def getDeviceProperties(device):
    _machine.check_device(device)
    return {
        "name": b"Stand-in GPU",
        "major": 9,
        "minor": 0,
        "totalGlobalMem": _machine.memory_limit,
        "multiProcessorCount": 132,
        "warpSize": 32,
        "maxThreadsPerBlock": 1024,
        "maxThreadsPerMultiProcessor": 2048,
        "maxThreadsDim": (1024, 1024, 64),
        "maxGridSize": (2**31 - 1, 65535, 65535),
        "regsPerBlock": 65536,
        "sharedMemPerBlock": 49152,
        "sharedMemPerBlockOptin": 232448,
        "totalConstMem": 65536,
        "l2CacheSize": 52428800,
    }


def driverGetVersion():
    return 13000 if _machine.driver else 0


def runtimeGetVersion():
    return 13000


def memGetInfo():
    getDevice()
    return _machine.memory_limit - _memory.used_bytes(), _machine.memory_limit


def memcpyAsync(dst, src, size, kind, stream):
    _COPIES[kind](_index(dst), _index(src), _index(size), _queue_of(_index(stream)))


def memsetAsync(ptr, value, size, stream):
    view, block = _memory.bytes_at(_index(ptr), _index(size))
    _queue_of(_index(stream)).submit(lambda: view.fill(value), [block])


def streamSynchronize(stream):
    _queue_of(stream).synchronize()


def deviceSynchronize():
    _Device().synchronize()
