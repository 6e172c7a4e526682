"""Back ends turn a Function into something that runs. They know no layer."""

import os

from netrun.backends.base import Backend
from netrun.errors import NetrunError


def new_backend(gpu: int | None = None) -> Backend:
    """Return a back end of the kind that NETRUN_BACKEND names, for the CPU or for a GPU.

    What one back end compiles shares its scratch memory, so only one thread may use it at a time.
    """
    name = os.environ.get("NETRUN_BACKEND", "").strip().lower() or "compiled"
    if name not in ("array", "compiled"):
        message = f"NETRUN_BACKEND names the unknown back end `{name}`"
        raise NetrunError(message, help="use `compiled` or `array`")
    # Imported here because loading LLVM or CuPy takes longer than importing all the rest.
    if gpu is not None:
        from netrun.backends.cuda.executable import CudaBackend
        from netrun.backends.cuda.plain import PlainBackend

        return PlainBackend(gpu) if name == "array" else CudaBackend(gpu)
    if name == "array":
        from netrun.backends.array import ArrayBackend

        return ArrayBackend()
    from netrun.backends.cpu import CpuBackend

    return CpuBackend()
