"""Convolutions by Winograd's method, in all three passes, against the direct sums in float64."""

import numpy as np
import pytest

from netrun import compiler as ops
from netrun.backends.array import ArrayBackend
from netrun.compiler import winograd
from netrun.compiler.gradient import gradients
from netrun.compiler.graph import merger
from netrun.compiler.primitives import Transform

from .running import normal, run, trace


def all_passes(kernel, pad, groups, stride=1, dilation=1):
    def formula(x, w, dy):
        rank, depth, width = len(kernel), w.shape[1], w.shape[0] // groups
        n, g, k, c, *rest = ops.axes(x.shape[0], groups, width, depth, *dy.shape[2:], *kernel)
        places, taps = rest[:rank], rest[rank:]
        pixel = (stride * at + dilation * tap - pad for at, tap in zip(places, taps, strict=True))
        out = (n, g * width + k, *places)
        y = ops.contract(x.at(n, g * depth + c, *pixel), w.at(g * width + k, c, *taps), out)
        return [y, *gradients([(y, dy)], [x, w])]

    return formula


@pytest.mark.parametrize(
    ("sizes", "kernel", "pad", "groups", "transforms"),
    [
        pytest.param((12, 12), (5, 5), 0, 1, 6, id="5x5"),
        pytest.param((13, 10), (3, 3), 1, 1, 6, id="3x3-padded-with-partial-tiles"),
        pytest.param((11, 9), (5, 3), 2, 2, 6, id="grouped"),
        pytest.param((40,), (7,), 3, 1, 6, id="one-axis"),
        pytest.param((20, 16), (9, 9), 0, 1, 6, id="too-wide-for-both-axes"),
        pytest.param((5, 8, 8), (3, 3, 3), 1, 1, 6, id="three-axes"),
        pytest.param((12, 12), (1, 1), 0, 1, 0, id="nothing-slides"),
    ],
)
def test_it_gives_the_direct_result(sizes, kernel, pad, groups, transforms, monkeypatch):
    check(monkeypatch, sizes, kernel, pad, groups, transforms)


@pytest.mark.parametrize(
    ("sizes", "kernel", "pad", "groups", "stride", "dilation"),
    [
        pytest.param((67, 67), (11, 11), 0, 1, 4, 1, id="11x11-at-stride-4"),
        pytest.param((40, 37), (7, 7), 3, 2, 2, 1, id="padded-grouped-with-pixels-left-over"),
        pytest.param((60,), (8,), 1, 1, 2, 1, id="one-axis-whole-phases"),
        pytest.param((23, 26), (3, 3), 2, 1, 1, 2, id="dilated"),
    ],
)
def test_strides_and_dilation_become_phases(
    sizes, kernel, pad, groups, stride, dilation, monkeypatch
):
    check(monkeypatch, sizes, kernel, pad, groups, 6, stride, dilation)


def check(monkeypatch, sizes, kernel, pad, groups, transforms, stride=1, dilation=1):
    monkeypatch.setenv("NETRUN_BACKEND", "compiled")
    monkeypatch.setattr(winograd, "SMALLEST_PRODUCT", 0)
    for cost in ("DATA_COST", "FILTER_COST"):
        monkeypatch.setattr(winograd, cost, 0)
    reach = [dilation * (taps - 1) + 1 for taps in kernel]
    counts = [(size + 2 * pad - n) // stride + 1 for size, n in zip(sizes, reach, strict=True)]
    shapes = (3, 16, *sizes), (20, 16 // groups, *kernel), (3, 20, *counts)
    arrays = [normal(*shape, seed=n) for n, shape in enumerate(shapes)]
    formula = all_passes(kernel, pad, groups, stride, dilation)
    function = trace(formula, *arrays)

    # Each of the three arrays is transformed once, and each result transformed back.
    rewritten = function.rewritten(winograd.use_winograd, merger())
    assert sum(isinstance(x.primitive, Transform) for x in rewritten.values()) == transforms
    given = dict(zip(function.inputs, arrays, strict=True))
    expected = ArrayBackend(float_type="float64").evaluate(function.outputs, given)
    for got, wanted in zip(run(formula, *arrays), expected, strict=True):
        assert np.linalg.norm(got - wanted) < 1e-5 * np.linalg.norm(wanted)
