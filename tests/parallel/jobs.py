"""Small trainings that run alike in one process and, as `jobs.py NAME...`, on each of several."""

import os
import pickle
import sys
from pathlib import Path
from unittest import mock

import h5py
import numpy as np

import netrun
from netrun.backends.cpu.pool import thread_count
from netrun.formats.db import create_database
from netrun.parallel import exchange
from netrun.solver import Observer

RECORDS, TEST_RECORDS, BATCH = 44, 23, 4


def pixels(count):
    return np.random.default_rng(count).integers(256, size=(count, 1, 16, 16))


def write_data():
    for name, count in (("train", RECORDS), ("test", TEST_RECORDS)):
        with create_database(Path(name), "lmdb") as database:
            for number, image in enumerate(pixels(count)):
                datum = netrun.io.array_to_datum(image.astype("uint8"), number % 10)
                database.put(b"%04d" % number, datum.SerializeToString())
    with h5py.File("rows.h5", "w") as file:
        file["data"] = np.random.default_rng(0).normal(size=(RECORDS, 1, 3))
        file["label"], file["cont"] = np.zeros(RECORDS), np.ones((RECORDS, 1))
        file["row"] = np.arange(RECORDS)
    Path("rows.txt").write_text("rows.h5\n")


def images(settings=""):
    return "".join(
        f"""layer {{ name: "{name}" type: "Data" top: "data" top: "label"
          include {{ phase: {name.upper()} }} transform_param {{ scale: 0.004 }}
          data_param {{ source: "{name}" backend: LMDB batch_size: {BATCH} {extra} }} }}"""
        for name, extra in (("train", settings), ("test", ""))
    )


def layer(kind, name, bottom, settings="", top=None):
    top = top or name
    return f'layer {{ name: "{name}" type: "{kind}" bottom: "{bottom}" top: "{top}" {settings} }}\n'


def learner(kind, name, bottom, outputs, settings="", more=""):
    block = {"InnerProduct": "inner_product", "Convolution": "convolution", "LSTM": "recurrent"}
    filled = f'num_output: {outputs} weight_filler {{ type: "xavier" }} {settings}'
    return layer(kind, name, bottom, f"{block[kind]}_param {{ {filled} }} {more}")


def classifier(bottom):
    return (
        learner("InnerProduct", "scores", bottom, 10)
        + layer("SoftmaxWithLoss", "loss", "scores", 'bottom: "label"')
        + layer("Accuracy", "accuracy", "scores", 'bottom: "label"')
    )


POOL = "pooling_param { kernel_size: 2 stride: 2 }"
LENET = (
    learner("Convolution", "conv1", "data", 4, "kernel_size: 5")
    + layer("Pooling", "pool1", "conv1", POOL)
    + learner("Convolution", "conv2", "pool1", 6, "kernel_size: 5")
    + layer("Pooling", "pool2", "conv2", POOL)
    + learner("InnerProduct", "ip1", "pool2", 20)
    + layer("ReLU", "relu", "ip1", top="ip1")
    + classifier("ip1")
)
TIED = (
    learner("InnerProduct", "in", "data", 30)
    + learner("InnerProduct", "a", "in", 30, more='param { name: "tied" }')
    + layer("TanH", "bent", "a", top="a")
    + learner("InnerProduct", "wide", "a", 30, more="param { lr_mult: 0 }")
    + learner("InnerProduct", "b", "wide", 30, more='param { name: "tied" }')
    + classifier("b")
)
RANDOM = (
    learner("InnerProduct", "in", "data", 50)
    + layer("BatchNorm", "norm", "in")
    + layer("Dropout", "kept", "norm")
    + classifier("kept")
)
STREAM = (
    f"""layer {{ name: "rows" type: "HDF5Data" top: ["data", "label", "cont", "row"]
      hdf5_data_param {{ source: "rows.txt" batch_size: {BATCH} }} }}"""
    + learner("LSTM", "memory", "data", 2, more='bottom: "cont"')
    + classifier("memory")
)
SEEDED = "random_seed: 1 "
JOBS = {
    "lenet": (images() + LENET, SEEDED),
    "clipping": (images() + LENET, SEEDED + "clip_gradients: 0.5"),
    "adam": (images() + LENET, SEEDED + 'type: "Adam" momentum2: 0.999 delta: 0.001'),
    "accumulating": (images("shuffle: true") + LENET, SEEDED + "iter_size: 2 test_iter: 5"),
    "callback": (images() + LENET, SEEDED),
    "peeking": (images() + LENET, SEEDED + "test_iter: 2"),
    "buckets": (images() + TIED, SEEDED),
    "compiled": (images() + learner("InnerProduct", "in", "data", 30) + classifier("in"), SEEDED),
    "statistics": (images() + layer("BatchNorm", "norm", "data") + classifier("norm"), ""),
    "random": (images("shuffle: true") + RANDOM, ""),
    "stream": (STREAM, "test_iter: 3"),
}
ON_RANK_0 = {
    "callback": lambda solver: solver.add_callback(lambda: None, lambda: None),
    "peeking": lambda solver: solver.test_nets[0].forward(),
}


class Diary(Observer):
    def __init__(self):
        self.scores, self.test_batches, self.losses = [], [], []

    def on_test(self, number, evaluation):
        self.scores.append([score.value for score in evaluation.scores])

    def on_test_batch(self, number, batch):
        self.test_batches.append(batch)

    def on_display(self, iteration, loss, rate):
        self.losses.append(loss)


def new_solver(job, prefix):
    net, settings = JOBS[job]
    path = Path(f"{prefix}-{netrun.solver_rank()}.prototxt")
    path.write_text(
        f'{net} solver {{ base_lr: 0.02 lr_policy: "fixed" momentum: 0.9 weight_decay: 0.01 '
        f'max_iter: 6 test_interval: 3 snapshot: 3 snapshot_prefix: "{prefix}" {settings} }}'
    )
    solver = netrun.get_solver(path)
    solver.param.display = 1
    return solver


def weights(solver):
    return np.concatenate([b.data for blobs in solver.net.params.values() for b in blobs], None)


def run(name, iter_size=1):
    """Run a job, or as `job@state` resume it."""
    job, _, state = name.partition("@")
    backend = "compiled" if job == "compiled" else "array"
    smallest = 100 if job in ("buckets", "compiled") else exchange.BUCKET_BYTES
    with (
        mock.patch.dict(os.environ, NETRUN_BACKEND=backend),
        mock.patch.multiple(exchange, BUCKET_BYTES=smallest, MOST_BUCKETS=99),
    ):
        solver = new_solver(job, f"{job}{netrun.solver_count()}{'again' * bool(state)}")
        solver.param.iter_size *= iter_size
        solver.observers.append(diary := Diary())
        if state:
            solver.restore(state)
            solver.snapshot()
        with mock.patch.object(solver.team, "start_sum", wraps=solver.team.start_sum) as sums:
            solver.step(5 - solver.iter)
        # Caffe's scripts leave this to rank 0.
        if netrun.solver_rank() == 0:
            solver.snapshot()
        blobs = {name: blob.data.copy() for name, blob in solver.net.blobs.items()}
        if netrun.solver_rank() == 0 and job in ON_RANK_0:
            ON_RANK_0[job](solver)
        solver.solve()
    early = sum(call.kwargs.get("overlapped", False) for call in sums.mock_calls)
    return {"weights": weights(solver), "blobs": blobs, "early_sums": early, **vars(diary)}


if __name__ == "__main__":
    output = Path(f"{netrun.solver_rank()}of{netrun.solver_count()}")
    results = {name: run(name) for name in sys.argv[1:]} | {"threads": thread_count()}
    output.write_bytes(pickle.dumps(results))
