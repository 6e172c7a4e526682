"""pycaffe's choice of device."""

from netrun.errors import NetrunError


def set_mode_cpu() -> None:
    """Run nets on the CPU, which is the only device and so the default."""


def set_mode_gpu() -> None:
    raise NetrunError("netrun has no GPU back end", help="call `set_mode_cpu()` instead")
