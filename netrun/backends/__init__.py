"""Back ends turn a Function into something that runs. They know no layer."""

import os

from netrun.backends.base import Backend
from netrun.errors import NetrunError


def new_backend() -> Backend:
    """Return a back end of the kind that NETRUN_BACKEND names, `compiled` by default.

    What one back end compiles shares its scratch memory, so only one thread may use it at a time.
    """
    name = os.environ.get("NETRUN_BACKEND", "").strip().lower() or "compiled"
    # Imported here because loading LLVM takes longer than importing all the rest.
    if name == "array":
        from netrun.backends.array import ArrayBackend

        return ArrayBackend()
    if name == "compiled":
        from netrun.backends.cpu import CpuBackend

        return CpuBackend()
    raise NetrunError(
        f"NETRUN_BACKEND names the unknown back end `{name}`", help="use `compiled` or `array`"
    )
