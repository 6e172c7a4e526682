"""A resumed run equals an unbroken one, even with no `random_seed` to make the two start alike."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import netrun
from netrun.formats.weights import read_binary, write_binary
from netrun.proto.caffe_pb2 import SolverState

TRANSFORM = "transform_param { crop_size: 3 mirror: true scale: 0.004 }"
SOURCES = {
    "in-order": 'type: "HDF5Data" hdf5_data_param { source: "sets.txt" batch_size: 2 }',
    "shuffled": """type: "HDF5Data"
        hdf5_data_param { source: "sets.txt" batch_size: 2 shuffle: true }""",
    "crops": f"""type: "ImageData" {TRANSFORM}
        image_data_param {{ source: "images.txt" batch_size: 2 shuffle: true rand_skip: 5 }}""",
    "windows": f"""type: "WindowData" {TRANSFORM}
        window_data_param {{ source: "windows.txt" batch_size: 2 fg_fraction: 0.5 }}""",
    "noise": """type: "DummyData" dummy_data_param { data_filler { type: "gaussian" }
        shape { dim: 2 dim: 3 dim: 3 dim: 3 } shape { dim: 2 } }""",
    "memory": """type: "MemoryData"
        memory_data_param { batch_size: 2 channels: 3 height: 3 width: 3 }""",
}
MODEL = """
layer { name: "drop/" type: "Dropout" bottom: "x" top: "kept" }
layer { name: "cont" type: "DummyData" top: "cont"
        dummy_data_param { shape { dim: 2 dim: 3 } data_filler { value: 1 } } }
layer { name: "rnn" type: "LSTM" bottom: "kept" bottom: "cont" top: "h"
        recurrent_param { num_output: 2 weight_filler { type: "xavier" } } }
layer { name: "drop/" type: "Dropout" bottom: "h" top: "h" }
layer { name: "fit" type: "InnerProduct" bottom: "h" top: "guess"
        inner_product_param { num_output: 1 weight_filler { type: "xavier" } } }
layer { name: "loss" type: "EuclideanLoss" bottom: "guess" bottom: "y" top: "loss" }
"""
X = np.random.default_rng(0).random((14, 3, 3, 3), "float32")
Y = np.arange(14, dtype="float32") / 14
STATE = "solver_iter_3.solverstate"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with h5py.File("set.h5", "w") as file:
        file["x"], file["y"] = X, Y
    Path("sets.txt").write_text("set.h5\n")
    for n, pixels in enumerate(np.random.default_rng(1).integers(256, size=(7, 6, 6, 3))):
        Image.fromarray(pixels.astype("uint8")).save(f"{n}.png")
    Path("images.txt").write_text("".join(f"{n}.png {n % 2}\n" for n in range(7)))
    boxes = "3 6 6 2\n1 0.9 0 0 4 4\n0 0.1 1 1 5 5\n"
    Path("windows.txt").write_text("".join(f"# {n}\n{n}.png\n{boxes}" for n in range(7)))


def new_solver(source="shuffled", form="BINARYPROTO", name="data"):
    data = f'layer {{ name: "{name}" top: "x" top: "y" {SOURCES[source]} }}'
    Path("net.prototxt").write_text(data + MODEL)
    Path("solver.prototxt").write_text(
        'net: "net.prototxt" base_lr: 0.05 lr_policy: "fixed" momentum: 0.9 '
        f"test_iter: 2 test_interval: 2 snapshot: 3 snapshot_format: {form}"
    )
    solver = netrun.get_solver("solver.prototxt")
    for net in (solver.net, *solver.test_nets) if source == "memory" else ():
        net.set_input_arrays(X, Y)
    return solver


def outcome(solver):
    arrays = [blob.data for blobs in solver.net.params.values() for blob in blobs]
    return np.concatenate([*arrays, solver.test_nets[0].blobs["loss"].data], axis=None)


@pytest.mark.parametrize(
    ("source", "form", "state"),
    [*((source, "BINARYPROTO", STATE) for source in SOURCES), ("crops", "HDF5", f"{STATE}.h5")],
)
def test_a_resumed_run_equals_an_unbroken_one(backend, source, form, state):
    unbroken = new_solver(source, form)
    unbroken.step(9)
    expected = outcome(unbroken)
    # The second has batches of its own future loading, which it must drop.
    for solver in (new_solver(source, form), unbroken):
        solver.restore(state)
        solver.step(6)
        assert_array_equal(outcome(solver), expected)


@pytest.mark.parametrize(
    ("change", "name", "message"),
    [
        (lambda state: state.ClearField("progress"), "data", "holds no data position"),
        (lambda state: setattr(state, "progress_version", 2), "data", "need a newer netrun"),
        (lambda state: None, "renamed", "`renamed` is not as in the saved run"),
    ],
)
def test_data_with_no_usable_position_starts_again(logged, change, name, message):
    new_solver("in-order").step(3)
    state = read_binary(STATE, SolverState)
    change(state)
    write_binary(STATE, state)
    solver = new_solver("in-order", name=name)
    solver.restore(STATE)
    solver.step(1)
    assert_array_equal(solver.net.blobs["y"].data, Y[:2])
    assert logged(message)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-30], lambda data: data.replace(b"<i8", b"<f8"), lambda _: b""]
)
def test_damaged_progress_is_an_error_and_changes_nothing(damage):
    new_solver().step(3)
    state = read_binary(STATE, SolverState)
    state.progress = damage(state.progress)
    write_binary(STATE, state)
    solver = new_solver()
    before = outcome(solver)
    with pytest.raises(netrun.NetrunError, match="are damaged"):
        solver.restore(STATE)
    assert_array_equal(outcome(solver), before)
