"""Layers that state their forward pass in primitives. Shapes, gradients and code all follow."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from netrun import seeds
from netrun.blob import Blob, describe_shape, shape_problem
from netrun.cell import Cell, Shape
from netrun.compiler import DType, Value, broadcast, uniform
from netrun.compiler.graph import substitute
from netrun.compiler.value import placeholder
from netrun.data.settings import reported_at
from netrun.errors import NetrunError
from netrun.formats.diagnostics import Place
from netrun.formats.weights import StoredBlob, array_from_blob
from netrun.layers.base import BaseLayer
from netrun.layers.fillers import Filler
from netrun.proto import caffe_pb2

# Odd, so that a key repeats only after 2^32 passes.
_KEY_STEP = 0x61C88647


@dataclass(frozen=True)
class Check:
    """A condition on data. Where `failed` holds, `explain(culprit there)` is the error."""

    failed: Value
    culprit: Value
    explain: Callable[[float], NetrunError]

    def substituted(self, replacements: Mapping[Value, Value]) -> Check:
        failed, culprit = substitute([self.failed, self.culprit], replacements)
        return Check(failed, culprit, self.explain)


@dataclass
class LayerGraph:
    """A layer's forward pass for one set of bottom shapes, written on placeholders."""

    bottoms: list[Value]
    weights: list[Value] = field(default_factory=list)
    states: list[Value] = field(default_factory=list)
    tops: list[Value] = field(default_factory=list)
    updates: dict[Value, Value] = field(default_factory=dict)
    kept: list[Value] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)


class CompiledLayer(BaseLayer):
    """`forward` runs on symbols, once for each set of shapes. It must not depend on data."""

    forward: Callable[..., Value | Sequence[Value]]
    """Takes a Value for each bottom and returns one for each top. Spare ones are ignored."""

    def __init__(self, spec: caffe_pb2.LayerParameter, place: Place) -> None:
        super().__init__(spec, place)
        self.states: list[Cell] = []
        self._graph = LayerGraph([])
        self._traced_for: object = None

    def trace(self, shapes: Sequence[Shape]) -> LayerGraph:
        """Return the forward pass for bottoms of these shapes."""
        if self._traced_for != (tuple(shapes), [blob.shape for blob in self.blobs]):
            self._traced_for = None
            bottoms = list(map(placeholder, self.spec.bottom, shapes))
            self._graph = LayerGraph(bottoms)
            tops = self.forward(*bottoms)
            self._graph.tops = [tops] if isinstance(tops, Value) else list(tops)
            self._traced_for = (tuple(shapes), [blob.shape for blob in self.blobs])
        return self._graph

    def progress(self) -> Mapping[str, Any]:
        return {f"state{number}": cell.read() for number, cell in enumerate(self.states)}

    def resume(self, progress: Mapping[str, Any]) -> None:
        for number, cell in enumerate(self.states):
            array = progress[f"state{number}"]
            cell.resize(array.shape)
            cell.overwrite()[...] = array

    def weights(
        self,
        shape: Shape,
        filler: caffe_pb2.FillerParameter | None = None,
        *at: str | int,
        learned: bool = True,
    ) -> Value:
        """Return the layer's next param, which starts as `filler` (the field `at`) says, or as 0.

        A param that is not `learned` is saved and loaded, but changed only by `update`.
        """
        number = len(self._graph.weights)
        if number == len(self.blobs):
            self.blobs.append(self._new_blob(number, shape, filler, at))
            if not learned:
                self.statistics.add(number)
        elif self.blobs[number].shape != shape:
            raise self.error(
                f"needs weights of shape {describe_shape(shape)} for its present input, "
                f"but has {describe_shape(self.blobs[number].shape)}",
                "bottom",
                0,
                help="a reshape may change the batch size, but no size that the weights depend on",
            )
        self._graph.weights.append(placeholder(f"{self.name}[{number}]", shape))
        return self._graph.weights[-1]

    def adopt(self, blob: Blob, *, learned: bool = True) -> Value:
        """Return the layer's next param, which starts as `blob`, the param of an inner layer."""
        number = len(self._graph.weights)
        is_new = number == len(self.blobs) and number >= len(self.spec.blobs)
        value = self.weights(blob.shape, learned=learned)
        if is_new:
            self.blobs[number] = blob
        return value

    def state(
        self, shape: Shape, dtype: DType = DType.FLOAT, start: Callable[[], ArrayLike] | None = None
    ) -> Value:
        """Return a value that is no param, and is carried from pass to pass until an `update`.

        It starts as 0, or as what `start` returns on its only call.
        """
        number = len(self._graph.states)
        if number == len(self.states):
            cell = Cell(shape, "internal", dtype.value)
            if start is not None:
                cell.overwrite()[...] = start()
            self.states.append(cell)
        self._graph.states.append(placeholder(f"{self.name}.state[{number}]", shape, dtype))
        return self._graph.states[-1]

    def update(self, old: Value, new: Value) -> None:
        """Make `new` what the next pass sees in place of a state or param."""
        self._graph.updates[old] = broadcast(new, old.shape)

    def keep(self, value: Value) -> Value:
        """Mark a value that the gradient reads as cheaper to store than to compute again.

        This matters only where `forward` and `backward` are separate calls.
        """
        if value.dtype is DType.BOOL:
            raise TypeError("a condition cannot be kept: keep the numbers that it compares")
        self._graph.kept.append(value)
        return value

    def uniform(self, shape: Shape) -> Value:
        """Return random numbers in [0, 1) that are new in each forward pass."""
        key = self.state((), DType.INT, start=lambda: seeds.new_generator().integers(2**31))
        self.update(key, key + _KEY_STEP)
        return uniform(shape, key)

    def require(self, holds: Value, of: Value, otherwise: Callable[[float], NetrunError]) -> None:
        """Stop the pass, before anything is learned, unless `holds` for every element of `of`."""
        if holds.size:
            self._graph.checks.append(Check(~holds, broadcast(of, holds.shape), otherwise))

    def _new_blob(
        self,
        number: int,
        shape: Shape,
        filler: caffe_pb2.FillerParameter | None,
        at: Sequence[str | int],
    ) -> Blob:
        if (problem := shape_problem(shape)) is not None:
            raise self.error(f"cannot have its weights: {problem}")
        blob = Blob(shape, "weights")
        if number < len(self.spec.blobs):
            blob.data_cell.overwrite()[...] = self._inline_weights(number, shape)
        elif filler is not None:
            # Owed, not filled: most nets load their weights and never need the random ones.
            blob.data_cell.owe(Filler(self, filler, shape, at))
        return blob

    def _inline_weights(self, number: int, shape: Shape) -> np.ndarray:
        message = self.spec.blobs[number]
        with reported_at(self.place.at("blobs", number)):
            stored = StoredBlob(array_from_blob(message), legacy=not message.HasField("shape"))
        if not stored.fits(shape):
            raise self.error(f"needs weights of shape {describe_shape(shape)}", "blobs", number)
        return stored.array.reshape(shape)
