"""The reference back end: primitives one at a time, on NumPy or any module with its interface."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from netrun.backends.base import Run
from netrun.compiler.affine import (
    Affine,
    Axis,
    Index,
    Shape,
    axes_in,
    fits,
    flatten,
    overlapping_axes,
    positions,
)
from netrun.compiler.batching import one_slice, stacked_operands
from netrun.compiler.graph import Function, rewrite, walk
from netrun.compiler.padding import enlarge, make_padding_explicit
from netrun.compiler.primitives import (
    Concat,
    Constant,
    Contract,
    DType,
    Gather,
    Iota,
    Map,
    Max,
    Reshape,
    Scan,
    Scatter,
    States,
    Sum,
    View,
)
from netrun.compiler.scalar_ops import SCALAR_OPS
from netrun.compiler.scan import Loop
from netrun.compiler.value import Value, placeholder

Array = Any
FEW_TAPS = 16
"""NumPy reduces so short an axis more slowly than it combines its slices."""


class ArrayBackend:
    """Computes in `float_type`: float32 to run nets, float64 to check gradients."""

    device = None

    def __init__(self, xp: ModuleType = np, float_type: str = "float32") -> None:
        self.xp = xp
        self.types = {DType.FLOAT: float_type, DType.INT: "int32", DType.BOOL: "bool"}

    def compile(self, function: Function) -> ArrayExecutable:
        return ArrayExecutable(self, function)

    def evaluate(self, roots: Sequence[Value], given: dict[Value, Array]) -> list[Array]:
        """Return the arrays of simplified `roots`, given those of their inputs."""
        explicit = rewrite(roots, make_padding_explicit)
        arrays = {value: self._typed(array, value) for value, array in given.items()}
        # Overflow and NaN are results like any other, and the compiled back end cannot warn.
        with np.errstate(all="ignore"):
            return self._evaluate([explicit[root] for root in roots], arrays)

    def _evaluate(self, roots: Sequence[Value], arrays: dict[Value, Array]) -> list[Array]:
        operands = _operands_outside_loops(roots)
        last_reader = {operand: value for value in operands for operand in operands[value]}
        last_reader.update((root, root) for root in roots)
        for value, read in operands.items():
            if isinstance(value.primitive, Scan):
                arrays[value] = self._scan(Loop.of(value), arrays)
            elif value not in arrays:
                result = self._compute(value, *(arrays[operand] for operand in read))
                arrays[value] = self._typed(result, value)
            for operand in set(read):
                if last_reader[operand] is value:
                    del arrays[operand]
        return [arrays[root] for root in roots]

    def _scan(self, loop: Loop, arrays: dict[Value, Array]) -> dict[str, list[Array]]:
        """Return each state's stack `before` and `after` the steps."""
        slices = {x: placeholder("slice", (1, *x.shape[1:]), x.dtype) for x in loop.frontier()}
        step = {x: placeholder("state", (1, *x.shape[1:])) for x in loop.carries} | slices
        wholes: dict[Value, Value] = {}
        for value in loop.body():
            operands = [
                step[x] if stacked else wholes.setdefault(x, placeholder("whole", x.shape))
                for x, stacked in zip(value.operands, stacked_operands(value), strict=True)
            ]
            step[value] = one_slice(value, tuple(operands))

        order = -1 if loop.reverse else 1
        states = [[arrays[x] for x in loop.initial]]
        for t in range(loop.value.shape[0])[::order]:
            given = {symbol: arrays[x] for x, symbol in wholes.items()}
            given |= {symbol: arrays[x][t : t + 1] for x, symbol in slices.items() if x.ndim}
            given |= {step[x]: state for x, state in zip(loop.carries, states[-1], strict=True)}
            states.append(self._evaluate([step[x] for x in loop.following], given))
        return {
            side: [self.xp.concatenate(stack) for stack in zip(*steps[::order], strict=True)]
            for side, steps in (("before", states[:-1]), ("after", states[1:]))
        }

    def _typed(self, array: Array, value: Value) -> Array:
        return self.xp.asarray(array).astype(self.types[value.dtype], copy=False)

    def _compute(self, value: Value, *operands: Array) -> Array:
        xp, shape = self.xp, value.shape
        match value.primitive, operands:
            case Constant(number), _:
                return xp.broadcast_to(self._typed(number, value), shape)
            case Iota(entry), _:
                return xp.broadcast_to(self._positions(entry, shape), shape)
            case Map(op), _:
                spelling = SCALAR_OPS[op].array
                if isinstance(spelling, str):
                    return getattr(xp, spelling)(*operands)
                return spelling(xp, *operands)
            case View(index, fill), (x,):
                return self._view(x, index, _all_axes(shape), fill)
            case Sum(index), (x,):
                return self._sum(x, _all_axes(x.shape), index, shape)
            case Reshape(), (x,):
                return x.reshape(shape)
            case Concat(axis), _:
                return xp.concatenate(operands, axis)
            case Max(rank, "value"), (x,) if math.prod(x.shape[x.ndim - rank :]) <= FEW_TAPS:
                taps = np.ndindex(x.shape[x.ndim - rank :])
                return functools.reduce(xp.maximum, (x[(..., *tap)] for tap in taps))
            case Max(_, result), (x,):
                rows = x.reshape(*shape, -1)
                return rows.max(-1) if result == "value" else rows.argmax(-1)
            case Contract() as contraction, (a, b):
                return self._contract(contraction, a, b, shape)
            case States(number, side), (stacks,):
                return stacks[side][number]
            case Gather(axis), (x, places):
                return xp.take_along_axis(x, places, axis)
            case Scatter(axis), (x, places):
                grid = list(xp.indices(x.shape))
                grid[axis] = places
                out = xp.zeros(shape, x.dtype)
                xp.add.at(out, tuple(grid), x)
                return out
        raise TypeError(f"cannot compute {value}")

    def _positions(self, entry: Affine, shape: Shape) -> Array:
        total = self.xp.asarray(entry.offset)
        for axis, coefficient in entry.terms:
            trailing = (1,) * (len(shape) - axis.number - 1)
            total = total + coefficient * self.xp.arange(axis.extent).reshape(-1, *trailing)
        return total

    def _view(self, x: Array, index: Index, domain: Sequence[Axis], fill: float = 0) -> Array:
        """Return `x[index]` with one dimension for each axis of `domain`."""
        if not fits(index, x.shape):
            index, shape, margins = enlarge(index, x.shape)
            padded = self.xp.full(shape, fill, x.dtype)
            padded[tuple(slice(at, at + n) for at, n in zip(margins, x.shape, strict=True))] = x
            x = padded
        offset = flatten(index, x.shape)
        steps = dict(offset.terms)
        return self.xp.lib.stride_tricks.as_strided(
            self.xp.ravel(x)[offset.offset :],
            [axis.extent for axis in domain],
            [steps.get(axis, 0) * x.itemsize for axis in domain],
        )

    def _sum(self, x: Array, domain: Sequence[Axis], index: Index, shape: Shape) -> Array:
        """Return `out[index] += x`, where x has one dimension for each axis of `domain`."""
        named = axes_in(index)
        kept = [axis for axis in domain if axis in named]
        # In double precision, so that the reference stays exact over long sums.
        summed = tuple(n for n, axis in enumerate(domain) if axis not in named)
        x = x.sum(summed, dtype="float64").astype(x.dtype) if summed else x
        in_order = flatten(index, shape) == flatten(list(map(Affine.of, kept)), x.shape)
        if in_order and math.prod(shape) == x.size:
            return x.reshape(shape)
        out = self.xp.zeros(shape, x.dtype)
        target = self._view(out, index, kept)
        # `+=` on a view that overlaps itself would lose terms, so overlaps are taken in turn.
        serial = overlapping_axes(index)
        turns = (range(axis.extent) if axis in serial else [slice(None)] for axis in kept)
        for turn in itertools.product(*turns):
            target[(*turn, ...)] += x[turn]
        return out

    def _contract(self, contraction: Contract, a: Array, b: Array, shape: Shape) -> Array:
        """Unfold both operands into matrices, so that BLAS does the work."""
        left, right, out = (
            set(axes_in(index)) for index in (contraction.left, contraction.right, contraction.out)
        )
        if out and max(out) in left - right:
            # Windows unfold fastest, and the result needs no turning, with the pixels as columns.
            swapped = Contract(contraction.right, contraction.left, contraction.out)
            return self._contract(swapped, b, a, shape)
        batch, rows = sorted(out & left & right), sorted(out - right)
        columns, depth = sorted(out & right - left), sorted((left | right) - out)

        def matrices(x: Array, index: Index, *groups: list[Axis]) -> Array:
            sizes = list(map(positions, groups))
            unfolded = self._view(x, index, [axis for group in groups for axis in group])
            return self.xp.ascontiguousarray(unfolded.reshape(sizes))

        product = self.xp.matmul(
            matrices(a, contraction.left, batch, rows, depth),
            matrices(b, contraction.right, batch, depth, columns),
        )
        domain = [*batch, *rows, *columns]
        return self._sum(
            product.reshape([a.extent for a in domain]), domain, contraction.out, shape
        )


class ArrayExecutable:
    def __init__(self, backend: ArrayBackend, function: Function) -> None:
        self.backend, self.function = backend, function

    def bind(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Run:
        function = self.function
        given = dict(zip(function.inputs, inputs, strict=True))
        alarm = [] if function.alarm is None else [function.alarm]

        def run(refresh: bool = True) -> bool:
            results = self.backend.evaluate([*function.outputs, *alarm], given)
            if alarm and results.pop():
                return False
            if function.overwrites:
                # A result may be a view of an input that another result replaces.
                results = [result.copy() for result in results]
            for output, result in zip(outputs, results, strict=True):
                output[...] = result
            return True

        return run


def _operands_outside_loops(roots: Sequence[Value]) -> dict[Value, Sequence[Value]]:
    """Return the Values to compute, in order, with what each reads. A scan runs its own body."""
    order = walk(roots)
    operands: dict[Value, Sequence[Value]] = {}
    needed = set(roots)
    for value in reversed(order):
        if value in needed:
            operands[value] = value.operands
            if isinstance(value.primitive, Scan):
                loop = Loop.of(value)
                operands[value] = (*loop.initial, *loop.frontier())
            needed.update(operands[value])
    return dict(reversed(operands.items()))


def _all_axes(shape: Shape) -> list[Axis]:
    return [Axis(number, extent) for number, extent in enumerate(shape)]
