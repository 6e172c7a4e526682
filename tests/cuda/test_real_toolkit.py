"""What the real NVRTC and cuDNN can check with no GPU. They come with the `cuda13` extra."""

import importlib.util
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from ..layers.examples import EXAMPLES
from .nets import lenet, make_solver, recurrent, residual

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("cupy", "cudnn"))), reason="needs CuPy and cuDNN"
)

# batch, channels, size, planes, kernel, stride, pad, groups
# fmt: off
CONVOLUTIONS = {
    "lenet": [(64, 1, 28, 20, 5, 1, 0, 1), (64, 20, 12, 50, 5, 1, 0, 1),
              (64, 6, 14, 16, 5, 1, 0, 1)],
    "cifar-quick": [(100, 3, 32, 32, 5, 1, 2, 1), (100, 32, 16, 32, 5, 1, 2, 1),
                    (100, 32, 8, 64, 5, 1, 2, 1)],
    "resnet20": [(128, 3, 32, 16, 3, 1, 1, 1),
                 *((128, n, 512 // n, n, 3, 1, 1, 1) for n in (16, 32, 64)),
                 *((128, n, 512 // n, 2 * n, k, 2, k // 2, 1) for n in (16, 32) for k in (1, 3))],
    "vgg": [(32, 3, 32, 64, 3, 1, 1, 1),
            *((32, n, 2048 // n, n, 3, 1, 1, 1) for n in (64, 128, 256)),
            *((32, n // 2, 2048 // n, n, 3, 1, 1, 1) for n in (128, 256))],
    "alexnet": [(32, 3, 227, 96, 11, 4, 0, 1), (32, 96, 27, 256, 5, 1, 2, 2),
                (32, 256, 13, 384, 3, 1, 1, 1),
                *((32, 384, 13, n, 3, 1, 1, 2) for n in (256, 384))],
    "mobilenet": [(16, 3, 224, 32, 3, 2, 1, 1), (16, 32, 112, 64, 1, 1, 0, 1),
                  *((16, c, 7168 // n, n, 1, 1, 0, 1)
                    for n in (128, 256, 512, 1024) for c in (n // 2, n))],
    "resnet50": [(16, 3, 224, 64, 7, 2, 3, 1), (16, 64, 56, 64, 1, 1, 0, 1),
                 *((16, c, 3584 // n, planes, k, 1, k // 2, 1) for n in (64, 128, 256, 512)
                   for c, planes, k in ((n, n, 3), (n, 4 * n, 1), (4 * n, n, 1))),
                 *((16, 2 * n, 7168 // n, planes, 1, 2, 0, 1)
                   for n in (128, 256, 512) for planes in (n, 4 * n))],
}
# fmt: on


def show_to_the_toolkit(sources=(), convolutions=()):
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("real_toolkit.py")],
        input=pickle.dumps((sources, convolutions)),
        env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
        capture_output=True,
    )
    assert result.returncode == 0, result.stderr.decode()


@pytest.fixture
def unlaunched(tuned, standin, monkeypatch):
    """Collect the kernels' sources, and neither compile nor run them."""
    sources = set()

    def load(gpu, new):
        sources.update(new)
        return [lambda *launch: None] * len(new)

    monkeypatch.setattr("netrun.backends.cuda.gpu.Gpu.load", load)
    return sources


def test_nvrtc_compiles_every_layer_and_rule_for_sm_90(unlaunched, request, tmp_path):
    for example in EXAMPLES:
        example.run()
    for rule in ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"):
        make_solver(tmp_path, lenet(), f'type: "{rule}" clip_gradients: 1').step(1)
    for kind in ("LSTM", "GRU", "RNN"):
        make_solver(tmp_path, recurrent(kind)).step(1)
    request.getfixturevalue("as_if_large")
    for text in (residual(), recurrent()):
        make_solver(tmp_path, text).step(1)
    assert len(unlaunched) > len(EXAMPLES)
    named = (source.replace("KERNEL", f"kernel{n}") for n, source in enumerate(unlaunched))
    show_to_the_toolkit(sources=["\n".join(named)])


def test_cudnn_builds_h100_plans_for_the_convolutions_of_known_nets():
    calls = []
    for rows in CONVOLUTIONS.values():
        for batch, channels, size, planes, kernel, stride, pad, groups in rows:
            places = (size + 2 * pad - kernel) // stride + 1
            shapes = (
                (batch, channels, size, size),
                (planes, channels // groups, kernel, kernel),
                (batch, planes, places, places),
            )
            for roles in (
                "signal filter response",
                "response filter signal",
                "response signal filter",
            ):
                calls.append((*shapes, (stride,) * 2, (1, 1), (pad,) * 2, roles.split()))
    show_to_the_toolkit(convolutions=calls)
