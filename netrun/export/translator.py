"""The compiler's primitives in ONNX's operators. This is what lets any compiled layer export."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from onnx import TensorProto

from netrun.compiler import Affine, DType, Shape, Value, concat, narrow
from netrun.compiler import primitives as p
from netrun.compiler.batching import one_slice, stacked_operands
from netrun.compiler.graph import walk
from netrun.compiler.scan import Loop
from netrun.compiler.value import placeholder
from netrun.export import indexing, windows
from netrun.export.graph import Graph, Sampler, Subgraph, Tensor

# ONNX indexes with 64 bits.
TYPES: dict[DType, int] = {
    DType.FLOAT: TensorProto.FLOAT,
    DType.INT: TensorProto.INT64,
    DType.BOOL: TensorProto.BOOL,
}

OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "quotient": "Div",
    "negate": "Neg",
    "abs": "Abs",
    "floor": "Floor",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "log": "Log",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "power": "Pow",
    "relu": "Relu",
    "maximum": "Max",
    "minimum": "Min",
    "where": "Where",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "equal": "Equal",
}
_LOGIC = {"and": "And", "or": "Or", "xor": "Xor"}


class Untranslatable(Exception):
    """Its text follows the words "cannot be exported, because"."""


class Translator(Graph):
    """A graph whose nodes take Values as operands too.

    A Value's tensor may be smaller than the Value and broadcast to it, as a bias does.
    """

    def __init__(self, sampler: Sampler) -> None:
        super().__init__(sampler)
        self.tensors: dict[Value, Tensor] = {}
        self._stacks: dict[Value, list[Value]] = {}

    def bind(self, name: str, shape: Shape, dtype: DType = DType.FLOAT) -> Value:
        """Return a Value that stands for a tensor."""
        value = placeholder(name, shape, dtype)
        self.tensors[value] = Tensor(name, shape)
        return value

    def value(self, shape: Shape, kind: str, *operands: Any, **attributes: Any) -> Value:
        """Add a node, and return its result as a Value of this shape."""
        return self.bind(self.op(kind, *operands, **attributes), shape)

    def name_of(self, operand: Any) -> str:
        return super().name_of(self.whole(operand) if isinstance(operand, Value) else operand)

    def whole(self, value: Value) -> Tensor:
        """Return the tensor that has the very shape of `value`."""
        small = self.compact(value)
        if math.prod(small.shape) == value.size:
            return self.reshape(small, value.shape)
        held = (1,) * (value.ndim - len(small.shape)) + small.shape
        repeats = [1 if has == size else size for has, size in zip(held, value.shape, strict=True)]
        return Tensor(self.op("Expand", small, repeats), value.shape)

    def compact(self, root: Value) -> Tensor:
        in_loops: set[Value] = set()
        for value in walk([root], stop=self.tensors):
            if value in self.tensors:
                continue
            if isinstance(value.primitive, p.Scan):
                self._stacks[value] = self._scan(Loop.of(value))
            elif isinstance(value.primitive, p.Carry) or in_loops.intersection(value.operands):
                in_loops.add(value)
            else:
                self.tensors[value] = self._translate(value, *value.operands)
        return self.tensors[root]

    @contextmanager
    def subgraph(self, inputs: Sequence[tuple[Tensor, int]] = ()) -> Iterator[Subgraph]:
        outer = dict(self.tensors)
        with super().subgraph(inputs) as inner:
            yield inner
        self.tensors = outer

    def _translate(self, value: Value, *operands: Value) -> Tensor:
        shape = value.shape
        if (coarse := windows.recognize(self, value)) is not None:
            return self.compact(coarse)
        match value.primitive, operands:
            case p.Constant(number), _:
                return Tensor(self.constant(bool(number) if _is_bool(value) else number), ())
            case p.Iota(entry), _:
                return self._iota(entry, len(shape))
            case p.Map(op), _:
                tensors = [self.compact(operand) for operand in operands]
                small = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
                return Tensor(self._map(op, value, *tensors), small)
            case p.View(index, fill), (x,):
                return indexing.view(self, x, index, shape, fill)
            case p.Sum(index), (x,):
                return indexing.add_up(self, x, index, shape)
            case p.Contract(), _:
                return indexing.contract(self, value)
            case p.Reshape(), (x,):
                return self.reshape(self.whole(x), shape)
            case p.Concat(axis), _:
                return Tensor(self.op("Concat", *operands, axis=axis), shape)
            case p.Max(_, result), (x,):
                rows = x.reshape(*shape, -1)
                if result == "position":
                    return Tensor(self.op("ArgMax", rows, axis=-1, keepdims=0), shape)
                return Tensor(self.op("ReduceMax", rows, axes=[-1], keepdims=0), shape)
            case p.Gather(axis), (x, positions):
                return Tensor(self._gather(x, positions, axis), shape)
            case p.Scatter(axis), (x, positions):
                zeros = self.op("Expand", 0.0, shape)
                name = self.op("ScatterElements", zeros, positions, x, axis=axis, reduction="add")
                return Tensor(name, shape)
            case p.States(number, side), (loop,):
                after, first = self._stacks[loop][number], Loop.of(loop).initial[number]
                before = concat([first, narrow(after, 0, 0, shape[0] - 1)], 0)
                return self.compact(after if side == "after" else before)
        raise Untranslatable(f"ONNX has nothing like {value.primitive}")

    def _map(self, op: str, value: Value, *tensors: Tensor) -> str:
        if op in ("to_float", "to_int"):
            return self.op("Cast", *tensors, to=TYPES[value.dtype])
        if op == "where" and _is_bool(value):
            # ONNX Runtime cannot choose between truth values.
            choices = (self.op("Cast", x, to=TensorProto.INT64) for x in tensors[1:])
            return self.op("Cast", self.op("Where", tensors[0], *choices), to=TensorProto.BOOL)
        match op, value.dtype, value.operands[-1].primitive:
            case "and", DType.INT, p.Constant(mask) if mask > 0 and int(mask + 1).bit_count() == 1:
                return self.op("Mod", tensors[0], mask + 1)
        operator = (_LOGIC | OPERATORS if _is_bool(value) else OPERATORS).get(op)
        if operator is None:
            raise Untranslatable("it draws random numbers, or otherwise works on bits")
        return self.op(operator, *tensors)

    def _iota(self, entry: Affine, rank: int) -> Tensor:
        total = Tensor(self.constant(entry.offset), ())
        for axis, step in entry.terms:
            steps = Tensor(self.op("Range", 0, axis.extent * step, step), (axis.extent,))
            steps = self.reshape(steps, (axis.extent, *[1] * (rank - axis.number - 1)))
            shape = np.broadcast_shapes(total.shape, steps.shape)
            total = Tensor(self.op("Add", total, steps), shape)
        return total

    def _gather(self, x: Value, positions: Value, axis: int) -> str:
        small, count = self.compact(positions), positions.shape[axis]
        along_axis = ((1,) * x.ndim + small.shape)[axis - x.ndim]
        if math.prod(small.shape) == along_axis == count:
            return self.op("Gather", x, self.reshape(small, (count,)), axis=axis)
        return self.op("GatherElements", x, positions, axis=axis)

    def _scan(self, loop: Loop) -> list[Value]:
        """Return each state after each step."""
        count = loop.value.shape[0]
        step = {x: self._one_step(x) for x in loop.carries}
        sequences = []
        for x in loop.frontier():
            if x.shape[:1] == (count,) and _is_read_by_step(x, loop):
                step[x], small = self._one_step(x), self.compact(x)
                if len(small.shape) == x.ndim and small.shape[0] == count:
                    sequences.append(x)
                else:
                    self.tensors[step[x]] = small
        formal = [(self.tensors[step[x]], TYPES[x.dtype]) for x in (*loop.carries, *sequences)]
        stacks: list[Any] = [self.whole(x.reshape(count, *step[x].shape)) for x in sequences]
        if not stacks:
            # A Scan learns its number of steps from a sequence.
            stacks.append(np.zeros(count))
            formal.append((Tensor(self.new_name("step"), ()), TensorProto.FLOAT))

        for value in loop.body():
            pairs = zip(value.operands, stacked_operands(value), strict=True)
            step[value] = one_slice(value, tuple(step[x] if cut else x for x, cut in pairs))
        with self.subgraph(formal) as inner:
            body = inner.returning([step[x] for x in loop.following] * 2)
        states = len(loop.carries)
        operands = (*loop.initial, *stacks)
        names = self.ops(2 * states, "Scan", *operands, body=body, num_scan_inputs=len(stacks))
        return [
            self.bind(name, (count, *step[x].shape)).reshape(*x.shape)
            for name, x in zip(names[states:], loop.carries, strict=True)
        ]

    def _one_step(self, stack: Value) -> Value:
        return self.bind(self.new_name("step"), (1, *stack.shape[1:]), stack.dtype)


def _is_read_by_step(x: Value, loop: Loop) -> bool:
    return x in loop.following or any(
        operand is x and stacked
        for value in loop.body()
        for operand, stacked in zip(value.operands, stacked_operands(value), strict=True)
    )


def _is_bool(value: Value) -> bool:
    return value.dtype is DType.BOOL
