from pathlib import Path

import h5py
import numpy as np
import pytest

from netrun.solver import get_solver

MODEL = """
layer {
  name: "fit" type: "InnerProduct" bottom: "x" top: "guess"
  param { lr_mult: 1 decay_mult: 2 } param { lr_mult: 3 decay_mult: 0 }
  inner_product_param {
    num_output: 2 weight_filler { type: "gaussian" } bias_filler { value: 0.5 }
  }
}
layer { name: "loss" type: "EuclideanLoss" bottom: "guess" bottom: "y" top: "loss" }
"""


class Regression:
    """A linear fit in the working directory, as Caffe's files and as plain NumPy."""

    model = MODEL

    def __init__(self):
        random = np.random.default_rng(5)
        self.sets = {}
        for name, rows in (("train", 12), ("test", 10)):
            self.write_set(name, random.normal(size=(rows, 3)), random.normal(size=(rows, 2)))
        self.data = self.data_layer("train", "TRAIN") + self.data_layer("test", "TEST")
        Path("net.prototxt").write_text(f'name: "line"\n{self.data}{MODEL}')

    def write_set(self, name, x, y):
        self.sets[name] = x, y
        with h5py.File(f"{name}.h5", "w") as file:
            file["x"], file["y"] = x, y
        Path(f"{name}.txt").write_text(f"{name}.h5\n")

    def data_layer(self, name, phase=None, batch_size=4):
        rule = f"include {{ phase: {phase} }}" if phase else ""
        return (
            f'layer {{ name: "{name}" type: "HDF5Data" top: "x" top: "y" {rule}\n'
            f'  hdf5_data_param {{ source: "{name}.txt" batch_size: {batch_size} }} }}\n'
        )

    def solver(self, settings="", *, make=get_solver, base='base_lr: 0.05 lr_policy: "fixed"'):
        Path("solver.prototxt").write_text(f'net: "net.prototxt"\n{base}\n{settings}')
        return make("solver.prototxt")

    def params(self, solver):
        return [blob.data.astype(float) for blob in solver.net.params["fit"]]

    def loss_and_gradients(self, params, batch):
        x, y = (np.roll(array, -4 * batch, axis=0)[:4] for array in self.sets["train"])
        miss = x @ params[0].T + params[1] - y
        return (miss**2).sum() / 8, [miss.T @ x / 4, miss.mean(axis=0)]

    def test_loss(self, params, rows=slice(None)):
        x, y = (array[rows] for array in self.sets["test"])
        return ((x @ params[0].T + params[1] - y) ** 2).sum() / (2 * len(x))


@pytest.fixture
def line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Regression()


@pytest.fixture
def logged(caplog):
    """The messages that netrun has logged so far, of those that contain `word`."""
    caplog.set_level("INFO", "netrun")
    return lambda word="": [message for message in caplog.messages if word in message]
