"""For nets that keep changing shape: compiles a pass only once that has become worth its time.

A face detector's pyramid has new shapes for every photo, and each takes a hundred times longer to
compile than to run on NumPy. The choice rests on counts alone, and never on the clock or the cache,
so that the same script always gives the same bits.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from netrun.backends.array import ArrayBackend
from netrun.backends.base import Backend, Executable, Run
from netrun.compiler.affine import axes_in, positions
from netrun.compiler.graph import Function, walk
from netrun.compiler.inlining import view_index
from netrun.compiler.primitives import Contract, Max, Scan, Sum
from netrun.compiler.value import Value

# In the time that NumPy takes for one element.
KERNEL_COST, CALL_COST, PRODUCT_COST = 150e6, 10e3, 1 / 50
MOST_IN_A_ROW = 2
"""A shape that is used more often than this without a change has come to stay."""


class ReluctantBackend:
    device = None

    def __init__(self, compiler: Backend) -> None:
        self._compiler = compiler

    def compile(self, function: Function) -> Executable:
        return _ReluctantExecutable(function, self._compiler)


class _ReluctantExecutable:
    def __init__(self, function: Function, compiler: Backend) -> None:
        self._function, self._compiler, values = function, compiler, walk(function.outputs)
        kernels = 1 + sum(isinstance(x.primitive, Contract | Max | Sum) for x in values)
        self._runs_left = int(kernels * KERNEL_COST / sum(map(_cost, values), CALL_COST))

    @functools.cached_property
    def _compiled(self) -> Executable:
        return self._compiler.compile(self._function)

    def bind(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> Run:
        plain = ArrayBackend().compile(self._function).bind(inputs, outputs)
        compiled = functools.cache(lambda: self._compiled.bind(inputs, outputs))
        in_a_row = 0

        def run(refresh: bool = True) -> bool:
            nonlocal in_a_row
            in_a_row += 1
            self._runs_left = -1 if in_a_row > MOST_IN_A_ROW else self._runs_left - 1
            return compiled()(refresh) if self._runs_left < 0 else plain(refresh)

        return run


def _cost(value: Value) -> float:
    match value.primitive:
        case Contract(left, right, out):
            unfolded = sum(positions(axes_in(index)) for index in (left, right, out))
            return CALL_COST + unfolded + positions(axes_in(left, right, out)) * PRODUCT_COST
        case Scan():
            return 20 * CALL_COST * value.shape[0]
    is_free = view_index(value) is not None or not value.operands
    return CALL_COST + (0 if is_free else max(x.size for x in (value, *value.operands)))
