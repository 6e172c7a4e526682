"""How a job of `netrun train` ends: at `max_iter`, on a signal, in an error or by a death."""

import signal
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from netrun.cli import main
from netrun.formats.weights import read_binary
from netrun.proto.caffe_pb2 import NetParameter, SolverState

LAYER = """
import os, signal, sys
import caffe

class Trouble(caffe.Layer):
    passes = 0

    def reshape(self, bottom, top):
        top[0].reshape(2, 3)

    def forward(self, bottom, top):
        top[0].data[...] = 1
        self.passes += 1
        if self.passes == 3 and caffe.solver_rank() in RANKS:
            TROUBLE
"""
NET = """
solver { base_lr: 0.01 lr_policy: "fixed" max_iter: 6 display: 3 snapshot: 2 snapshot_prefix: "s" }
layer { name: "x" type: "Python" top: "x" python_param { module: "trouble" layer: "Trouble" } }
layer { name: "y" type: "InnerProduct" bottom: "x" top: "y" loss_weight: 1
        inner_product_param { num_output: 1 } }
"""


@pytest.fixture
def train(mpiexec, tmp_path, monkeypatch):
    """Train with `trouble` at iteration 2 on some ranks. Return status, output and snapshots."""
    monkeypatch.chdir(tmp_path)

    def run(trouble, ranks=(1,)):
        Path("net.prototxt").write_text(NET)
        Path("trouble.py").write_text(
            LAYER.replace("RANKS", f"{ranks}").replace("TROUBLE", trouble)
        )
        with mpiexec(2, "-m", "netrun", "train", "net.prototxt", cwd=tmp_path) as job:
            output, _ = job.communicate(timeout=120)
        saved = sorted(int(path.stem.split("_")[-1]) for path in Path().glob("*.solverstate"))
        return job.returncode, output, saved

    return run


def test_rank_0_alone_prints_and_saves_what_any_rank_asks_for(train):
    status, output, saved = train("os.kill(os.getpid(), signal.SIGHUP)")
    assert (status, saved) == (0, [2, 3, 4, 6]), output
    assert output.count("Iteration 3 (") == output.count("Training on 2 ranks") == 1
    assert len(list(Path("runs").iterdir())) == 1


def test_a_signal_to_one_rank_stops_all_at_the_same_iteration(train):
    status, output, saved = train("os.kill(os.getpid(), signal.SIGTERM)")
    assert (status, saved) == (128 + signal.SIGTERM, [2, 3]), output
    assert output.count("Optimization stopped early") == 1


@pytest.mark.parametrize(
    ("trouble", "ranks", "message"),
    [
        pytest.param("top[0].data[0] = 'nan'", (1,), "rank 1: the loss is nan", id="nan"),
        pytest.param("top[0].data[0] = 'nan'", (0, 1), "the loss is nan", id="nan-everywhere"),
        pytest.param("1 / 0", (1,), "ZeroDivisionError", id="exception"),
        pytest.param("sys.exit()", (0,), "rank 0 has ended", id="exit"),
        pytest.param("os.kill(os.getpid(), 9)", (1,), None, id="killed"),
    ],
)
def test_trouble_on_any_rank_ends_all_before_the_update(train, trouble, ranks, message):
    status, output, saved = train(trouble, ranks)
    assert status != 0
    assert saved == [2]
    # Of a death, only the launcher can tell.
    assert message is None or output.count(message) == 1, output
    state = read_binary("s_iter_2.solverstate", SolverState)
    assert (state.iter, len(state.history)) == (2, 2)
    assert read_binary(state.learned_net, NetParameter).layer[-1].blobs


@pytest.mark.parametrize("variable", ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_a_launch_without_mpi4py_is_refused(tmp_path, monkeypatch, variable):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(variable, "8")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    Path("net.prototxt").write_text(NET)
    result = CliRunner().invoke(main, ["train", "net.prototxt"])
    assert result.exit_code == 1
    assert "started as 8 processes, but cannot join them" in result.stderr
    assert [path.name for path in Path().iterdir()] == ["net.prototxt"]
