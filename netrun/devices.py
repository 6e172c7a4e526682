"""The choice of the device on which nets run."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Protocol

from netrun.errors import NetrunError
from netrun.logs import NOTICE, log


class Movable(Protocol):
    @property
    def device(self) -> object | None: ...

    def move_to(self, gpu: int | None) -> None: ...


class _Choice(threading.local):
    """A thread that has made no choice follows the latest one. In Caffe it gets the CPU."""

    on_gpu: bool | None = None
    number = 0

    def __init__(self) -> None:
        self.nets: weakref.WeakSet[Movable] = weakref.WeakSet()
        """Those that this thread has made."""

    def set(self, name: str, value: int) -> None:
        setattr(self, name, value)
        setattr(_Choice, name, value)


_choice = _Choice()


def set_mode_cpu() -> None:
    """Run on the CPU, which is the default."""
    _set_mode(on_gpu=False)


def set_mode_gpu() -> None:
    """Run new nets on a GPU, and move there those that this thread has made for the CPU."""
    _check_gpu(_choice.number)
    _set_mode(on_gpu=True)


def set_device(device_id: int) -> None:
    """Choose the GPU for `set_mode_gpu` and for new nets. A net that is on a GPU stays there."""
    if _choice.on_gpu:
        _check_gpu(device_id)
    _choice.set("number", device_id)


def wait() -> None:
    """Wait until the chosen GPU, if any, has done all that it was given."""
    if (number := chosen_gpu()) is not None:
        from netrun.backends.cuda.gpu import Gpu

        Gpu.numbered(number).finish()


def follow_mode(net: Movable) -> None:
    _choice.nets.add(net)


def chosen_gpu() -> int | None:
    """Return the number of the GPU for a new net, or None for the CPU."""
    return _choice.number if _choice.on_gpu else None


def use_gpu(number: int) -> None:
    set_device(number)
    set_mode_gpu()


def prefer_gpu(number: int) -> None:
    """Obey a file's `solver_mode: GPU` if that is possible, and no device has been chosen."""
    if _choice.on_gpu is None:
        try:
            use_gpu(number)
        except NetrunError as error:
            notice = "The file has `solver_mode: GPU`, but netrun runs on the CPU: %s."
            log.log(NOTICE, notice, error.message)


def gpu_numbers(text: str) -> Sequence[int]:
    """Read Caffe's `-gpu` flag: `all`, or numbers with commas between them."""
    from netrun.backends.cuda.toolkit import device_count

    if text.strip().lower() == "all":
        return range(device_count())
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() for word in words):
        raise NetrunError(f"`{text}` names no GPUs", help="give a number, such as `--gpu 0`")
    return list(map(int, words))


def describe_device() -> dict[str, str]:
    """Return the facts about the chosen device, by their titles."""
    from netrun.backends.cuda.toolkit import describe

    return _describe_cpu() if (number := chosen_gpu()) is None else describe(number)


def _describe_cpu() -> dict[str, str]:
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


def _set_mode(on_gpu: bool) -> None:
    _choice.set("on_gpu", on_gpu)
    for net in list(_choice.nets):
        if (net.device is not None) != on_gpu:
            net.move_to(chosen_gpu())


def _check_gpu(number: int) -> None:
    from netrun.backends.cuda.toolkit import check_device

    check_device(number)
