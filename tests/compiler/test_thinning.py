"""Strided products compute only what is read, and give the results of the full ones."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from netrun import compiler as ops
from netrun.backends.array import ArrayBackend
from netrun.compiler.affine import axes_in, positions
from netrun.compiler.gradient import gradients
from netrun.compiler.primitives import Contract
from netrun.compiler.thinning import thin_strided_products

from .running import normal, run, trace

PLANES = 8


def convolve(x, w, stride=1):
    pad, sizes = w.shape[2] // 2, [(size - 1) // stride + 1 for size in x.shape[2:]]
    n, k, c, row, column, r, s = ops.axes(x.shape[0], *w.shape[:2], *sizes, *w.shape[2:])
    pixel = stride * row + r - pad, stride * column + s - pad
    return ops.contract(x.at(n, c, *pixel), w.at(k, c, r, s), (n, k, row, column))


def block(x, wide, narrow):
    return ops.relu(convolve(ops.relu(convolve(x, wide)), narrow) + x)


def two_branches(x, wide, narrow):
    y = block(x, wide, narrow)
    return [convolve(y, narrow, stride=2) + convolve(y, narrow * narrow, stride=2)]


def also_read_whole(x, wide, narrow):
    y = block(x, wide, narrow)
    return [convolve(y, narrow, stride=2), y]


def with_gradients(x, wide, narrow):
    (y,) = two_branches(x, wide, narrow)
    return [y, *gradients([(y, y)], [x, wide, narrow])]


def arrays(height, width):
    shapes = (2, PLANES, height, width), (PLANES, PLANES, 3, 3), (PLANES, PLANES, 1, 1)
    return [normal(*shape, seed=n) for n, shape in enumerate(shapes)]


@pytest.mark.parametrize("sizes", [(12, 12), (9, 14), (2, 7), (1, 1)], ids=str)
@pytest.mark.parametrize("formula", [two_branches, also_read_whole, with_gradients])
def test_the_results_stay(formula, sizes, monkeypatch):
    monkeypatch.setenv("NETRUN_BACKEND", "compiled")
    given = arrays(*sizes)
    function = trace(formula, *given)
    exact = ArrayBackend(float_type="float64").evaluate(
        function.outputs, dict(zip(function.inputs, given, strict=True))
    )
    results = run(formula, *given)
    for got, wanted in zip(results if len(exact) > 1 else [results], exact, strict=True):
        assert_allclose(got, wanted, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize(
    ("formula", "taps_at_pixels"),
    [
        pytest.param(two_branches, (9 + 1 + 2) * 6 * 6, id="a-quarter-of-each-layer"),
        pytest.param(also_read_whole, (9 + 1) * 12 * 12 + 6 * 6, id="nothing-is-computed-twice"),
    ],
)
def test_skipped_pixels_are_not_computed(formula, taps_at_pixels):
    values = thin_strided_products(trace(formula, *arrays(12, 12))).values()
    products = [x.primitive for x in values if isinstance(x.primitive, Contract)]
    assert sum(positions(axes_in(*x.indexes)) for x in products) == 2 * PLANES**2 * taps_at_pixels
