"""Shows sources and convolutions to the real NVRTC and cuDNN, as for an H100, with no GPU.

It runs as a program of its own, because the stand-in hides those libraries from the tests.
"""

import json
import pickle
import sys

from cuda import pathfinder
from cupy_backends.cuda.libs import nvrtc

from netrun.backends.cuda.cudnn import build_plans, import_front_end
from netrun.backends.cuda.products import Convolution

H100 = {
    "deviceVer": 900,
    "deviceName": "NVIDIA H100 80GB HBM3",
    "cudaDeviceId": 0,
    "pciDeviceId": 9008,
    "driverVer": 13000,
    "isTccDriver": 0,
    "supportCoopLaunch": 1,
    "multiProcessorCount": 132,
    "warpSize": 32,
    "maxGridSize": [2**31 - 1, 65535, 65535],
    "maxBlockSize": [1024, 1024, 64],
    "maxThreadsPerBlock": 1024,
    "maxThreadsPerSM": 2048,
    "maxCtasPerSM": 32,
    "regsPerBlock": 65536,
    "maxRegistersPerSM": 65536,
    "maxSharedMemoryPerBlock": 49152,
    "maxSharedMemoryPerBlockOptin": 232448,
    "reservedSharedMemoryPerBlock": 1024,
    "totalGlobalMem": 85017493504,
    "l2CacheSize": 52428800,
    "smClockRateKHz": 1980000,
    "memClockRateKHz": 2619000,
    "memoryBusWidth": 5120,
    "oversizedSharedMemoryPerBlock": 0,
    "smCountOrigin": 0,
}


def compile_for_sm_90(source):
    pathfinder.load_nvidia_dynamic_lib("nvrtc")
    program = nvrtc.createProgram(source, "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(program, ["-arch=sm_90", "-ftz=true", "--fmad=false", "--std=c++17"])
    except nvrtc.NVRTCError:
        sys.exit(nvrtc.getProgramLog(program))
    assert nvrtc.getCUBIN(program)


def check_plans(fields):
    cudnn, convolution = import_front_end(), Convolution(*fields)
    device = cudnn.create_device_properties(json.dumps(H100))
    for strict in (False, True):
        assert any(build_plans(convolution, strict, device_property=device)), (convolution, strict)


if __name__ == "__main__":
    sources, convolutions = pickle.load(sys.stdin.buffer)
    for source in sources:
        compile_for_sm_90(source)
    for fields in convolutions:
        check_plans(fields)
