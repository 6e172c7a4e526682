"""What happens around the updates: callbacks, scripts' changes, log lines and divergence."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import netrun
from netrun import NetrunError
from netrun.layers import registry


def test_blobs_after_step_are_those_of_the_last_forward_pass(line, backend):
    one, other = (line.solver("random_seed: 3 momentum: 0.5") for _ in range(2))
    one.step(4)
    weights, bias = line.params(one)
    other.step(5)
    x = line.sets["train"][0][4:8]
    assert_allclose(other.net.blobs["guess"].data, x @ weights.T + bias, rtol=1e-4)


def test_callbacks_see_cleared_and_then_raw_gradients(line, backend):
    solver, seen = line.solver(), []
    weights = solver.net.params["fit"][0]

    def double():
        seen.append(weights.diff.copy())
        weights.diff[...] *= 2

    solver.step(1)
    solver.add_callback(lambda: seen.append(weights.diff.copy()), double)
    before = line.params(solver)
    gradient = line.loss_and_gradients(before, 1)[1][0]
    solver.step(1)
    assert_allclose(seen, [0 * gradient, gradient], atol=1e-5)
    assert_allclose(weights.data, before[0] - 0.1 * gradient, atol=1e-5)


def test_apply_update_completes_an_iteration_by_hand(line, backend):
    stepped, by_hand = (line.solver("random_seed: 3 momentum: 0.5") for _ in range(2))
    stepped.step(3)
    for _ in range(3):
        by_hand.net.clear_param_diffs()
        by_hand.net.forward()
        by_hand.net.backward()
        by_hand.apply_update()
    assert by_hand.iter == 3
    assert_allclose(line.params(by_hand)[0], line.params(stepped)[0], rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "value", "step"),
    [
        ("base_lr", 0.25, lambda w, g: 0.25 * g),
        ("weight_decay", 0.5, lambda w, g: 0.05 * (g + 2 * 0.5 * w)),
    ],
)
def test_a_changed_setting_counts_from_the_next_iteration(line, name, value, step):
    solver = line.solver()
    solver.step(1)
    setattr(solver.param, name, value)
    before = line.params(solver)
    solver.step(1)
    gradient = line.loss_and_gradients(before, 1)[1][0]
    assert_allclose(line.params(solver)[0], before[0] - step(before[0], gradient), atol=1e-5)


@pytest.mark.parametrize(("settings", "same"), [("random_seed: 0", True), ("", False)])
def test_random_seed_repeats_the_fillers(line, settings, same):
    first, second = (line.params(line.solver(settings))[0] for _ in range(2))
    assert np.array_equal(first, second) == same


def test_solve_writes_caffes_lines_in_caffes_order(line, logged):
    solver = line.solver(
        "max_iter: 2 display: 2 test_iter: 5 test_interval: 2 test_compute_loss: true",
        base='base_lr: 0.0625 lr_policy: "multistep" gamma: 0.5 stepvalue: 1',
    )
    solver.solve()
    test = ["Test loss: N", "    Test net output #0: loss = N (* 1 = N loss)"]
    expected = [
        "Solving line",
        "Solver type: SGD",
        "Learning Rate Policy: multistep",
        "Iteration 0, Testing net (#0)",
        *test,
        "Iteration 0 (0 iter/s, Ns/2 iters), loss = N",
        "    Train net output #0: loss = N (* 1 = N loss)",
        "Iteration 0, lr = 0.0625",
        "MultiStep Status: Iteration 1, step = 1",
        "Snapshotting to binary proto file solver_iter_2.caffemodel",
        "Snapshotting solver state to binary proto file solver_iter_2.solverstate",
        "Iteration 2, loss = N",
        "Iteration 2, Testing net (#0)",
        *test,
        "Optimization Done.",
    ]
    for message, pattern in zip(logged(), expected, strict=True):
        assert re.fullmatch(re.escape(pattern).replace("N", r"[\d.e-]+"), message)


@pytest.mark.parametrize(
    ("settings", "batches"),
    [
        ("", [3]),
        ("average_loss: 2", [2, 3]),
        ("average_loss: 9", [0, 1, 2, 3]),
        ("iter_size: 2", [6, 7]),
    ],
)
def test_displayed_loss_is_a_mean(line, logged, settings, batches):
    solver = line.solver(f"display: 1 {settings}", base='base_lr: 0 lr_policy: "fixed"')
    solver.step(4)
    losses = [line.loss_and_gradients(line.params(solver), batch)[0] for batch in batches]
    assert float(logged(", loss = ")[-1].split()[-1]) == pytest.approx(np.mean(losses), 1e-4)


def test_debug_info_reports_magnitudes_and_trains_the_same(line, logged):
    plain, debugged = (line.solver(f"random_seed: 1 display: 2 debug_info: {n}") for n in (0, 1))
    _, (gradient, _) = line.loss_and_gradients(line.params(debugged), 0)
    for solver in (plain, debugged):
        solver.step(2)
    (message,) = logged("[Backward] Layer fit, param blob 0 diff: ")
    assert float(message.split()[-1]) == pytest.approx(abs(gradient).mean(), 1e-4)
    assert logged("[Forward] Layer fit, top blob guess data: ")
    assert_allclose(line.params(debugged)[0], line.params(plain)[0], rtol=1e-5)


@pytest.mark.parametrize("iter_size", [1, 2])
def test_a_nan_in_the_data_stops_training_before_the_update(line, backend, iter_size):
    x, y = line.sets["train"]
    x[9, 1] = np.nan
    line.write_set("train", x, y)
    solver, twin = (line.solver(f"random_seed: 1 iter_size: {iter_size}") for _ in range(2))
    good = 2 // iter_size
    twin.step(good)
    with pytest.raises(NetrunError, match=f"nan at iteration {good}, starting from layer `train`"):
        solver.step(10)
    assert solver.iter == good
    assert_allclose(line.params(solver)[0], line.params(twin)[0], rtol=1e-6)
    assert np.isnan(solver.net.blobs["guess"].data).any(axis=1).tolist() == [0, 1, 0, 0]


def test_the_layer_named_is_the_first_even_among_layers_in_place(line, monkeypatch):
    monkeypatch.setattr(registry, "_TYPES", dict(registry._TYPES))

    @netrun.register_layer("Overflow")
    def overflow(layer, x):
        return x * 1e30 * 1e30

    in_place = 'layer {{ name: "{}" type: "{}" bottom: "guess" top: "guess" }}\n'
    middle = in_place.format("sound", "TanH") + in_place.format("wild", "Overflow")
    loss = 'layer { name: "loss"'
    Path("net.prototxt").write_text(line.data + line.model.replace(loss, middle + loss))
    with pytest.raises(NetrunError, match="inf at iteration 0, starting from layer `wild`"):
        line.solver().step(1)


def test_ruined_weights_are_not_saved(line):
    solver = line.solver("snapshot: 1")
    solver.step(1)
    solver.param.base_lr = 3e38
    with np.errstate(over="ignore"), pytest.raises(NetrunError, match=r"`fit` has a NaN.* 2"):
        solver.step(1)
    assert [path.name for path in Path().glob("*.caffemodel")] == ["solver_iter_1.caffemodel"]


def test_a_requested_stop_saves_and_can_be_continued(line, logged):
    solver, twin = (line.solver("max_iter: 5 random_seed: 1 momentum: 0.9") for _ in range(2))
    solver.add_callback(lambda: solver.iter == 2 and solver.request_stop(), lambda: None)
    solver.solve()
    assert (solver.iter, logged()[-1]) == (3, "Optimization stopped early.")
    assert Path("solver_iter_3.solverstate").exists()
    solver.solve()
    twin.step(5)
    assert_allclose(line.params(solver)[0], line.params(twin)[0], rtol=1e-5)


def test_a_stop_interrupts_a_test_and_trains_no_further(line, logged):
    solver = line.solver("max_iter: 5 test_iter: 5 test_interval: 1")
    before = line.params(solver)
    solver.request_stop()
    solver.solve()
    assert logged("Test ") == ["Test interrupted."]
    assert_array_equal(line.params(solver)[0], before[0])
