"""Finds CuPy, the driver and the GPUs, or says what is missing and how to get it."""

from __future__ import annotations

import os
from importlib import metadata
from types import ModuleType

from netrun.errors import NetrunError

INSTALL = "install netrun with the `cuda13` extra, or `cuda12` for a driver older than 580"


def is_strict() -> bool:
    """Whether convolutions must do without TF32."""
    name = os.environ.get("NETRUN_PRECISION", "").strip().lower() or "default"
    if name not in ("default", "strict"):
        message = f"NETRUN_PRECISION names the unknown precision `{name}`"
        raise NetrunError(message, help="use `default` or `strict`")
    return name == "strict"


def describe_precision() -> str:
    return "float32" if is_strict() else "TF32 in cuDNN's convolutions, float32 elsewhere"


def device_count() -> int:
    runtime = _load_cupy().cuda.runtime
    driver, built_for = runtime.driverGetVersion(), runtime.runtimeGetVersion()
    if not driver:
        raise _no_gpu(
            "no NVIDIA driver was found",
            "install one, so that `nvidia-smi` works. A container needs `--gpus all`",
        )
    if driver // 1000 < built_for // 1000:
        raise _no_gpu(
            f"CuPy is built for CUDA {_dotted(built_for)}, but the driver has {_dotted(driver)}",
            "update the driver, or uninstall CuPy and install netrun with the `cuda12` extra",
        )
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        raise _no_gpu(str(error), "check `nvidia-smi` and CUDA_VISIBLE_DEVICES") from None


def check_device(number: int) -> None:
    count = device_count()
    if not 0 <= number < count:
        present = "only GPU 0" if count == 1 else f"GPUs 0 to {count - 1}"
        raise NetrunError(
            f"there is no GPU {number}: this process sees {present}",
            help="choose one of those. CUDA_VISIBLE_DEVICES hides GPUs and renumbers the rest",
        )
    _check_compiler(number)


def describe(number: int) -> dict[str, str]:
    """Return the facts about a GPU and its libraries, by their titles."""
    from netrun.backends.cuda.gpu import Gpu

    cupy, gpu = _load_cupy(), Gpu.numbered(number)
    runtime = cupy.cuda.runtime
    facts = runtime.getDeviceProperties(number)
    with gpu.active():
        free, total = runtime.memGetInfo()
        libraries = {"cuBLASLt": gpu.cublas, "cuDNN": gpu.cudnn}
    return {
        "Device": f"GPU {number} of {device_count()}",
        "Name": facts["name"].decode(),
        "Compute capability": f"{facts['major']}.{facts['minor']}",
        "Multiprocessors": str(facts["multiProcessorCount"]),
        "Memory": f"{free / 2**30:.1f} GiB free of {total / 2**30:.1f}",
        "Driver": f"CUDA {_dotted(runtime.driverGetVersion())}",
        "CuPy": f"{cupy.__version__}, for CUDA {_dotted(runtime.runtimeGetVersion())}",
        **{name: "not found" if x is None else x.version for name, x in libraries.items()},
        "Precision": describe_precision(),
    }


def _check_compiler(number: int) -> None:
    cuda = _load_cupy().cuda
    try:
        (major, _), oldest = cuda.nvrtc.getVersion(), min(cuda.nvrtc.getSupportedArchs())
    except (ImportError, OSError, RuntimeError) as error:
        raise _no_gpu(f"CUDA's compiler, NVRTC, does not load ({error})", INSTALL) from None
    # CuPy takes the libraries that are loaded already, or else the newest that are installed.
    if major != (built_for := cuda.runtime.runtimeGetVersion() // 1000):
        raise _no_gpu(
            f"CuPy is built for CUDA {built_for}, but finds the libraries of CUDA {major}",
            "install netrun in an environment of its own, or for the same CUDA as PyTorch",
        )
    facts = cuda.runtime.getDeviceProperties(number)
    if 10 * facts["major"] + facts["minor"] < oldest:
        raise _no_gpu(
            f"the {facts['name'].decode()} is too old for CUDA {major}",
            "the `cuda12` extra serves GPUs from compute capability 5.0",
        )


def _load_cupy() -> ModuleType:
    builds = [name for name in ("cupy", "cupy-cuda12x", "cupy-cuda13x") if _is_installed(name)]
    if len(builds) > 1:
        raise _no_gpu(
            f"{' and '.join(builds)} have been installed over each other",
            f"run `pip uninstall {' '.join(builds)}`, then {INSTALL}",
        )
    try:
        import cupy
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        cause = "is not installed" if absent else f"does not load ({error.__cause__ or error})"
        raise _no_gpu(f"CuPy {cause}", INSTALL) from None
    module: ModuleType = cupy
    return module


def _is_installed(name: str) -> bool:
    return any(metadata.distributions(name=name))


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _no_gpu(cause: str, remedy: str) -> NetrunError:
    return NetrunError(f"cannot use a GPU: {cause}", help=remedy)
