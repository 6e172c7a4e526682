"""These tests run on a GPU if there is one, and otherwise on the stand-in in `standin/`."""

import ctypes
import functools
import importlib.util
import os
import shutil
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest

import netrun.backends
from netrun import devices

HERE = Path(__file__).parent
STANDIN = HERE / "standin"
# The back end is imported anew with the stand-in, since its modules hold on to CuPy.
SWAPPED = ("cupy.", "cupyx.", "cudnn.", "cuda.", "fake_gpu.", "netrun.backends.cuda.")

collect_ignore = ["standin"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(HERE):
            item.add_marker(pytest.mark.cuda)


@functools.cache
def has_hardware():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    # The driver fails to start if it finds no device.
    return driver.cuInit(0) == 0 and importlib.util.find_spec("cupy") is not None


def take_swapped_modules():
    names = [name for name in sys.modules if f"{name}.".startswith(SWAPPED)]
    vars(netrun.backends).pop("cuda", None)
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def fresh_standin(patch):
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the stand-in for a GPU needs Linux and g++")
    outer = take_swapped_modules()
    patch.syspath_prepend(STANDIN)
    patch.setenv("PYTHONPATH", str(STANDIN), prepend=os.pathsep)
    try:
        from fake_gpu import machine, streams

        yield
        # Work that nothing waited for may hold a fault too.
        for device in range(machine.devices):
            streams.finish_device(device)
    finally:
        take_swapped_modules()
        sys.modules.update(outer)
        if package := outer.get("netrun.backends.cuda"):
            netrun.backends.cuda = package


@pytest.fixture
def gpu():
    """Put netrun in GPU mode, and give the `cupy` module. Child processes see the same GPU."""
    if os.environ.get("NETRUN_TEST_HARDWARE") and not has_hardware():
        pytest.fail("NETRUN_TEST_HARDWARE is set, but there is no GPU or no CuPy")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices._Choice, "on_gpu", None)
        patch.setattr(devices._Choice, "number", 0)
        patch.setattr(devices, "_choice", devices._Choice())
        with nullcontext() if has_hardware() else fresh_standin(patch):
            netrun.set_mode_gpu()
            yield importlib.import_module("cupy")


@pytest.fixture
def standin(request):
    """Give the stand-in's knobs and counters: see `Machine` in `standin/fake_gpu`."""
    if has_hardware():
        pytest.skip("needs the stand-in, and there is a GPU")
    request.getfixturevalue("gpu")
    return sys.modules["fake_gpu"].machine


@pytest.fixture
def tuned(gpu, monkeypatch):
    """Use generated kernels and the libraries, in plain float32."""
    monkeypatch.setenv("NETRUN_BACKEND", "compiled")
    monkeypatch.setenv("NETRUN_PRECISION", "strict")


@pytest.fixture
def as_if_large(tuned, monkeypatch):
    """Lower the thresholds, so that small nets take the paths of large ones."""
    for name, value in {
        "products.FEWEST_PRODUCTS": 0,
        "products.FEWEST_IN_A_STEP": 4000,
        "products.LEAST_REUSE": 2,
        "plans.LARGEST_UNFOLDING": 4000,
        "mapping.SHORTEST_PART": 1,
        "mapping.ENOUGH_THREADS": 1024,
        "queue.PIECE_WORDS": 1024,
        "executable.MOST_PERSISTENT_WORK": 0,
    }.items():
        monkeypatch.setattr(f"netrun.backends.cuda.{name}", value)
