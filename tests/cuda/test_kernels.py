"""Generated kernels and the libraries' calls against the array back end on the CPU."""

import os

import numpy as np
import pytest

from ..compiler.random_nets import random_net, run_passes
from ..layers.examples import EXAMPLES
from .nets import on_the_cpu

SEEDS = int(os.environ.get("NETRUN_TEST_SEEDS", "12"))


@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_every_layer_forward_and_backward(example, gpu, backend):
    with on_the_cpu():
        expected = example.run()
    for name, array in example.run().items():
        np.testing.assert_allclose(array, expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


def compare(text, seed=0):
    with on_the_cpu():
        expected = run_passes(text, seed)
    for name, got in run_passes(text, seed).items():
        error, scale = np.linalg.norm(got - expected[name]), np.linalg.norm(expected[name])
        assert error <= 2e-4 * scale + 1e-4 * np.sqrt(got.size), f"{name} of\n{text}"


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_net(seed, tuned):
    compare(random_net(seed), seed)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_net_with_the_choices_of_a_large_one(seed, tuned, as_if_large):
    compare(random_net(7_000 + seed), seed)
