"""An ONNX graph while it is being built, for one set of sizes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from netrun.compiler import Shape

OPSET = 17

Sampler = Callable[[int], int]
"""Gives the number that stands for a free size, from its place in their order of appearance."""


class Tensor(NamedTuple):
    name: str
    shape: Shape


class Graph:
    """Names are made by counting, so that a net gives the same nodes whatever its batch size.

    For that, a size that may follow the batch goes into a constant, and never into an attribute.
    """

    def __init__(self, sampler: Sampler) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self.inputs: dict[str, Shape] = {}
        self.outputs: dict[str, Tensor] = {}
        self.labels: dict[str, str] = {}
        """The names that tensors should have in the model, which are those of blobs."""
        self.samples: dict[str, int] = {}
        """For each size that only a run knows, the number that stands for it here."""
        self.origins: dict[str, tuple[str, int]] = {}
        """The tensor and the axis from which a run learns each of them."""
        self.scope = ""
        """The layer that new tensors are named after."""
        self._sampler, self._counter = sampler, itertools.count()
        self._before_reshape: dict[Tensor, Tensor] = {}

    def free_size(self, symbol: str, tensor: str, axis: int) -> int:
        """Return a number that stands for the size of this axis. Equal symbols are one size."""
        self.origins.setdefault(symbol, (tensor, axis))
        return self.samples.setdefault(symbol, self._sampler(len(self.samples)))

    def new_name(self, kind: str) -> str:
        return f"{self.scope}::{kind}_{next(self._counter)}"

    def constant(self, numbers: Any) -> str:
        name = self.new_name("constant")
        self.constants[name] = np.asarray(numbers)
        return name

    def name_of(self, operand: Any) -> str:
        """Take a tensor, its name ("" for one that is left out), or the numbers of a constant."""
        if isinstance(operand, Tensor):
            return operand.name
        return operand if isinstance(operand, str) else self.constant(operand)

    def ops(self, count: int, kind: str, *operands: Any, **attributes: Any) -> list[str]:
        """Add a node with `count` results, and return their names."""
        inputs = [self.name_of(operand) for operand in operands]
        outputs = [self.new_name(kind) for _ in range(count)]
        self.nodes.append(helper.make_node(kind, inputs, outputs, outputs[0], **attributes))
        return outputs

    def op(self, kind: str, *operands: Any, **attributes: Any) -> str:
        return self.ops(1, kind, *operands, **attributes)[0]

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        original = self._before_reshape.get(x, x)
        if shape in (x.shape, original.shape):
            return x if shape == x.shape else original
        zeros = {"allowzero": 1} if 0 in shape else {}
        result = Tensor(self.op("Reshape", original, np.array(shape, np.int64), **zeros), shape)
        self._before_reshape[result] = original
        return result

    @contextmanager
    def subgraph(self, inputs: Sequence[tuple[Tensor, int]] = ()) -> Iterator[Subgraph]:
        """Gather the nodes that the block adds into a branch or a loop's body."""
        outer, self.nodes = self.nodes, []
        yield Subgraph(self, inputs)
        self.nodes = outer


class Subgraph(NamedTuple):
    graph: Graph
    inputs: Sequence[tuple[Tensor, int]]
    """Each with its ONNX type."""

    def returning(self, results: Sequence[Any]) -> GraphProto:
        # A result must be made inside, and be no other result.
        names = [self.graph.op("Identity", result) for result in results]
        declare = helper.make_tensor_value_info
        return helper.make_graph(
            needed(self.graph.nodes, names),
            self.graph.new_name("graph"),
            [declare(x.name, kind, [None] * len(x.shape)) for x, kind in self.inputs],
            [declare(name, TensorProto.FLOAT, None) for name in names],
        )


def with_inner_nodes(*nodes: NodeProto) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from with_inner_nodes(*attribute.g.node)


def names_read(node: NodeProto) -> list[str]:
    return [name for inner in with_inner_nodes(node) for name in inner.input]


def needed(nodes: Sequence[NodeProto], results: Sequence[str]) -> list[NodeProto]:
    """Return the nodes that the results depend on, each after those that it reads."""
    makers = {name: number for number, node in enumerate(nodes) for name in node.output}
    order: dict[int, NodeProto] = {}
    stack = [makers[name] for name in reversed(results) if name in makers]
    while stack:
        node = nodes[stack[-1]]
        sources = (makers[name] for name in reversed(names_read(node)) if name in makers)
        if waiting := [number for number in sources if number not in order]:
            stack += waiting
        else:
            order[stack.pop()] = node
    return list(order.values())
