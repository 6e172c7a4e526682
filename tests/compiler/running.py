"""Runs a Python function of Values on arrays, on either back end."""

import numpy as np

from netrun.backends import new_backend
from netrun.compiler import DType
from netrun.compiler.graph import Function, simplify
from netrun.compiler.value import placeholder


def trace(formula, *arrays, **options):
    inputs = [placeholder(f"x{n}", x.shape, DType(x.dtype.name)) for n, x in enumerate(arrays)]
    results = formula(*inputs)
    results = list(results) if isinstance(results, list | tuple) else [results]
    new = simplify(results)
    return Function(inputs, [new[result] for result in results], **options)


def run(formula, *arrays):
    function = trace(formula, *arrays)
    outputs = [np.empty(x.shape, x.dtype.value) for x in function.outputs]
    assert new_backend().compile(function).bind(arrays, outputs)()
    return outputs if len(outputs) > 1 else outputs[0]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
