"""Finds CuPy and the GPUs, or says what is missing."""

from netrun.errors import NetrunError


def device_count() -> int:
    raise NetrunError("cannot use a GPU: CuPy is not installed")


def check_device(number: int) -> None:
    device_count()


def describe(number: int) -> dict[str, str]:
    return {"Devices": str(device_count())}
