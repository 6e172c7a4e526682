"""What a user is told about a GPU, and about the lack of one."""

import subprocess
import sys
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

import netrun
from netrun.cli import main

from .nets import make_solver, residual


def query(*flags):
    result = CliRunner().invoke(main, ["device_query", *flags], catch_exceptions=False)
    return result.exit_code, result.output


def test_import_leaves_cupy_alone():
    script = "import sys, netrun, netrun.cli; sys.exit('cupy' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_device_query_shows_what_was_found(gpu):
    status, output = query("-gpu", "0")
    assert status == 0
    for title in ("Name", "Compute capability", "Memory", "Driver", "cuBLASLt", "cuDNN", "TF32"):
        assert title in output


@pytest.mark.parametrize(
    ("knobs", "flag", "cause", "remedy"),
    [
        ({"driver": False}, "0", "no NVIDIA driver", "nvidia-smi"),
        ({"devices": 0}, "all", "no CUDA-capable device", "CUDA_VISIBLE_DEVICES"),
        ({}, "2", "there is no GPU 2: this process sees GPUs 0 to 1", "choose one"),
        ({}, "first", "`first` names no GPUs", "--gpu 0"),
    ],
)
def test_a_gpu_that_is_not_there(knobs, flag, cause, remedy, standin, monkeypatch):
    with monkeypatch.context() as patch:
        for name, value in knobs.items():
            patch.setattr(standin, name, value)
        status, output = query("--gpu", flag)
    assert status == 1
    assert cause in output
    assert remedy in output


def test_no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(netrun.NetrunError, match=r"(?s)CuPy is not installed.*`cuda13` extra"):
        netrun.set_mode_gpu()


def test_a_cupy_for_a_newer_driver(gpu, standin, monkeypatch):
    monkeypatch.setattr(gpu.cuda.runtime, "driverGetVersion", lambda: 12040)
    with pytest.raises(netrun.NetrunError, match=r"(?s)the driver has 12\.4.*`cuda12` extra"):
        netrun.set_mode_gpu()


@pytest.mark.parametrize(
    ("name", "answer", "cause"),
    [
        ("getVersion", (12, 9), "built for CUDA 13, but finds the libraries of CUDA 12"),
        ("getSupportedArchs", (100, 120), "the Stand-in GPU is too old for CUDA 13"),
    ],
)
def test_a_compiler_that_does_not_suit(name, answer, cause, gpu, standin, monkeypatch):
    monkeypatch.setattr(gpu.cuda.nvrtc, name, lambda: answer)
    with pytest.raises(netrun.NetrunError, match=cause):
        netrun.set_mode_gpu()


@pytest.mark.parametrize(
    ("call", "status", "cause"),
    [
        ("cupy.cuda.Stream", 3, "GPU 0 has failed: cudaErrorInitializationError"),
        ("cupy.cuda.Stream", 2, "GPU 0 is full"),
        ("cupyx.empty_pinned", 2, "GPU 0 is full"),
    ],
)
def test_an_error_of_cuda(call, status, cause, tuned, gpu, standin, tmp_path, monkeypatch):
    monkeypatch.setattr(call, Mock(side_effect=gpu.cuda.runtime.CUDARuntimeError(status)))
    with pytest.raises(netrun.NetrunError, match=cause):
        make_solver(tmp_path, residual()).step(1)


def test_an_array_that_an_int_cannot_index(tuned, tmp_path, monkeypatch):
    monkeypatch.setattr("netrun.backends.cuda.executable.MOST_ELEMENTS", 1000)
    with pytest.raises(netrun.NetrunError, match="more than 1,000 elements"):
        make_solver(tmp_path, residual()).step(1)


def test_two_cupys(gpu, monkeypatch):
    monkeypatch.setattr("netrun.backends.cuda.toolkit._is_installed", lambda name: name != "cupy")
    with pytest.raises(netrun.NetrunError, match="pip uninstall cupy-cuda12x cupy-cuda13x"):
        netrun.set_mode_gpu()


def test_no_cudnn(as_if_large, standin, tmp_path, caplog):
    standin.missing_libraries = ("cudnn",)
    make_solver(tmp_path, residual()).step(1)
    assert "cuDNN does not load" in caplog.text
    assert "`cuda13` extra" in caplog.text


def test_a_full_gpu(standin, backend, tmp_path):
    standin.memory_limit = 2**20
    with pytest.raises(netrun.NetrunError, match=r"(?s)GPU 0 is full.*lower `batch_size`"):
        make_solver(tmp_path, residual(batch=64, size=20)).step(1)


def test_the_log_states_the_precision(standin, make_net, caplog):
    caplog.set_level("INFO", "netrun")
    make_net("", x=(1,))
    assert "Precision: TF32 in cuDNN's convolutions, float32 elsewhere" in caplog.messages
