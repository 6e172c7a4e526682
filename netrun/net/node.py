"""A layer with its blobs, and what it contributes to a forward or a backward pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from netrun.blob import Blob, describe_shape, shape_problem
from netrun.cell import Cell, Shape
from netrun.compiler import Value
from netrun.compiler.gradient import gradients
from netrun.compiler.graph import substitute
from netrun.compiler.value import is_constant, placeholder
from netrun.layers.base import BaseLayer, HostLayer
from netrun.layers.compiled import CompiledLayer, LayerGraph
from netrun.net.pipeline import Step, Traced
from netrun.net.tracer import Tracer


@dataclass(eq=False)
class Node:
    layer: BaseLayer
    bottoms: list[Blob]
    tops: list[Blob]
    top_names: list[str]
    loss_weights: list[float]
    runs_backward: bool = False
    propagate_down: list[bool] = field(default_factory=list)
    """For each bottom, whether it gets a gradient."""
    learns: list[bool] = field(default_factory=list)
    """For each param, whether it gets a gradient."""
    changed_later: set[Cell] = field(default_factory=set)
    """The data of those bottoms and tops that a later layer changes in place."""
    has_loaded_weights: bool = False
    _saved: dict[Cell, Cell] = field(default_factory=dict)
    """Where `forward` leaves those of its inputs that are changed before `backward` reads them."""
    _kept: dict[int, Cell] = field(default_factory=dict)
    """Where it leaves the values that the layer asks to keep, by their number."""

    @property
    def in_place(self) -> set[Cell]:
        """The data of the bottoms that this layer changes."""
        written = set() if self.layer.shares_data else {blob.data_cell for blob in self.tops}
        return written.intersection(blob.data_cell for blob in self.bottoms)

    def reshape(self) -> None:
        """Give the tops the shapes that follow from those of the bottoms."""
        if isinstance(self.layer, HostLayer):
            self.layer.reshape(self.bottoms, self.tops)
        elif isinstance(self.layer, CompiledLayer):
            graph = self._trace(self.layer, [blob.shape for blob in self.bottoms])
            for blob, top in zip(self.tops, graph.tops, strict=False):
                blob.data_cell.resize(top.shape)

    def forward_steps(self) -> Iterator[Step]:
        if isinstance(self.layer, CompiledLayer):
            yield Traced(self._trace_forward)
        elif isinstance(self.layer, HostLayer) and self.layer.overrides("reshape", "forward"):
            # Otherwise the first pass would owe each bottom, and compile a replay to pay it.
            for blob in self.bottoms:
                blob.data_cell.need()
            yield self._call_forward

    def backward_steps(self) -> Iterator[Step]:
        layer = self.layer
        if self.runs_backward and isinstance(layer, CompiledLayer):
            yield Traced(self._trace_backward)
        elif self.runs_backward and isinstance(layer, HostLayer) and layer.overrides("backward"):
            yield lambda: layer.backward(self.tops, self.propagate_down, self.bottoms)

    def _call_forward(self) -> None:
        assert isinstance(self.layer, HostLayer)
        self.layer.reshape(self.bottoms, self.tops)
        self.layer.forward(self.bottoms, self.tops)

    def _trace(self, layer: CompiledLayer, shapes: Sequence[Shape]) -> LayerGraph:
        graph, in_place = layer.trace(shapes), self.in_place
        if len(graph.tops) < len(self.tops):
            raise layer.error(f"computes only {len(graph.tops)} tops", "top", len(graph.tops))
        for n, (blob, top) in enumerate(zip(self.tops, graph.tops, strict=False)):
            if (problem := shape_problem(top.shape)) is not None:
                raise layer.error(f"cannot make its top: {problem}", "top", n)
            if blob.data_cell in in_place and top.shape != shapes[n]:
                raise layer.error(
                    "cannot work in place, because it changes the shape from "
                    f"{describe_shape(shapes[n])} to {describe_shape(top.shape)}",
                    "top",
                    n,
                    help="give the top a name of its own",
                )
        for cell, state in zip(layer.states, graph.states, strict=False):
            cell.restart(state.shape)
        return graph

    def _trace_forward(self, tracer: Tracer) -> None:
        layer = self.layer
        assert isinstance(layer, CompiledLayer)
        graph = self._trace(layer, [blob.shape for blob in self.bottoms])
        cells = self._input_cells(layer, graph)
        tracer.carried.update((cells[state], state.shape) for state in graph.states)
        given = {symbol: tracer.read(cell).reshape(*symbol.shape) for symbol, cell in cells.items()}
        results = {
            **{blob.data_cell: top for blob, top in zip(self.tops, graph.tops, strict=False)},
            **{cells[old]: new.reshape(*cells[old].shape) for old, new in graph.updates.items()},
        }
        for number, value in enumerate(graph.kept):
            results[self._kept_cell(number, value)] = value
        for symbol, cell in cells.items():
            if (saved := self._as_seen(layer, cell)) is not cell:
                tracer.write(saved, given[symbol])
        for cell, value in zip(results, substitute(list(results.values()), given), strict=True):
            tracer.write(cell, value)
        tracer.checks += [check.substituted(given) for check in graph.checks]

    def _trace_backward(self, tracer: Tracer) -> None:
        """Overwrite the diffs of the bottoms and add to those of the params, as Caffe does.

        Whatever the gradient needs from inside the forward pass is stated again here. In a pass
        that runs both, the two statements merge.
        """
        layer = self.layer
        assert isinstance(layer, CompiledLayer)
        seen = [self._as_seen(layer, blob.data_cell) for blob in self.bottoms]
        graph = self._trace(layer, [cell.shape for cell in seen])
        given = {
            symbol: tracer.read(self._as_seen(layer, cell)).reshape(*symbol.shape)
            for symbol, cell in self._input_cells(layer, graph).items()
        }
        for number, value in enumerate(graph.kept):
            if (cell := self._kept_cell(number, value)).shape == value.shape:
                given.setdefault(value, tracer.read(cell))
        seeds = []
        for blob, top in zip(self.tops, graph.tops, strict=False):
            if blob.shape != top.shape:
                raise layer.error("cannot run backward after a reshape", help="run forward first")
            seeds.append((top, placeholder("diff", top.shape)))
            given[seeds[-1][1]] = tracer.read(blob.diff_cell)
            if blob.data_cell not in self.changed_later:
                given.setdefault(top, tracer.read(blob.data_cell))

        bottoms = [n for n, wanted in enumerate(self.propagate_down) if wanted]
        params = [n for n, wanted in enumerate(self.learns) if wanted]
        sources = [graph.bottoms[n] for n in bottoms] + [graph.weights[n] for n in params]
        formulas = gradients(seeds, sources)
        diffs = substitute(formulas, given)
        for n, formula, diff in zip(bottoms, formulas, diffs, strict=False):
            # A bottom that has no gradient, such as a label, keeps its diff.
            if not is_constant(formula, 0) or self.bottoms[n] in self.tops:
                tracer.write(self.bottoms[n].diff_cell, diff)
        for n, diff in zip(params, diffs[len(bottoms) :], strict=True):
            cell = layer.blobs[n].diff_cell
            tracer.write(cell, tracer.read(cell) + diff.reshape(*cell.shape))

    def _kept_cell(self, number: int, value: Value) -> Cell:
        return self._kept.setdefault(number, Cell(value.shape, "internal", value.dtype.value))

    def _as_seen(self, layer: CompiledLayer, cell: Cell) -> Cell:
        """Return the cell in which `backward` finds what `forward` read from this one."""
        if cell in self.changed_later or cell in self.in_place or cell in layer.states:
            return self._saved.setdefault(cell, Cell(cell.shape, "internal", cell.dtype))
        return cell

    def _input_cells(self, layer: CompiledLayer, graph: LayerGraph) -> dict[Value, Cell]:
        cells = [blob.data_cell for blob in (*self.bottoms, *layer.blobs)] + layer.states
        return dict(zip(graph.bottoms + graph.weights + graph.states, cells, strict=False))
