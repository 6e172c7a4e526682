"""The choice of device, of which there is one: the CPU."""

import os

from netrun.errors import NetrunError

_VECTOR_UNITS = {"avx512f": "AVX-512", "avx2": "AVX2", "sse2": "SSE2", "neon": "NEON"}


def set_mode_cpu() -> None:
    """Run nets on the CPU, which is the only device and so the default."""


def set_mode_gpu() -> None:
    raise no_gpu("call `set_mode_cpu()` instead, or leave the call out")


def set_device(device_id: int) -> None:
    """Choose the GPU that `set_mode_gpu` would use. It has no effect on the CPU."""


def no_gpu(remedy: str) -> NetrunError:
    return NetrunError("cannot use a GPU: this version of netrun runs on the CPU only", help=remedy)


def describe_cpu() -> dict[str, str]:
    """Return the facts that decide how fast compiled code runs here, by their titles."""
    import llvmlite.binding as llvm

    features = llvm.get_host_cpu_features()
    vectors = [title for name, title in _VECTOR_UNITS.items() if features.get(name)]
    return {
        "Device": "CPU",
        "Name": llvm.get_host_cpu_name(),
        "Target": llvm.get_process_triple(),
        "Vector units": ", ".join(vectors) or "unknown",
        "Logical cores": str(os.cpu_count()),
        "LLVM version": ".".join(map(str, llvm.llvm_version_info)),
    }
