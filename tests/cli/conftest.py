import struct
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from netrun.cli import main

# The net starts out calling every image class 0, so its accuracy is the share of that label.
NET = """name: "tiny"
layer {
  name: "train" type: "Data" top: "data" top: "label" include { phase: TRAIN }
  data_param {
    backend: IDX batch_size: 4
    source: "set/train-images-idx3-ubyte" label_source: "set/train-labels-idx1-ubyte"
  }
}
layer {
  name: "test" type: "Data" top: "data" top: "label" include { phase: TEST }
  data_param {
    backend: IDX batch_size: 4
    source: "set/t10k-images-idx3-ubyte" label_source: "set/t10k-labels-idx1-ubyte"
  }
}
layer {
  name: "score" type: "InnerProduct" bottom: "data" top: "score"
  inner_product_param { num_output: 2 }
  blobs { shape { dim: [2, 4] } data: [0, 0, 0, 0, 0, 0, 0, 0] }
  blobs { shape { dim: 2 } data: [1, 0] }
}
layer {
  name: "accuracy" type: "Accuracy" bottom: "score" bottom: "label" top: "accuracy"
  include { phase: TEST }
}
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "score" bottom: "label" top: "loss" }
"""
SETTINGS = 'base_lr: 1e-6 lr_policy: "fixed" max_iter: 4 display: 2'


class Project:
    """A working directory with a small data set, and each kind of file that can be trained."""

    net, settings = NET, SETTINGS

    def __init__(self):
        self.write_set("set", zeros=7)
        Path("bare.prototxt").write_text(NET)
        Path("block.prototxt").write_text(f"solver {{ {SETTINGS} }}\n{NET}")
        self.write_solver("test_iter: 1 test_interval: 2")

    def write_solver(self, settings):
        Path("solver.prototxt").write_text(f'net: "bare.prototxt" {SETTINGS} {settings}')

    def write_set(self, folder, zeros):
        """Write eight images to train on, and ten to test on of which `zeros` have the label 0."""
        Path(folder).mkdir()
        for split, labels in (("train", [0] * 8), ("t10k", [0] * zeros + [1] * (10 - zeros))):
            images = np.ones((len(labels), 2, 2))
            for kind, array in (("images-idx3", images), ("labels-idx1", np.array(labels))):
                header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
                path = Path(folder, f"{split}-{kind}-ubyte")
                path.write_bytes(header + array.astype("u1").tobytes())

    def run(self, line, status=0, **env):
        result = CliRunner().invoke(main, line, env=env, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def accuracy(self, line="test"):
        name, _, value = self.run(line).stdout.splitlines()[0].partition(" = ")
        assert name == "accuracy"
        return float(value)


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    for name in ("minloglevel", "log_dir", "logtostderr", "alsologtostderr"):
        monkeypatch.delenv(f"GLOG_{name}", raising=False)
    return Project()
