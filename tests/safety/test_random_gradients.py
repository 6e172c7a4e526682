"""The gradients of whole random nets against finite differences, in float64."""

import os

import numpy as np
import pytest

from netrun.backends.array import ArrayBackend
from netrun.compiler.graph import simplify
from netrun.net.tracer import Tracer

from ..compiler.random_nets import build, random_net

SEEDS = int(os.environ.get("NETRUN_TEST_SEEDS", "12"))
# Small, so that few of a ReLU's or a maximum's corners lie within it.
STEP = 1e-8


def traced(steps, tracer):
    for step in steps:
        step.trace(tracer)
    return tracer


def evaluate(tracer, cells, arrays):
    values = [tracer.read(cell) for cell in cells]
    simple = simplify(values)
    given = {symbol: arrays.get(cell, cell.read()) for cell, symbol in tracer.inputs.items()}
    return ArrayBackend(float_type="float64").evaluate([simple[x] for x in values], given)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_gradients_match_finite_differences(seed):
    text, rng = random_net(seed), np.random.default_rng(seed)
    net = build(text).assembly
    learned = [param.blob for param in net.params if param.spec.lr_mult]
    sources, outputs = [net.blobs["x"], *learned], [net.blobs[name] for name in net.outputs]
    arrays = {net.blobs["x"].data_cell: rng.standard_normal(net.blobs["x"].shape)}
    for blob in learned:
        fan_in = blob.count / blob.shape[0] if blob.shape else 1
        arrays[blob.data_cell] = rng.standard_normal(blob.shape) / np.sqrt(fan_in)
    if "cont" in net.blobs:
        net.blobs["cont"].data[...] = rng.random(net.blobs["cont"].shape) > 0.2
    arrays |= {blob.diff_cell: rng.standard_normal(blob.shape) for blob in outputs}
    forward = traced(net.forward_steps(), Tracer())
    both = traced(net.forward_steps() + net.backward_steps(), Tracer())

    def outputs_after(cell, change):
        changed = arrays | {cell: arrays[cell] + change}
        return evaluate(forward, [blob.data_cell for blob in outputs], changed)

    diffs = evaluate(both, [blob.diff_cell for blob in sources], arrays)
    for source, diff in zip(sources, diffs, strict=True):
        # An error in any element shows in the slope along a random direction.
        direction = rng.standard_normal(source.shape)
        ends = (outputs_after(source.data_cell, sign * STEP * direction) for sign in (1, -1))
        rises = zip(outputs, *ends, strict=True)
        slope = sum(((a - b) * arrays[y.diff_cell]).sum() for y, a, b in rises) / (2 * STEP)
        typical = np.linalg.norm(diff)
        assert (diff * direction).sum() == pytest.approx(slope, abs=1e-4 * typical + 1e-4), text
