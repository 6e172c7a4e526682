from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from netrun import NetrunError
from netrun.solver import Observer, get_solver

STILL = 'base_lr: 0 lr_policy: "fixed"'


class Recorder(Observer):
    def __init__(self, solver):
        self.solver, self.iterations, self.evaluations = solver, [], []
        solver.observers.append(self)

    def on_test(self, number, evaluation):
        self.iterations.append(self.solver.iter)
        self.evaluations.append(evaluation)


def one_file(text):
    Path("whole.prototxt").write_text(text)
    return get_solver("whole.prototxt")


def test_test_iter_runs_on_through_the_set(line):
    solver = line.solver("test_iter: 2 test_interval: 1", base=STILL)
    tests = Recorder(solver)
    solver.step(2)
    rows = [range(8), [8, 9, *range(6)]]
    expected = [line.test_loss(line.params(solver), list(taken)) for taken in rows]
    assert_allclose([test.scores[0].value for test in tests.evaluations], expected, rtol=1e-5)


def test_without_test_iter_each_record_counts_once(line, backend):
    solver = one_file(f"solver {{ {STILL} test_interval: 1 }} {line.data} {line.model}")
    tests = Recorder(solver)
    solver.test_nets[0].forward()
    solver.step(2)
    expected = line.test_loss(line.params(solver))
    assert_allclose([test.loss for test in tests.evaluations], [expected] * 2, rtol=1e-5)
    solver.test_nets[0].forward()
    assert solver.test_nets[0].blobs["x"].shape == (4, 3)


def test_an_output_with_a_row_for_each_record_survives_the_short_batch(line):
    copy = 'layer { name: "copy" type: "TanH" bottom: "y" top: "copy" }'
    solver = one_file(f"solver {{ {STILL} test_interval: 1 }} {line.data} {line.model} {copy}")
    tests = Recorder(solver)
    solver.step(1)
    y = np.tanh(line.sets["test"][1])
    first = (4 * y[0] + 4 * y[4] + 2 * y[8]) / 10
    found = [score.value for score in tests.evaluations[0].scores]
    assert_allclose(found[:2] + found[6:8], [*first, *(y[3] + y[7]) / 2], rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "iterations"),
    [
        ("max_iter: 4 test_iter: 1 test_interval: 2", [0, 2, 4]),
        ("max_iter: 5 test_iter: 1 test_interval: 2", [0, 2, 4]),
        ("max_iter: 4 test_iter: 1 test_interval: 2 test_initialization: false", [2, 4]),
        pytest.param("max_iter: 5 test_interval: 2", [0, 2, 4, 5], id="whole-set-at-the-end-too"),
        pytest.param("max_iter: 5", [5], id="no-interval"),
        pytest.param("max_iter: 5 test_interval: 0", [], id="never"),
    ],
)
def test_when_a_solver_block_tests(line, settings, iterations):
    solver = one_file(f"solver {{ {STILL} {settings} }} {line.data} {line.model}")
    tests = Recorder(solver)
    solver.solve()
    assert tests.iterations == iterations


def test_a_solver_file_has_no_test_net_without_test_iter(line):
    assert line.solver("test_interval: 2").test_nets == []


@pytest.mark.parametrize("has_test_data", [True, False])
def test_a_bare_net_is_tested_if_it_has_test_data(line, has_test_data):
    solver = one_file((line.data if has_test_data else line.data_layer("train")) + line.model)
    assert len(solver.test_nets) == has_test_data
    assert (solver.param.max_iter, solver.lr) == (1000, pytest.approx(0.01))


def test_test_nets_come_in_caffes_order_with_their_states(line):
    net = line.data_layer("test") + line.model
    Path("other.prototxt").write_text(f'name: "file" state {{ stage: "own" level: 1 }} {net}')
    solver = line.solver(
        f'test_net: "other.prototxt" test_net_param {{ name: "inline" {net} }}'
        'test_state { } test_state { stage: "given" level: 2 } test_state { }'
        "test_iter: [1, 1, 1] test_interval: 9"
    )
    assert [net.assembly.name for net in solver.test_nets] == ["inline", "file", "line"]
    state = solver.test_nets[1].assembly.state
    assert (state.stage, state.level) == (["own", "given"], 2)


def test_test_nets_share_the_weights_from_the_start(line):
    solver = line.solver("test_iter: 1 test_interval: 9 test_initialization: false")
    solver.step(2)
    assert_array_equal(solver.test_nets[0].params["fit"][0].data, line.params(solver)[0])


@pytest.mark.parametrize(("test_iter", "warns"), [(2, True), (3, True), (5, False)])
def test_solve_reports_a_test_that_is_not_whole_passes(line, logged, test_iter, warns):
    line.solver(f"max_iter: 0 test_iter: {test_iter} test_interval: 1").solve()
    assert bool(logged(f"takes {4 * test_iter} records from a set of 10")) == warns


def test_a_net_that_needs_whole_batches_is_told_what_to_do(line):
    fixed = (
        'layer { name: "rows" type: "Reshape" bottom: "y" top: "rows" '
        "reshape_param { shape { dim: 8 } } }"
    )
    solver = one_file(f"solver {{ {STILL} test_interval: 1 }} {line.data} {line.model} {fixed}")
    with pytest.raises(NetrunError, match="ends with a batch of 2"):
        solver.step(1)
