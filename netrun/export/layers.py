"""Translates a net, layer by layer, for one set of sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from netrun.cell import Cell, Shape
from netrun.compiler import DType, Value, full, to_float
from netrun.compiler.graph import simplify
from netrun.export import forks, recurrent  # noqa: F401 (they register rules)
from netrun.export.graph import Tensor
from netrun.export.rules import RULES, Use
from netrun.export.translator import Translator, Untranslatable
from netrun.layers.base import BaseLayer
from netrun.layers.compiled import CompiledLayer
from netrun.net import Net
from netrun.net.node import Node

FreeAxes = Mapping[str, tuple[int, str]]
"""For each input whose batch size is left open, that axis and the name of its size."""


@dataclass(frozen=True)
class Request:
    net: Net
    outputs: Sequence[str]
    carry_state: bool = False

    def nodes(self) -> list[Node]:
        """Return the layers that the outputs depend on."""
        wanted = {self.net.blobs[name].data_cell for name in self.outputs}
        live = []
        for node in reversed(self.net.assembly.nodes):
            if any(blob.data_cell in wanted for blob in node.tops):
                wanted.update(blob.data_cell for blob in node.bottoms)
                live.append(node)
        return live[::-1]

    @property
    def inputs(self) -> list[str]:
        return [name for x in self.nodes() if x.layer.type == "Input" for name in x.top_names]

    def output_name(self, blob: str) -> str:
        """In ONNX, a name cannot be both an input's and an output's."""
        return f"{blob}_out" if blob in self.net.inputs else blob


@dataclass
class Translation:
    request: Request
    free_axes: FreeAxes
    graph: Translator
    _held: dict[Cell, Tensor] = field(default_factory=dict)
    """The present contents of blobs and params."""

    def run(self) -> Translator:
        graph, blobs = self.graph, self.request.net.blobs
        for node in self.request.nodes():
            graph.scope = node.layer.name
            try:
                tops = self._inputs(node) if node.layer.type == "Input" else self._tops(node)
            except Untranslatable as reason:
                message = f"cannot be exported, because {reason}"
                help = "`--output-blob` can end the model before this layer"
                raise node.layer.error(message, "type", help=help) from None
            self._held.update(zip((blob.data_cell for blob in node.tops), tops, strict=False))
        results = {
            self.request.output_name(name): self._held[blobs[name].data_cell]
            for name in self.request.outputs
        }
        graph.outputs = results | graph.outputs
        for name, blob in blobs.items():
            if blob.data_cell in self._held:
                graph.labels.setdefault(self._held[blob.data_cell].name, name)
        return graph

    def _inputs(self, node: Node) -> list[Tensor]:
        for name, blob in zip(node.top_names, node.tops, strict=True):
            if not blob.count:
                help = "give it one with `--shape`, as in `--shape 1x3x224x224`"
                raise node.layer.error(f"has no shape for `{name}`", "input_param", help=help)
            shape = list(blob.shape)
            if name in self.free_axes:
                axis, symbol = self.free_axes[name]
                shape[axis] = self.graph.free_size(symbol, name, axis)
            self.graph.inputs[name] = tuple(shape)
        return [Tensor(name, self.graph.inputs[name]) for name in node.top_names]

    def _tops(self, node: Node) -> list[Tensor]:
        graph, layer = self.graph, node.layer
        bottoms = [self._held[blob.data_cell] for blob in node.bottoms]
        # A user may have given a built-in type's name to other maths.
        rule = RULES.get(layer.type) if type(layer).__module__.startswith("netrun.") else None
        if isinstance(layer, CompiledLayer):
            use = self._traced(layer, bottoms)
        elif rule is not None:
            use = Use(layer, [graph.bind(*bottom) for bottom in bottoms])
        elif layer.type == "DummyData" and _is_constant(node):
            return [self._stored(blob.data_cell, blob.shape) for blob in node.tops]
        else:
            raise Untranslatable("it runs as Python code")
        ruled = rule(graph, use) if rule else None
        results = [ruled] if isinstance(ruled, Value) else ruled or use.results
        for number, new in enumerate(results[len(results) - len(use.states) :]):
            if (name := state_name(layer, number)) in graph.inputs:
                graph.outputs[f"{name}.next"] = graph.whole(new)
        return [graph.whole(to_float(top)) for top in results[: len(node.tops)]]

    def _traced(self, layer: CompiledLayer, bottoms: Sequence[Tensor]) -> Use:
        traced, tensors = layer.trace([x.shape for x in bottoms]), self.graph.tensors
        tensors.update(zip(traced.bottoms, bottoms, strict=True))
        for weights, blob in zip(traced.weights, layer.blobs, strict=False):
            tensors[weights] = self._stored(blob.data_cell, weights.shape)
        for number, (state, cell) in enumerate(zip(traced.states, layer.states, strict=False)):
            tensors[state] = self._state(state_name(layer, number), state, cell)
        results = [*traced.tops, *(traced.updates.get(state, state) for state in traced.states)]
        simple = simplify(results)
        return Use(
            layer, traced.bottoms, traced.weights, traced.states, [simple[x] for x in results]
        )

    def _stored(self, cell: Cell, shape: Shape) -> Tensor:
        if cell not in self._held:
            self._held[cell] = Tensor(self.graph.constant(cell.read()), cell.shape)
        return self.graph.reshape(self._held[cell], shape)

    def _state(self, name: str, state: Value, cell: Cell) -> Tensor:
        if self.request.carry_state and state.dtype is DType.FLOAT:
            self.graph.inputs[name] = state.shape
            return Tensor(name, state.shape)
        if cell.shape == state.shape and np.any(cell.read()):
            return self._stored(cell, state.shape)
        return self.graph.compact(full(state.shape, 0, state.dtype))


def state_name(layer: BaseLayer, number: int) -> str:
    return f"{layer.name}.state{number}"


def _is_constant(node: Node) -> bool:
    fillers = node.layer.spec.dummy_data_param.data_filler
    return all(filler.type == "constant" for filler in fillers)
