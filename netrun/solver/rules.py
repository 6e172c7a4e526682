"""The update rules. Clipping, weight decay, the rate policy and snapshots live outside them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from netrun.compiler import Value, sqrt
from netrun.proto.caffe_pb2 import SolverParameter

Formula = Callable[..., Sequence[Value]]
RateFactor = Callable[[SolverParameter, int], float]
F = TypeVar("F", bound=Formula)


@dataclass(frozen=True)
class Rule:
    name: str
    formula: Formula
    state: tuple[str, ...]
    rate_factor: RateFactor | None


RULES: dict[str, Rule] = {}


def solver_rule(
    name: str, *, state: Sequence[str], rate_factor: RateFactor | None = None
) -> Callable[[F], F]:
    """Register a function `(param, rate, grad, *state) -> (step, *new state)` as a solver `type`.

    The step is subtracted from the weights. `state` names the arrays that the rule keeps for each
    param, which start as 0. `rate_factor(param, iteration)` scales the rate that the rule gets.
    """

    def register(formula: F) -> F:
        RULES[name] = Rule(name, formula, tuple(state), rate_factor)
        return formula

    return register


@solver_rule("SGD", state=["history"])
def sgd(param: SolverParameter, rate: Value, grad: Value, history: Value) -> tuple[Value, Value]:
    # The rate sits inside the history, as Caffe's .solverstate files store it.
    velocity = param.momentum * history + rate * grad
    return velocity, velocity


@solver_rule("Nesterov", state=["history"])
def nesterov(
    param: SolverParameter, rate: Value, grad: Value, history: Value
) -> tuple[Value, Value]:
    velocity = param.momentum * history + rate * grad
    return (1 + param.momentum) * velocity - param.momentum * history, velocity


@solver_rule("AdaGrad", state=["squares"])
def adagrad(
    param: SolverParameter, rate: Value, grad: Value, squares: Value
) -> tuple[Value, Value]:
    squares = squares + grad * grad
    return rate * (grad / (sqrt(squares) + param.delta)), squares


@solver_rule("RMSProp", state=["squares"])
def rmsprop(
    param: SolverParameter, rate: Value, grad: Value, squares: Value
) -> tuple[Value, Value]:
    squares = _blend(squares, grad * grad, keep=param.rms_decay)
    return rate * (grad / (sqrt(squares) + param.delta)), squares


@solver_rule("AdaDelta", state=["squares", "squared_moves"])
def adadelta(
    param: SolverParameter, rate: Value, grad: Value, squares: Value, squared_moves: Value
) -> tuple[Value, Value, Value]:
    squares = _blend(squares, grad * grad, keep=param.momentum)
    move = grad * sqrt((squared_moves + param.delta) / (squares + param.delta))
    return rate * move, squares, _blend(squared_moves, move * move, keep=param.momentum)


def _adam_correction(param: SolverParameter, iteration: int) -> float:
    """Make up for the two averages having started at 0."""
    count = iteration + 1
    return math.sqrt(1 - param.momentum2**count) / (1 - param.momentum**count)


@solver_rule("Adam", state=["mean", "squares"], rate_factor=_adam_correction)
def adam(
    param: SolverParameter, rate: Value, grad: Value, mean: Value, squares: Value
) -> tuple[Value, Value, Value]:
    mean = _blend(mean, grad, keep=param.momentum)
    squares = _blend(squares, grad * grad, keep=param.momentum2)
    return rate * (mean / (sqrt(squares) + param.delta)), mean, squares


def _blend(average: Value, latest: Value, *, keep: float) -> Value:
    return keep * average + (1 - keep) * latest
