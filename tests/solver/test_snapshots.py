import shutil
from pathlib import Path

import pytest
from numpy.testing import assert_allclose, assert_array_equal

from netrun import NetrunError
from netrun.formats.weights import array_from_blob, read_binary
from netrun.proto.caffe_pb2 import NetParameter, SolverState
from netrun.solver import snapshots

STEPS = 'base_lr: 0.05 lr_policy: "multistep" gamma: 0.5 stepvalue: [1, 2, 4] momentum: 0.5'


def saved():
    return sorted(path.as_posix() for path in Path().rglob("*_iter_*"))


@pytest.mark.parametrize("rule", ["SGD", "Adam"])
@pytest.mark.parametrize(("form", "suffix"), [("BINARYPROTO", ""), ("HDF5", ".h5")])
def test_resuming_at_the_start_of_an_epoch_equals_an_unbroken_run(line, rule, form, suffix):
    settings = f'type: "{rule}" snapshot: 3 max_iter: 6 snapshot_format: {form}'
    unbroken, resumed = (line.solver(settings, base=STEPS) for _ in range(2))
    unbroken.solve()
    resumed.solve(f"solver_iter_3.solverstate{suffix}")
    assert_array_equal(line.params(resumed)[0], line.params(unbroken)[0])


def test_state_lists_all_means_and_then_all_squares(line):
    solver = line.solver('type: "Adam" momentum2: 0.75', base=STEPS)
    _, grads = line.loss_and_gradients(line.params(solver), 0)
    solver.step(1)
    solver.snapshot()
    state = read_binary("solver_iter_1.solverstate", SolverState)
    assert (state.iter, state.current_step) == (1, 0)
    assert state.learned_net == "solver_iter_1.caffemodel"
    expected = [0.5 * grad for grad in grads] + [0.25 * grad**2 for grad in grads]
    for blob, wanted in zip(state.history, expected, strict=True):
        assert_allclose(array_from_blob(blob), wanted, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "stems"),
    [
        ("", ["solver_iter_5"]),
        ("snapshot_after_train: false", []),
        ('snapshot: 2 snapshot_prefix: "out/a"', ["out/a_iter_2", "out/a_iter_4", "out/a_iter_5"]),
        ('snapshot_prefix: "out"', ["out/solver_iter_5"]),
        ('snapshot_prefix: "out/"', ["out/solver_iter_5"]),
    ],
)
def test_names(line, settings, stems):
    Path("out").mkdir()
    line.solver(f"max_iter: 5 {settings}").solve()
    assert saved() == [f"{stem}.{kind}" for stem in stems for kind in ("caffemodel", "solverstate")]


def test_snapshot_diff_holds_the_step_of_its_own_iteration(line, backend):
    solver, twin = (
        line.solver(f'type: "AdaGrad" random_seed: 1 {more}')
        for more in ("snapshot: 2 snapshot_diff: true", "")
    )
    solver.step(3)
    twin.step(2)
    layer = read_binary("solver_iter_2.caffemodel", NetParameter).layer[1]
    assert_allclose(layer.blobs[0].diff, twin.net.params["fit"][0].diff.ravel(), rtol=1e-5)


def test_too_large_for_binary_is_saved_as_hdf5(line, logged, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_MESSAGE_BYTES", 10)
    line.solver().snapshot()
    assert saved() == ["solver_iter_0.caffemodel.h5", "solver_iter_0.solverstate.h5"]
    assert logged("cannot exceed 2 GB")


def test_a_moved_state_takes_the_weights_beside_it(line):
    Path("kept").mkdir()
    first, later = line.solver(), line.solver()
    first.snapshot()
    for name in saved():
        shutil.move(name, "kept")
    later.snapshot()
    later.restore("kept/solver_iter_0.solverstate")
    assert_array_equal(line.params(later)[0], line.params(first)[0])


@pytest.mark.parametrize(
    ("settings", "outputs", "file", "message"),
    [
        ('type: "Adam"', 2, "solver_iter_1.solverstate", "2 history blobs, but this solver has 4"),
        ("", 5, "solver_iter_1.solverstate", "is 2x3, but its param is 5x3"),
        ("", 2, "solver_iter_1.caffemodel", "holds weights, not a solver state"),
        ("", 2, "net.prototxt", "net.prototxt` is not a"),
        ("", 2, "lost.solverstate", "cannot read"),
        ("", 2, "alone.solverstate", "cannot find `solver_iter_2.caffemodel`"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(line, settings, outputs, file, message):
    line.solver("snapshot: 1").step(2)
    Path("solver_iter_2.solverstate").rename("alone.solverstate")
    Path("solver_iter_2.caffemodel").unlink()
    model = line.model.replace("num_output: 2", f"num_output: {outputs}")
    Path("net.prototxt").write_text(line.data + model.replace('bottom: "y"', 'bottom: "guess"'))
    solver = line.solver(settings)
    before = line.params(solver)
    with pytest.raises(NetrunError, match=message):
        solver.restore(file)
    assert solver.iter == 0
    assert_array_equal(line.params(solver)[0], before[0])


@pytest.mark.parametrize(
    "weights", ['"a.caffemodel, b.caffemodel"', '["a.caffemodel", "b.caffemodel"]']
)
def test_weights_load_in_order(line, weights):
    first, second = line.solver(), line.solver()
    first.net.save("a.caffemodel")
    second.net.save("b.caffemodel")
    solver = line.solver(f"weights: {weights} test_iter: 1 test_interval: 1")
    for net in (solver.net, *solver.test_nets):
        assert_array_equal(net.params["fit"][0].data, line.params(second)[0])
