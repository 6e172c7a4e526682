"""Two GPUs, against one CPU process that accumulates two batches."""

import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose

import netrun

NET = """
solver { base_lr: 0.05 lr_policy: "fixed" momentum: 0.9 clip_gradients: 1 random_seed: 1
         max_iter: 4 snapshot: 4 snapshot_prefix: "two" test_interval: 2 }
layer { name: "rows" type: "HDF5Data" top: "x" top: "y"
        hdf5_data_param { source: "rows.txt" batch_size: 4 } }
layer { name: "a" type: "InnerProduct" bottom: "x" top: "a"
        inner_product_param { num_output: 5 weight_filler { type: "xavier" } } }
layer { name: "b" type: "InnerProduct" bottom: "a" top: "b"
        inner_product_param { num_output: 2 weight_filler { type: "xavier" } } }
layer { name: "loss" type: "EuclideanLoss" bottom: "b" bottom: "y" top: "loss" }
"""
SCRIPT = """
import multiprocessing, sys
import caffe, netrun.parallel.exchange

def train(rank, uid):
    netrun.parallel.exchange.BUCKET_BYTES = 1
    netrun.parallel.exchange.BLOB_BYTES_PER_BUCKET_BYTE = 1000
    caffe.set_mode_gpu()
    caffe.set_device(rank)
    caffe.set_solver_count(2)
    caffe.set_solver_rank(rank)
    solver = caffe.SGDSolver("net.prototxt")
    nccl = caffe.NCCL(solver, uid)
    nccl.bcast()
    solver.add_callback(nccl)
    solver.net.after_backward(nccl)
    solver.step(4)

if __name__ == "__main__":
    uid, spawn = caffe.NCCL.new_uid(), multiprocessing.get_context("spawn")
    ranks = [spawn.Process(target=train, args=(rank, uid)) for rank in (0, 1)]
    for rank in ranks:
        rank.start()
    sys.exit(any([rank.join() or rank.exitcode for rank in ranks]))
"""
COMMAND = ["-m", "netrun", "train", "net.prototxt", "-gpu"]


@pytest.mark.parametrize(
    ("arguments", "missing"),
    [
        pytest.param(["script.py"], "", id="pycaffe"),
        pytest.param([*COMMAND, "0,1"], "", id="command"),
        pytest.param([*COMMAND, "all"], "nccl", id="without-nccl"),
    ],
)
def test_two_gpus_train_as_one_process(gpu, tmp_path, monkeypatch, arguments, missing):
    if "-gpu" in arguments:
        pytest.importorskip("mpi4py")
    if gpu.cuda.runtime.getDeviceCount() != 2:
        pytest.skip("needs two GPUs")
    monkeypatch.chdir(tmp_path)
    with h5py.File("rows.h5", "w") as file:
        random = np.random.default_rng(0)
        file["x"], file["y"] = random.normal(size=(20, 3)), random.normal(size=(20, 2))
    for name, text in {"rows.txt": "rows.h5", "net.prototxt": NET, "script.py": SCRIPT}.items():
        Path(name).write_text(text)
    env = os.environ | {
        "STANDIN_KNOBS": f'{{"missing_libraries": ["{missing}"]}}',
        "TMPDIR": str(tmp_path),
    }
    job = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, timeout=300)
    assert job.returncode == 0, job.stderr.decode()

    netrun.set_mode_cpu()
    alone, together = (netrun.get_solver("net.prototxt") for _ in range(2))
    together.restore("two_iter_4.solverstate")
    alone.param.iter_size = 2
    alone.step(4)
    for name in ("a", "b"):
        assert_allclose(
            together.net.params[name][0].data, alone.net.params[name][0].data, atol=1e-5
        )
