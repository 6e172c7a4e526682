"""Whole solvers on a GPU: their results, and how little the host takes part."""

from pathlib import Path
from unittest.mock import Mock

import h5py
import numpy as np
import pytest

import netrun
from netrun.runs import read_recipe

from .nets import lenet, make_solver, on_the_cpu, recurrent, residual, weights

CONFIGS = Path(__file__).parents[2] / "configs"
NETS = {
    "lenet": lenet(),
    "residual": residual(),
    **{kind: recurrent(kind) for kind in ("LSTM", "GRU", "RNN")},
}


def check_training(folder, text, settings="momentum: 0.9"):
    with on_the_cpu():
        reference = make_solver(folder, text, settings)
        reference.step(4)
    solver = make_solver(folder, text, settings)
    solver.step(4)
    assert solver.iter == 4
    assert solver.loss == pytest.approx(reference.loss, 1e-4)
    np.testing.assert_allclose(weights(solver), weights(reference), rtol=1e-3, atol=2e-5)
    np.testing.assert_allclose(
        solver.net.blobs["out"].data, reference.net.blobs["out"].data, rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize(
    "settings",
    [
        'type: "SGD" momentum: 0.9 clip_gradients: 0.5',
        'type: "Nesterov" momentum: 0.9 iter_size: 2',
        'type: "AdaGrad" delta: 0.01 regularization_type: "L1"',
        'type: "RMSProp" rms_decay: 0.9 delta: 0.01',
        'type: "AdaDelta" momentum: 0.9 delta: 0.001',
        'type: "Adam" momentum: 0.9 delta: 0.01 average_loss: 3',
    ],
)
def test_every_rule(settings, gpu, backend, tmp_path):
    check_training(tmp_path, lenet(planes=(2,)), settings)


@pytest.mark.parametrize("name", NETS)
@pytest.mark.parametrize("paths", ["tuned", "as_if_large"])
def test_every_kind_of_net(name, paths, request, tmp_path):
    request.getfixturevalue(paths)
    check_training(tmp_path, NETS[name])


def test_the_bundled_lenet_learns(tuned, tmp_path):
    recipe = read_recipe(CONFIGS / "lenet.prototxt")
    recipe.param.test_initialization, recipe.param.snapshot_prefix = False, str(tmp_path)
    solver = netrun.get_solver(recipe)
    solver.step(12)
    assert solver.loss < 0.8 * np.log(10)


def test_a_snapshot_resumes_on_the_other_device(tuned, tmp_path):
    whole = make_solver(tmp_path, lenet())
    whole.step(2)
    whole.snapshot()
    whole.step(4)
    with on_the_cpu():
        middle = make_solver(tmp_path, lenet())
        middle.restore(tmp_path / "net_iter_2.solverstate")
        middle.step(2)
        middle.snapshot()
    last = make_solver(tmp_path, lenet())
    last.restore(tmp_path / "net_iter_4.solverstate")
    last.step(2)
    np.testing.assert_allclose(weights(last), weights(whole), rtol=1e-3, atol=1e-5)


def fed_solver(folder, rows):
    with h5py.File(folder / "set.h5", "w") as file:
        file["x"], file["y"] = rows, np.ones((len(rows), 2))
    (folder / "set.txt").write_text(str(folder / "set.h5"))
    text = f"""
    layer {{ name: "set" type: "HDF5Data" top: "x" top: "y"
             hdf5_data_param {{ source: "{folder / "set.txt"}" batch_size: 2 }} }}
    layer {{ name: "fit" type: "InnerProduct" bottom: "x" top: "out"
             inner_product_param {{ num_output: 2 }} }}
    layer {{ name: "loss" type: "EuclideanLoss" bottom: "out" bottom: "y" top: "loss" }}"""
    return make_solver(folder, text)


def test_a_step_is_one_graph_and_the_host_does_not_wait_for_it(tuned, standin, tmp_path):
    rows = np.random.default_rng(0).standard_normal((60, 3))
    with on_the_cpu():
        reference = fed_solver(tmp_path, rows)
        reference.step(25)
    solver = fed_solver(tmp_path, rows)
    solver.step(5)
    downloads, graphs = standin.downloads, standin.graph_launches
    solver.step(20)
    assert standin.graph_launches - graphs == 20
    assert standin.downloads - downloads < 6
    np.testing.assert_allclose(weights(solver), weights(reference), rtol=1e-4, atol=1e-6)


def test_a_nan_that_the_host_ran_past_is_reported_where_it_began(gpu, backend, tmp_path):
    rows = np.random.default_rng(0).standard_normal((60, 3))
    rows[14, 1] = np.nan
    with on_the_cpu():
        reference = fed_solver(tmp_path, rows)
        reference.step(7)
    solver = fed_solver(tmp_path, rows)
    with pytest.raises(netrun.NetrunError, match="nan at iteration 7, starting from layer `set`"):
        solver.step(20)
    assert solver.iter == 7
    np.testing.assert_allclose(weights(solver), weights(reference), rtol=1e-4, atol=1e-6)
    solver.step(2)
    assert solver.iter == 9


def launches_in_a_step(standin, folder, text):
    solver = make_solver(folder, text)
    before = standin.kernel_launches
    solver.step(1)
    return standin.kernel_launches - before


@pytest.mark.parametrize(
    ("width", "each_step"),
    [pytest.param(16, 0, id="persistent"), pytest.param(160, 2, id="one-kernel-each-way")],
)
def test_the_launches_of_an_lstm(width, each_step, tuned, standin, tmp_path):
    short, long = (
        launches_in_a_step(standin, tmp_path, recurrent(steps=n, width=width)) for n in (6, 9)
    )
    assert long - short == 3 * each_step


@pytest.mark.parametrize(
    ("knob", "value", "uses_a_library"),
    [
        ("wrong_plans", 1, True),
        ("wrong_plans", 99, False),
        ("no_plans", True, False),
        ("missing_libraries", ("cudnn",), True),
        ("missing_libraries", ("cudnn", "cublasLt"), False),
    ],
)
def test_a_bad_or_missing_library_changes_no_result(
    knob, value, uses_a_library, as_if_large, standin, tmp_path
):
    setattr(standin, knob, value)
    check_training(tmp_path, residual())
    calls = standin.library_calls
    make_solver(tmp_path, residual()).step(1)
    assert (standin.library_calls > calls) == uses_a_library


@pytest.mark.parametrize(
    ("method", "warning"),
    [
        ("netrun.backends.cuda.cudnn.Cudnn._launch", "plan does not run"),
        ("cupy.cuda.Stream.begin_capture", "cannot become a CUDA graph"),
    ],
)
def test_a_refusal_changes_no_result(
    method, warning, as_if_large, standin, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(method, Mock(side_effect=RuntimeError("refused")))
    check_training(tmp_path, residual())
    assert warning in caplog.text


def test_sound_plans_pass_in_each_step_of_a_recurrence(as_if_large, tmp_path, caplog):
    check_training(tmp_path, recurrent(steps=4, batch=5, width=18))
    assert "plan" not in caplog.text


@pytest.mark.parametrize(("precision", "is_exact"), [("", False), ("strict", True)])
def test_convolutions_round_to_tf32_unless_strict(
    precision, is_exact, as_if_large, standin, make_net, monkeypatch
):
    monkeypatch.setenv("NETRUN_PRECISION", precision)
    net = make_net(
        'layer { name: "conv" type: "Convolution" bottom: "x" top: "y" '
        "convolution_param { num_output: 4 kernel_size: 1 } }",
        x=(2, 4, 3, 3),
    )
    net.params["conv"][0].data[...] = np.eye(4).reshape(4, 4, 1, 1)
    x = np.full((2, 4, 3, 3), 1 + 2.0**-15)
    assert (net.forward(x=x)["y"] == x).all() == is_exact
