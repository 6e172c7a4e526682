"""What must hold for every layer, checked on each row of the table of examples."""

import numpy as np
import pytest

from netrun import CompiledLayer, HostLayer
from netrun.backends.array import ArrayBackend
from netrun.compiler.gradient import gradients
from netrun.compiler.graph import simplify
from netrun.compiler.value import placeholder
from netrun.layers.registry import layer_types

from .examples import EXAMPLES

TYPES = layer_types()
COMPILED = [example for example in EXAMPLES if issubclass(TYPES[example.type], CompiledLayer)]


def test_every_type_that_computes_has_an_example_with_a_formula():
    def computes(name, kind):
        is_source = issubclass(kind, HostLayer) and kind.bottom_count == (0, 0)
        return not is_source and name not in ("HDF5Output", "Python")

    built_in = {name: kind for name, kind in TYPES.items() if kind.__module__.startswith("netrun.")}
    wanted = {name for name, kind in built_in.items() if computes(name, kind)}
    assert wanted == {example.type for example in EXAMPLES if example.expected}


@pytest.mark.parametrize("example", [e for e in EXAMPLES if e.expected], ids=str)
def test_tops_follow_the_formula(example):
    net = example.net()
    blobs = [*(net.blobs[name] for name in example.bottom_names), *net.layer_dict["layer"].blobs]
    expected = example.expected(*(blob.data.astype(float) for blob in blobs))
    tops = net.forward()
    expected = expected if isinstance(expected, tuple) else (expected,)
    for name, array in zip(example.top_names, expected, strict=True):
        assert tops[name].shape == np.shape(array)
        np.testing.assert_allclose(tops[name], array, rtol=1e-5, atol=1e-5)


def evaluate(values, arrays):
    simple = simplify(values)
    return ArrayBackend(float_type="float64").evaluate([simple[x] for x in values], arrays)


@pytest.mark.parametrize("example", COMPILED, ids=str)
def test_gradients_match_finite_differences(example):
    net, random, step = example.net(), np.random.default_rng(2), 1e-6
    layer, bottoms = net.layer_dict["layer"], [net.blobs[name] for name in example.bottom_names]
    graph = layer.trace([blob.shape for blob in bottoms])
    cells = [*(blob.data_cell for blob in [*bottoms, *layer.blobs]), *layer.states]
    symbols = [*graph.bottoms, *graph.weights, *graph.states]
    arrays = {x: cell.read().astype(float) for x, cell in zip(symbols, cells, strict=True)}
    tops = graph.tops[: len(example.top_names)]
    seeds = [placeholder("diff", top.shape) for top in tops]
    arrays |= {seed: random.standard_normal(seed.shape) for seed in seeds}

    def objective(source, change):
        results = evaluate(tops, arrays | {source: arrays[source] + change})
        return sum((y * arrays[seed]).sum() for y, seed in zip(results, seeds, strict=True))

    labels = {x for n, x in enumerate(graph.bottoms) if not example.is_random(n)}
    sources = [
        *graph.bottoms,
        *(w for n, w in enumerate(graph.weights) if n not in layer.statistics),
    ]
    diffs = evaluate(gradients(zip(tops, seeds, strict=True), sources), arrays)
    # Caffe's ContrastiveLoss adds 1e-4 to a divisor in its gradient.
    tolerance = 1e-3 if example.type == "ContrastiveLoss" else 1e-6
    for source, diff in zip(sources, diffs, strict=True):
        if source in labels or not example.differentiable:
            assert not diff.any()
            continue
        # An error in any element shows in the slope along a random direction.
        direction = random.standard_normal(source.shape)
        rise = objective(source, step * direction) - objective(source, -step * direction)
        assert (diff * direction).sum() == pytest.approx(rise / (2 * step), tolerance, 1e-7)


@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_the_compiled_back_end_agrees_with_the_array_one(example, monkeypatch):
    expected = example.run()
    monkeypatch.setenv("NETRUN_BACKEND", "compiled")
    for name, array in example.run().items():
        np.testing.assert_allclose(array, expected[name], rtol=1e-4, atol=1e-5, err_msg=name)
