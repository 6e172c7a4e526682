"""The compiled back end against the array one, on random nets."""

import os
import random

import numpy as np
import pytest

import netrun
from netrun.backends.cpu import errands, lanes, passes, regions, schedule, splitting
from netrun.backends.cpu.target import host_target
from netrun.compiler import winograd

from .random_nets import random_net, run_passes

# For a longer hunt: NETRUN_TEST_SEEDS=1000 pytest tests/compiler
SEEDS = int(os.environ.get("NETRUN_TEST_SEEDS", "12"))


def compare(seed, monkeypatch):
    text = random_net(seed)
    expected = run_passes(text, seed)
    monkeypatch.setenv("NETRUN_BACKEND", "compiled")
    for name, got in run_passes(text, seed).items():
        error, scale = np.linalg.norm(got - expected[name]), np.linalg.norm(expected[name])
        # The second term is for gradients that cancel to 0, as a bias's does under a Softmax.
        assert error <= 2e-4 * scale + 1e-4 * np.sqrt(got.size), f"{name} of\n{text}"


@pytest.fixture(params=["", "avx2", "sse2"], ids=lambda level: level or "native")
def first_seed(request, monkeypatch):
    """Hold the code to an instruction set, and give each its own nets."""
    monkeypatch.setenv("NETRUN_ISA", request.param)
    try:
        target = host_target()
    except netrun.NetrunError:
        pytest.skip(f"this processor has no {request.param}")
    if request.param and not target.is_x86:
        pytest.skip("not an x86 processor")
    return 10_000 * target.lanes


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_net(seed, first_seed, monkeypatch):
    compare(first_seed + seed, monkeypatch)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_any_choice_of_lanes_splits_and_tasks_is_right(seed, first_seed, monkeypatch, tmp_path):
    rng = random.Random(seed)

    def at_random(nests, steady, count):
        return [rng.choice(list(lanes.choices(nest, count))) for nest in nests]

    monkeypatch.setattr(passes, "choose_lanes", at_random)
    monkeypatch.setattr(splitting, "PART_FLOATS", 512)
    monkeypatch.setattr(splitting, "SHORTEST_PRODUCT", 8)
    monkeypatch.setattr(winograd, "SMALLEST_PRODUCT", 0)
    monkeypatch.setattr(winograd, "_cost", lambda slides, **costs: -rng.random())
    monkeypatch.setattr(lanes, "CLASHING_STRIDE", 2)
    monkeypatch.setattr(lanes, "CLASHING_FLOATS", 0)
    monkeypatch.setattr(regions, "SMALLEST_FLOATS", 16)
    monkeypatch.setattr(regions, "saving", lambda members, *rest: len(members) + rng.random())
    monkeypatch.setattr(schedule, "PARALLEL_CYCLES", 3000)
    monkeypatch.setattr(schedule, "DISTANT_BYTES", 1024)
    monkeypatch.setattr(schedule, "SHARED_BYTES", 1024)
    monkeypatch.setattr(errands, "NEAR_FLOATS", 0)
    monkeypatch.setattr(errands, "SHORTEST_FLOATS", 4)
    monkeypatch.setenv("NETRUN_THREADS", str(2 + seed % 2))
    monkeypatch.setenv("NETRUN_CACHE_DIR", str(tmp_path))
    compare(first_seed + 5_000 + seed, monkeypatch)
