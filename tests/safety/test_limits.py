"""What is too large is refused before it is tried, and a file reaches nothing outside itself."""

import contextlib
import re
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from netrun import NetrunError, memory
from netrun.formats.atomic import atomic_write
from netrun.formats.hdf5_weights import read_solver_state
from netrun.formats.weights import read_weights

from ..layers.examples import EXAMPLES

RELU = 'layer { name: "y" type: "ReLU" bottom: "x" top: "y" }'
DENSE = """layer { name: "y" type: "InnerProduct" bottom: "x" top: "y"
                   inner_product_param { num_output: %d weight_filler { type: "xavier" } } }"""
LSTM = """layer { name: "y" type: "LSTM" bottom: "x" bottom: "cont" top: "y"
                  recurrent_param { num_output: 1 } }"""


@pytest.mark.parametrize(
    ("text", "inputs", "limit"),
    [
        pytest.param(RELU, {"x": (2**16, 2**15)}, "2,?147,?483,?647", id="blob"),
        pytest.param(RELU, {"x": (1,) * 33}, "32", id="axes"),
        pytest.param(DENSE % 2**16, {"x": (1, 2**16)}, "2,?147,?483,?647", id="weights"),
        pytest.param(LSTM, {"x": (100_001, 1, 1), "cont": (100_001, 1)}, "100,?000", id="steps"),
    ],
)
def test_a_limit_is_named(text, inputs, limit, make_net):
    with pytest.raises(NetrunError) as caught:
        make_net(text, **inputs)
    assert re.search(limit, caught.value.message)


def test_a_net_too_large_for_memory_is_refused_with_its_size(make_net, monkeypatch):
    monkeypatch.setenv("NETRUN_BACKEND", "compiled")
    monkeypatch.setattr(memory, "capacity", lambda: 10**9)
    net = make_net(DENSE % 20_000, x=(1, 20_000))
    monkeypatch.setattr("netrun.layers.fillers.Filler.fill", lambda *_: pytest.fail("it was tried"))
    with pytest.raises(NetrunError, match=r"(?s)but there is only 1\.0 GB.*iter_size") as caught:
        net.forward()
    # The weights take 1.6 GB, and may be kept a second time in the kernel's layout.
    assert 1.6 <= float(re.search(r"needs (\S+) GB", caught.value.message)[1]) <= 3.3


def test_memory_that_the_system_refuses_is_an_ordinary_error():
    with pytest.raises(NetrunError, match=r"another 4\.0 EB"):
        memory.aligned_zeros(10**18, "float32")


# One example of each type that takes labels, indices, lengths or boxes.
INDEXING = {
    e.type: e
    for e in EXAMPLES
    if not all(map(e.is_random, range(len(e.bottoms)))) and "recurrent_param" not in e.settings
}


@pytest.mark.parametrize("example", INDEXING.values(), ids=INDEXING)
def test_no_value_leads_outside_a_buffer(example, backend):
    net, rng = example.net(), np.random.default_rng(0)
    expected = example.run(net)
    for name in example.bottom_names:
        array = net.blobs[name].data
        sound = array.copy()
        for wild in (np.nan, np.inf, 3e38, -(2**31), 10**8, -1):
            array[...] = np.where(rng.random(array.shape) < 0.3, wild, sound)
            with contextlib.suppress(NetrunError), np.errstate(all="ignore"):
                example.run(net)
        array[...] = sound
    again = example.run(net)
    for name in example.top_names:
        assert_array_equal(again[name], expected[name])


def linked(group):
    with h5py.File("other.h5", "w") as other:
        other["values"] = np.ones(2)
    group["0"] = h5py.ExternalLink("other.h5", "values")


def raw(group):
    Path("other").write_bytes(bytes(8))
    group.create_dataset("0", (2,), "float32", external="other")


def hollow(group):
    group.create_dataset("0", (10**6, 10**6), "float32", chunks=True)


@pytest.mark.parametrize("read", [read_weights, read_solver_state])
@pytest.mark.parametrize(
    ("add", "message"), [(linked, "another file"), (raw, "another file"), (hollow, "lacks the val")]
)
def test_an_hdf5_file_must_hold_its_own_values(read, add, message):
    with h5py.File("file.h5", "w") as file:
        file["iter"] = file["current_step"] = [0]
        add(file.create_group("data/layer"))
        add(file.create_group("history"))
    with pytest.raises(NetrunError, match=message):
        read("file.h5")


def test_a_private_file_stays_private():
    path = Path("weights")
    path.touch(0o600)
    mode = path.stat().st_mode
    with atomic_write(path) as file:
        file.write(b"new")
    assert path.stat().st_mode == mode
