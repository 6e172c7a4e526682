"""The weights after a few iterations, against the formulas in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from netrun import solver as solvers
from netrun.solver import rules

MU, RHO, BETA, DELTA = 0.8, 0.9, 0.95, 0.01
LR_MULTS, DECAY_MULTS = (1, 3), (2, 0)


def sgd(r, g, a, b, t):
    return MU * a + r * g, MU * a + r * g, b


def nesterov(r, g, a, b, t):
    new = MU * a + r * g
    return (1 + MU) * new - MU * a, new, b


def adagrad(r, g, a, b, t):
    return r * g / (np.sqrt(a + g**2) + DELTA), a + g**2, b


def rmsprop(r, g, a, b, t):
    a = RHO * a + (1 - RHO) * g**2
    return r * g / (np.sqrt(a) + DELTA), a, b


def adadelta(r, g, a, b, t):
    a = MU * a + (1 - MU) * g**2
    u = g * np.sqrt((b + DELTA) / (a + DELTA))
    return r * u, a, MU * b + (1 - MU) * u**2


def adam(r, g, a, b, t):
    a, b = MU * a + (1 - MU) * g, BETA * b + (1 - BETA) * g**2
    return r * np.sqrt(1 - BETA**t) / (1 - MU**t) * a / (np.sqrt(b) + DELTA), a, b


RULES = {
    "SGD": (sgd, f"momentum: {MU}"),
    "Nesterov": (nesterov, f"momentum: {MU}"),
    "AdaGrad": (adagrad, f"delta: {DELTA}"),
    "RMSProp": (rmsprop, f"delta: {DELTA} rms_decay: {RHO}"),
    "AdaDelta": (adadelta, f"delta: {DELTA} momentum: {MU}"),
    "Adam": (adam, f"delta: {DELTA} momentum: {MU} momentum2: {BETA}"),
}


def reference(line, params, rule, iterations, iter_size=1, clip=np.inf, decay=0, penalty=np.array):
    """Return the params after training, and the last steps taken."""
    params, states, steps = list(params), [(0, 0), (0, 0)], [0, 0]
    for i in range(iterations):
        batches = [line.loss_and_gradients(params, i * iter_size + k)[1] for k in range(iter_size)]
        grads = [sum(parts) for parts in zip(*batches, strict=True)]
        scale = min(1, clip / np.sqrt(sum((g**2).sum() for g in grads))) / iter_size
        for n in range(2):
            grad = scale * grads[n] + decay * DECAY_MULTS[n] * penalty(params[n])
            steps[n], *states[n] = rule(0.05 * LR_MULTS[n], grad, *states[n], i + 1)
            params[n] = params[n] - steps[n]
    return params, steps


def assert_all_close(found, expected):
    for array, wanted in zip(found, expected, strict=True):
        assert_allclose(array, wanted, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(
    ("settings", "keywords"),
    [
        pytest.param("weight_decay: 0.1", {"decay": 0.1}, id="l2"),
        pytest.param(
            'weight_decay: 0.1 regularization_type: "L1" iter_size: 2 clip_gradients: 3',
            {"decay": 0.1, "penalty": np.sign, "iter_size": 2, "clip": 3},
            id="l1-after-clipping-the-undivided-sum",
        ),
    ],
)
def test_rule_moves_the_weights_and_leaves_its_step_in_the_diff(
    line, backend, name, settings, keywords
):
    rule, own_settings = RULES[name]
    solver = line.solver(f'type: "{name}" {own_settings} {settings}')
    params, steps = reference(line, line.params(solver), rule, 5, **keywords)
    solver.step(5)
    assert_all_close(line.params(solver), params)
    assert_all_close([blob.diff for blob in solver.net.params["fit"]], steps)


@pytest.mark.parametrize("limit", [0.5, 1000, np.inf])
def test_clipping_applies_only_above_its_limit(line, logged, limit):
    solver = line.solver(f"momentum: {MU} clip_gradients: {limit}")
    params, _ = reference(line, line.params(solver), sgd, 3, clip=limit)
    solver.step(3)
    assert_all_close(line.params(solver), params)
    assert len(logged("Gradient clipping")) == (3 if limit < 1 else 0)


@pytest.mark.parametrize("name", RULES)
def test_solver_class_wins_over_the_file(line, logged, name):
    rule, settings = RULES[name]
    other = "SGD" if name == "Adam" else "Adam"
    solver = line.solver(f'type: "{other}" {settings}', make=getattr(solvers, f"{name}Solver"))
    params, _ = reference(line, line.params(solver), rule, 3)
    solver.step(3)
    assert_all_close(line.params(solver), params)
    assert logged(f"{name}Solver runs {name}")


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ("", solvers.SGDSolver),
        ('type: "Adam"', solvers.AdamSolver),
        ("solver_type: NESTEROV", solvers.NesterovSolver),
    ],
)
def test_get_solver_obeys_the_file(line, settings, kind):
    assert type(line.solver(settings)) is kind


def test_a_new_rule_is_one_function(line, monkeypatch):
    monkeypatch.setitem(rules.RULES, "Half", None)
    solvers.solver_rule("Half", state=[])(lambda param, rate, grad: [rate * grad / 2])
    solver = line.solver('type: "Half"')
    params, _ = reference(line, line.params(solver), lambda r, g, a, b, t: (r * g / 2, a, b), 2)
    solver.step(2)
    assert_all_close(line.params(solver), params)


@pytest.mark.parametrize("iter_size", [1, 2])
def test_frozen_param_is_left_alone(line, tmp_path, iter_size):
    frozen = line.model.replace("lr_mult: 1 ", "lr_mult: 0 ")
    (tmp_path / "net.prototxt").write_text(line.data + frozen)
    solver = line.solver(f"weight_decay: 0.5 momentum: 0.9 iter_size: {iter_size}")
    weights, bias = line.params(solver)
    solver.step(3)
    assert_array_equal(line.params(solver)[0], weights)
    assert not solver.net.params["fit"][0].diff.any()
    assert (line.params(solver)[1] != bias).all()


@pytest.mark.parametrize(
    ("policy", "factors"),
    [
        ('"fixed"', [1, 1, 1, 1, 1]),
        ('"step" gamma: 0.5 stepsize: 2', [1, 1, 0.5, 0.5, 0.25]),
        ('"exp" gamma: 0.5', [1, 0.5, 0.25, 0.125, 0.0625]),
        ('"inv" gamma: 1 power: 2', [1, 1 / 4, 1 / 9, 1 / 16, 1 / 25]),
        ('"multistep" gamma: 0.5 stepvalue: [1, 4]', [1, 0.5, 0.5, 0.5, 0.25]),
        pytest.param(
            '"multistep" gamma: 0.5 stepvalue: [1, 1]',
            [1, 0.5, 0.25, 0.25, 0.25],
            id="one-step-an-iteration",
        ),
        ('"poly" power: 2 max_iter: 4', [1, 9 / 16, 1 / 4, 1 / 16, 0]),
        pytest.param('"poly" power: 1 max_iter: 2', [1, 0.5, 0, 0, 0], id="poly-never-negative"),
        ('"sigmoid" gamma: -1 stepsize: 2', 1 / (1 + np.exp([-2, -1, 0, 1, 2]))),
        pytest.param('"sigmoid" gamma: 1 stepsize: 9000', [0] * 5, id="sigmoid-far-from-midpoint"),
    ],
)
def test_rate_policy(line, policy, factors):
    solver = line.solver(base=f"base_lr: 0.125 lr_policy: {policy}")
    for batch, factor in enumerate(factors):
        before = line.params(solver)
        assert solver.lr == solver.lr == pytest.approx(0.125 * factor)
        solver.step(1)
        step = 0.125 * factor * line.loss_and_gradients(before, batch)[1][0]
        assert_allclose(line.params(solver)[0], before[0] - step, atol=1e-6)
