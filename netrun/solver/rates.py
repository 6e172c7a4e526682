"""The learning rate at each iteration."""

from __future__ import annotations

import math
from collections.abc import Callable

from netrun.proto.caffe_pb2 import SolverParameter

_LARGEST_FLOAT32 = 3.4e38

# The factor on `base_lr`, given the settings, the iteration and the number of steps taken.
POLICIES: dict[str, Callable[[SolverParameter, int, int], float]] = {
    "fixed": lambda p, i, steps: 1.0,
    "step": lambda p, i, steps: p.gamma**steps,
    "multistep": lambda p, i, steps: p.gamma**steps,
    "exp": lambda p, i, steps: p.gamma**i,
    "inv": lambda p, i, steps: (1 + p.gamma * i) ** -p.power,
    # Past `max_iter` the base would be negative, and the rate negative or NaN.
    "poly": lambda p, i, steps: (1 - i / p.max_iter if i < p.max_iter else 0) ** p.power,
    "sigmoid": lambda p, i, steps: 1 / (1 + math.exp(min(p.gamma * (p.stepsize - i), 700))),
}


def steps_taken(param: SolverParameter, iteration: int, before: int) -> int:
    """Return Caffe's `current_step` at `iteration`, given its value one iteration earlier."""
    if param.lr_policy == "step":
        return iteration // param.stepsize
    if param.lr_policy == "multistep" and before < len(param.stepvalue):
        return before + (iteration >= param.stepvalue[before])
    return before


def learning_rate(param: SolverParameter, iteration: int, steps: int) -> float:
    try:
        rate = param.base_lr * POLICIES[param.lr_policy](param, iteration, steps)
    except (OverflowError, ZeroDivisionError):
        return math.inf
    return rate if rate < _LARGEST_FLOAT32 else math.inf
