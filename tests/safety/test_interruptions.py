"""What is left after `kill -9`, a full disk and Ctrl-C."""

import os
import random
import shutil
import signal
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import netrun
from netrun.formats.weights import read_binary, read_weights
from netrun.proto.caffe_pb2 import SolverState

from .mutations import DATA, DROPOUT, HEAD, SOLVER, new_solver, write_databases

# For a longer hunt: NETRUN_TEST_KILLS=50 pytest tests/safety/test_interruptions.py
KILLS = int(os.environ.get("NETRUN_TEST_KILLS", "2"))

# Its course depends on the shuffling, the crops, the dropout masks and the recurrent state.
RECURRENT = f"""solver {{ type: "Adam" base_lr: 0.01 momentum: 0.9 lr_policy: "multistep" gamma: 0.5
  stepvalue: [9, 17] max_iter: 40 snapshot: 2 display: 1 random_seed: 1 }}
{DATA.replace("batch_size: 4", "batch_size: 3")}
layer {{ name: "kept" type: "Dropout" bottom: "x" top: "kept" }}
layer {{ name: "cont" type: "DummyData" top: "cont"
  dummy_data_param {{ shape {{ dim: [3, 3] }} data_filler {{ value: 1 }} }} }}
layer {{ name: "h" type: "RNN" bottom: "kept" bottom: "cont" top: "h"
  recurrent_param {{ num_output: 2 weight_filler {{ type: "xavier" }} }} }}
{HEAD}"""
RUN = Path("runs/001-net")

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="these are POSIX's signals")


def bits(path):
    return [blob.array.tobytes() for blobs in read_weights(path).values() for blob in blobs]


def snapshots(folder):
    """Return the content of each file of a snapshot in a run's folder, by its name."""
    found = {path.name: bits(path) for path in folder.glob("*_iter_*.caffemodel")}
    for path in folder.glob("*.solverstate"):
        state = read_binary(path, SolverState)
        assert Path(state.learned_net).name in found
        found[path.name] = state.iter, state.current_step, list(state.history)
    return found


def test_a_run_killed_at_any_moment_resumes_to_the_same_bits(cli, start, monkeypatch):
    monkeypatch.setenv("NETRUN_BACKEND", "compiled")
    write_databases()
    Path("net.prototxt").write_text(RECURRENT)
    assert cli("train", "net.prototxt").exit_code == 0
    unbroken = RUN.rename("unbroken")
    expected = snapshots(unbroken)
    for seed in range(KILLS):
        rng = random.Random(seed)
        child = start("-m", "netrun", "train", "net.prototxt")
        cue = rng.choice([*(f"Iteration {n}, lr" for n in range(30)), *["Starting Optim"] * 3])
        assert any(cue in line for line in child.stdout)
        time.sleep(rng.uniform(0, 0.01))
        child.kill()
        child.wait()
        left = snapshots(RUN)
        print(f"status {child.returncode}, {len(left)} files, {len([*RUN.glob('.*.tmp')])} drafts")
        assert left == {name: expected[name] for name in left}
        result = cli("train", "--resume")
        assert result.exit_code == 0, result.output
        assert snapshots(RUN) == expected
        assert bits(RUN / "weights.caffemodel") == bits(unbroken / "weights.caffemodel")
        shutil.rmtree("runs")


@contextmanager
def room_for(size):
    """Fail any write past this size of a file, as a full disk does."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def files():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize(("form", "suffix"), [("BINARYPROTO", ""), ("HDF5", ".h5")])
def test_a_full_disk_leaves_the_snapshot_that_was_there(form, suffix):
    write_databases()
    text = SOLVER.replace('type: "SGD"', f'type: "Adam" snapshot_format: {form}')
    solver = new_solver(text + DATA + DROPOUT + HEAD)
    solver.snapshot()
    before = files()
    weights, state = (
        len(before[Path(f"net_iter_0.{x}{suffix}")]) for x in ("caffemodel", "solverstate")
    )
    assert weights < state
    solver.net.params["fit"][0].data[...] = 1
    for room in (0, 100, weights // 2, weights - 1, weights, state - 1):
        with room_for(room), pytest.raises(netrun.NetrunError, match="cannot write `net_iter_0"):
            solver.snapshot()
        assert files() == before
    solver.snapshot()
    assert files() != before


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
def test_a_full_disk_leaves_no_half_database(backend):
    from netrun.formats.db import create_database

    with room_for(20_000), pytest.raises(netrun.NetrunError, match="cannot write"):  # noqa: SIM117
        with create_database("new", backend) as writer:
            writer.put(b"key", bytes(100_000))
    assert not list(Path().iterdir())


def test_ctrl_c_ends_a_long_step_and_the_solver_goes_on(backend):
    write_databases()
    solver = new_solver(SOLVER + DATA + DROPOUT + HEAD)

    def interrupt():
        while solver.latest_iteration < 20:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    former = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            solver.step(10**9)
    finally:
        signal.signal(signal.SIGINT, former)
    reached = solver.iter
    solver.snapshot()
    solver.step(3)
    resumed = netrun.get_solver("net.prototxt")
    resumed.restore(f"net_iter_{reached}.solverstate")
    resumed.step(3)
    assert solver.iter == resumed.iter == reached + 3
    assert np.isfinite(solver.loss)
    assert_array_equal(solver.net.blobs["scores"].data, resumed.net.blobs["scores"].data)
