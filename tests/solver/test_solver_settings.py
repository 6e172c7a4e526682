"""Settings that cannot run are refused when the solver is made, at their line."""

from pathlib import Path

import pytest

from netrun import NetrunError
from netrun.solver import get_solver

NET, FIXED = 'net: "net.prototxt"', 'lr_policy: "fixed"'


@pytest.mark.parametrize(
    ("before", "culprit", "message"),
    [
        (f"{NET} {FIXED}", 'type: "adam"', "did you mean `Adam`"),
        (NET, 'lr_policy: "cosine"', "the choices are fixed, step"),
        (NET, 'lr_policy: "step"', "needs a `stepsize`"),
        (f'{NET} lr_policy: "step"', "stepsize: 0", "needs a `stepsize`"),
        (NET, 'lr_policy: "poly"', "needs a `max_iter`"),
        (f'{NET} lr_policy: "inv"', "gamma: -1", "`gamma` of 0 or more"),
        (f"{NET} {FIXED}", "iter_size: 0", "at least 1"),
        (f"{NET} {FIXED}", "average_loss: 0", "at least 1"),
        (f"{NET} {FIXED}", "snapshot: -1", "at least 0"),
        (f"{NET} {FIXED}", "base_lr: nan", "finite"),
        (f"{NET} {FIXED} weight_decay: 1", 'regularization_type: "l2"', "did you mean `L2`"),
        (f'{NET} {FIXED} type: "AdaGrad"', "momentum: 0.9", "takes no `momentum`"),
        (f'{NET} {FIXED} type: "RMSProp"', "rms_decay: 1", "but not, 1"),
        (f'{NET} {FIXED} type: "Adam"', "momentum: 1", "but not, 1"),
        (f'{NET} {FIXED} type: "Adam"', "solver_type: ADAM", "both"),
        (f"{NET} {FIXED}", 'train_net: "net.prototxt"', "both `net` and `train_net`"),
        (FIXED, 'net: "lost.prototxt"', "cannot find the net"),
        (f"{NET} {FIXED}", 'weights: "lost.caffemodel"', "cannot find the weights"),
        (f"{NET} {FIXED}", 'test_net: "net.prototxt"', "needs a `test_iter`"),
        (f"train_{NET} {FIXED} test_interval: 1", "test_iter: 1", "has no test net"),
        (f"{NET} {FIXED}", "test_iter: 1", "need a `test_interval`"),
        (f"{NET} {FIXED} test_interval: 1", "test_iter: -1", "at least 0"),
        (f"{NET} {FIXED} test_iter: [1, 1]", "test_state { }", "one for each test net"),
        (f"{NET} {FIXED} snapshot: 1", 'snapshot_prefix: "lost/a"', "snapshots in `lost`"),
        (f"{NET} {FIXED} snapshot: 1", 'snapshot_prefix: "lost/"', "snapshots in `lost`"),
        (f"layer {{ }} solver {{ {FIXED}", f"{NET} }}", "takes no `net`"),
        (f"layer {{ }} solver {{ {FIXED}", "iter_size: 0 }", "at least 1"),
    ],
)
def test_refusal_points_at_the_setting(line, before, culprit, message):
    Path("bad.prototxt").write_text(f"{before}\n{culprit}\n")
    with pytest.raises(NetrunError, match=message) as raised:
        get_solver("bad.prototxt")
    assert "bad.prototxt:2:" in str(raised.value)


@pytest.mark.parametrize(("text", "message"), [(FIXED, "names no net"), (NET, "no `lr_policy`")])
def test_missing_setting_is_named(line, text, message):
    Path("bad.prototxt").write_text(text)
    with pytest.raises(NetrunError, match=message):
        get_solver("bad.prototxt")


@pytest.mark.parametrize(
    ("settings", "message"),
    [("", "no `max_iter`"), ('max_iter: 9 snapshot_prefix: "lost/a"', "cannot write snapshots")],
)
def test_what_only_solve_needs_is_checked_before_its_first_step(line, settings, message):
    solver = line.solver(settings)
    solver.step(1)
    with pytest.raises(NetrunError, match=message):
        solver.solve()
    assert solver.iter == 1


@pytest.mark.parametrize(
    ("base", "warning"),
    [
        (FIXED, "no `base_lr`"),
        (f"{FIXED} base_lr: -1", "is negative"),
        ('base_lr: 1 lr_policy: "step" stepsize: 5', "no `gamma`"),
        ('base_lr: 1 lr_policy: "multistep" gamma: 0.1 stepsize: 5', "no `stepvalue`"),
        (f"{FIXED} base_lr: 1 clip_gradients: 0", "every gradient 0"),
        (f"{FIXED} base_lr: 1 momentum: 9", "never fade"),
        (f'{FIXED} base_lr: 1 type: "Adam"', "Adam runs with 0"),
        (f'{FIXED} base_lr: 1 type: "AdaDelta"', "AdaDelta runs with 0"),
    ],
)
def test_a_likely_slip_gets_one_warning(line, caplog, base, warning):
    line.solver(base=base)
    (record,) = (record for record in caplog.records if record.levelname == "WARNING")
    assert warning in record.message


@pytest.mark.parametrize("has_loss", [True, False])
def test_training_without_a_loss_is_reported(line, logged, has_loss):
    model = line.model if has_loss else line.model.rpartition("layer {")[0]
    Path("net.prototxt").write_text(line.data + model)
    line.solver("max_iter: 1").solve()
    assert len(logged("has no loss")) == (not has_loss)


def test_no_iterations_of_the_poly_policy_save_the_starting_weights(line):
    line.solver("max_iter: 0", base='base_lr: 1 lr_policy: "poly" power: 1').solve()
    assert Path("solver_iter_0.caffemodel").is_file()
