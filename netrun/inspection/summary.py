"""A net's shapes, params, arithmetic and memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from netrun.cell import Cell, Shape
from netrun.compiler import Value
from netrun.compiler.affine import axes_in, positions
from netrun.compiler.graph import simplify, walk
from netrun.compiler.primitives import Contract, Map, Max, Scatter, Sum
from netrun.inspection.nets import assemble
from netrun.layers.compiled import CompiledLayer
from netrun.net.node import Node
from netrun.proto.caffe_pb2 import Phase
from netrun.solver.recipe import NetRecipe

_FLOAT_BYTES = 4


@dataclass
class LayerSummary:
    name: str
    type: str
    tops: dict[str, Shape]
    params: int
    """Shared params count where they first appear."""
    multiply_adds: int
    flops: int
    blob_bytes: int
    """The size of its tops, unless it works in place."""


@dataclass
class Summary:
    """The figures are for one forward pass on one batch."""

    name: str
    phase: str
    layers: list[LayerSummary]
    params: int
    learned_params: int
    multiply_adds: int
    flops: int
    param_bytes: int
    blob_bytes: int


def summarize(net: NetRecipe, shapes: Sequence[Shape] = ()) -> Summary:
    """Count without running anything. `shapes` replace those of the first inputs."""
    assembly = assemble(net, shapes)
    counted: set[Cell] = set()

    def new_elements(cells: Sequence[Cell]) -> int:
        new = set(cells) - counted
        counted.update(new)
        return sum(math.prod(cell.shape) for cell in new)

    written = {layer.name for layer in net.spec.layer}
    layers = [
        LayerSummary(
            node.layer.name,
            node.layer.type,
            {name: top.shape for name, top in zip(node.top_names, node.tops, strict=True)},
            new_elements([blob.data_cell for blob in node.layer.blobs]),
            *_arithmetic(node),
            _FLOAT_BYTES
            * new_elements([top.data_cell.shown or top.data_cell for top in node.tops]),
        )
        for node in assembly.nodes
        if node.layer.type != "Split" or node.layer.name in written
    ]
    params = sum(layer.params for layer in layers)
    return Summary(
        assembly.name,
        Phase.Name(net.state.phase),
        layers,
        params,
        sum(param.blob.count for param in assembly.params if param.spec.lr_mult),
        sum(layer.multiply_adds for layer in layers),
        sum(layer.flops for layer in layers),
        _FLOAT_BYTES * params,
        sum(layer.blob_bytes for layer in layers),
    )


def _arithmetic(node: Node) -> tuple[int, int]:
    """Return the multiply-adds and all operations of the primitives that make a layer's tops."""
    if not isinstance(node.layer, CompiledLayer):
        return 0, 0
    tops = node.layer.trace([blob.shape for blob in node.bottoms]).tops[: len(node.tops)]
    simple = simplify(tops)
    values = walk(simple[top] for top in tops)
    products = sum(map(_products, values))
    return products, 2 * products + sum(map(_other_operations, values))


def _products(value: Value) -> int:
    op = value.primitive
    if not isinstance(op, Contract):
        return 0
    return positions(axes_in(op.left, op.right, op.out))


def _other_operations(value: Value) -> int:
    if isinstance(value.primitive, Map):
        return value.size
    return value.operands[0].size if isinstance(value.primitive, Sum | Max | Scatter) else 0
