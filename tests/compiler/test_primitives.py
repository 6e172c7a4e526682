"""Each primitive's values against NumPy, and its gradient against finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from netrun import compiler as ops
from netrun.backends.array import ArrayBackend
from netrun.compiler.gradient import gradients
from netrun.compiler.lookups import fold_lookups
from netrun.compiler.primitives import Contract

from .running import normal, run, trace

ROWS = np.array([[2], [0], [2], [1], [1], [0], [2], [2]], np.int32)


def matmul(a, b):
    m, n, k = ops.axes(a.shape[0], b.shape[1], a.shape[1])
    return ops.contract(a.at(m, k), b.at(k, n), out=(m, n))


def strided_correlation(x, w):
    y, r = ops.axes(5, 3)
    return ops.contract(x.at(2 * y + r - 1), w.at(r), out=(y,))


def recurrence(x, w, first):
    def step(states, entries):
        h = ops.tanh(matmul(states[0], w) + entries[0])
        return [h], [h * states[0]]

    (states,), (products,) = ops.scan(step, [first], [x])
    return states + products


def plain_recurrence(x, w, first):
    results, before = [], first
    for entry in x:
        h = np.tanh(before @ w + entry)
        results.append(h + h * before)
        before = h
    return np.stack(results)


CASES = {
    "transpose": (
        lambda x: ops.transpose(x, (2, 0, 1)),
        lambda x: x.transpose(2, 0, 1),
        (3, 20, 17),
    ),
    "pad": (lambda x: ops.narrow(x, 1, -2, 9), lambda x: np.pad(x, [(0, 0), (2, 2)]), (3, 5)),
    "broadcast": (lambda a, b: a * b, lambda a, b: a * b, (4, 1, 3), (5, 1)),
    "reshape": (lambda x: x.reshape(4, 6) * 2, lambda x: x.reshape(4, 6) * 2, (6, 4)),
    "concat": (lambda *x: ops.concat(x, 1), lambda *x: np.concatenate(x, 1), (2, 3), (2, 17)),
    "sum": (lambda x: ops.reduce_sum(x, (0, 2)), lambda x: x.sum((0, 2)), (5, 3, 19)),
    "max": (lambda x: ops.reduce_max(x, 1), lambda x: x.max(1), (5, 21, 3)),
    "matmul": (matmul, np.matmul, (7, 33), (33, 18)),
    "correlation": (
        strided_correlation,
        lambda x, w: np.correlate(np.pad(x, 1), w)[::2],
        (9,),
        (3,),
    ),
    "gather": (
        lambda x: ops.gather(x, 2 - ops.iota((5, 1), 0), 0),
        lambda x: x[[2, 1, 0, 0, 0]],
        (3, 18),
    ),
    "scan": (recurrence, plain_recurrence, (4, 9, 5), (5, 5), (9, 5)),
    "scan-of-one-step": (recurrence, plain_recurrence, (1, 2, 5), (5, 5), (2, 5)),
}


def arrays_for(shapes):
    return [normal(*shape, seed=n) for n, shape in enumerate(shapes)]


def with_gradients(formula):
    """Return a formula for the gradients of `sum(formula(*inputs) * seed)`."""
    return lambda seed, *inputs: gradients([(formula(*inputs), seed)], inputs)


@pytest.mark.parametrize("name", CASES)
def test_values(name, backend):
    formula, reference, *shapes = CASES[name]
    arrays = arrays_for(shapes)
    assert_allclose(run(formula, *arrays), reference(*arrays), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_gradients(name, backend):
    formula, reference, *shapes = CASES[name]
    arrays = arrays_for(shapes)
    seed = normal(*reference(*arrays).shape, seed=9)
    found = run(with_gradients(formula), seed, *arrays)
    for number, gradient in enumerate(found if len(arrays) > 1 else [found]):
        direction = normal(*shapes[number], seed=7).astype(float)

        def moved(amount, number=number, direction=direction):
            inputs = [
                x + amount * direction if n == number else x.astype(float)
                for n, x in enumerate(arrays)
            ]
            return (reference(*inputs) * seed).sum()

        slope = (moved(1e-6) - moved(-1e-6)) / 2e-6
        assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-3, abs=1e-4)


def test_the_first_maximum_takes_the_gradient(backend):
    x = np.array([[1, 3, 3, 0], [2, 2, 2, 2]], np.float32)
    gradient = run(with_gradients(lambda x: ops.reduce_max(x, 1)), np.ones(2, np.float32), x)
    assert_array_equal(gradient, [[0, 1, 0, 0], [1, 0, 0, 0]])


def test_a_small_table_is_multiplied_before_it_is_looked_up(backend):
    table, w, seed = normal(3, 5), normal(5, 4, seed=1), normal(8, 4, seed=2)

    def formula(rows, seed, table, w):
        y = matmul(ops.gather(table, rows, 0), w)
        return [y, *gradients([(y, seed)], [table, w])]

    one_hot = np.eye(3, dtype=np.float32)[ROWS[:, 0]]
    expected = one_hot @ table @ w, one_hot.T @ seed @ w.T, (one_hot @ table).T @ seed
    for got, wanted in zip(run(formula, ROWS, seed, table, w), expected, strict=True):
        assert_allclose(got, wanted, atol=1e-5)
    folded = trace(formula, ROWS, seed, table, w).rewritten(fold_lookups)
    products = [x for x in folded.values() if isinstance(x.primitive, Contract)]
    assert len(products) == 3
    assert not any(len(ROWS) in operand.shape for x in products for operand in x.operands)


def test_random_numbers_are_uniform_and_the_same_on_both_back_ends(backend):
    def formula(key):
        return ops.uniform((100, 200), key)

    key = np.array(12345, np.int32)
    numbers, others = run(formula, key), run(formula, np.array(12346, np.int32))
    function = trace(formula, key)
    assert_array_equal(
        numbers, *ArrayBackend().evaluate(function.outputs, {function.inputs[0]: key})
    )
    assert_allclose(np.histogram(numbers, 10, (0, 1))[0], 2000, rtol=0.1)
    assert abs(np.corrcoef(numbers.ravel()[1:], others.ravel()[:-1])[0, 1]) < 0.03


SPECIAL = np.array([0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 1e-30, 100, -110, 3e38], np.float32)


@pytest.mark.parametrize(
    ("formula", "reference", "low", "high"),
    [
        pytest.param(ops.exp, np.exp, -87, 88, id="exp"),
        pytest.param(ops.log, np.log, 1e-3, 30, id="log"),
        pytest.param(ops.tanh, np.tanh, -12, 12, id="tanh"),
        pytest.param(ops.tanh, np.tanh, -1e-4, 1e-4, id="tanh-near-zero"),
        pytest.param(ops.sigmoid, lambda x: 1 / (1 + np.exp(-x)), -80, 30, id="sigmoid"),
        pytest.param(ops.floor, np.floor, -50, 50, id="floor"),
        pytest.param(ops.relu, lambda x: np.maximum(x, 0), -1, 1, id="relu"),
        pytest.param(lambda x: ops.power(x, 3), lambda x: x**3, -3, 3, id="cube"),
    ],
)
def test_scalar_functions_are_accurate_to_the_last_bits(formula, reference, low, high, backend):
    x = np.linspace(low, high, 10_000, dtype=np.float32)
    assert_allclose(run(formula, x), reference(x.astype(float)), rtol=3e-6 if high == 3 else 5e-7)
    with np.errstate(all="ignore"):
        assert_allclose(run(formula, SPECIAL), reference(SPECIAL), rtol=3e-6, atol=1e-37)


@pytest.mark.parametrize("exponent", [-0.75, -0.5, -0.25, 0.25, 0.75])
def test_powers_in_quarters(exponent, backend):
    x = np.float32([*np.geomspace(1e-30, 1e30, 1000), 0, -0.0, np.inf, -1, np.nan])
    with np.errstate(all="ignore"):
        expected = x.astype(float) ** exponent
    assert_allclose(run(lambda x: ops.power(x, exponent), x), expected, rtol=5e-7)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_nan_reaches_the_maximum_wherever_it_stands(axis, backend):
    x = normal(40, 40)
    x[range(0, 40, 2), range(0, 40, 2)] = np.nan
    assert_array_equal(run(lambda x: ops.reduce_max(x, axis), x), x.max(axis))
