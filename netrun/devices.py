"""The choice of device, of which there is one: the CPU."""

from netrun.errors import NetrunError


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
    from netrun.backends.cpu.pool import thread_count
    from netrun.backends.cpu.target import host_target

    target = host_target()
    return {
        "Device": "CPU",
        "Name": target.cpu,
        "Target": target.triple,
        "Vector registers": f"{target.registers} of {target.lanes} floats",
        "Threads": str(thread_count()),
    }
