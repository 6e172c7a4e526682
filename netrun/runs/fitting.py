"""What fitting a net's input and fitting its classes both need."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from netrun.data.sets.base import DataSet, Shape
from netrun.formats.stored import Weights
from netrun.logs import NOTICE, log
from netrun.proto.caffe_pb2 import DataParameter, LayerParameter, NetParameter
from netrun.solver.recipe import Recipe


class Head(NamedTuple):
    """A loss on the labels, and the last layer before it that has a `num_output`."""

    net: NetParameter
    loss: LayerParameter
    layer: LayerParameter | None


@dataclass
class Fitting:
    recipe: Recipe
    data: DataSet
    path: Path
    weights: Weights
    """What training starts from, or what is scored."""
    scoring: bool

    @property
    def data_layers(self) -> list[LayerParameter]:
        return auto_layers(self.recipe.specs)

    @property
    def heads(self) -> list[Head]:
        return [head for spec in self.recipe.specs for head in _heads(spec)]

    def stored_shape(self, layer: LayerParameter) -> Shape:
        """Return the shape of a layer's first param in the weights, or () if they lack it."""
        blob = next(iter(self.weights.get(layer.name, [])), None)
        return () if blob is None else blob.shape

    def say(self, message: str) -> None:
        log.log(NOTICE, "%s", message)


def auto_layers(nets: Iterable[NetParameter]) -> list[LayerParameter]:
    layers = (layer for net in nets for layer in net.layer if layer.type == "Data")
    return [layer for layer in layers if layer.data_param.backend == DataParameter.AUTO]


def sized_block(layer: LayerParameter) -> Any:
    """Return the layer's block that has a `num_output`, if any."""
    return next((block for _, block in layer.ListFields() if hasattr(block, "num_output")), None)


def _heads(net: NetParameter) -> Iterator[Head]:
    labels = {top for layer in auto_layers([net]) for top in layer.top[1:]}
    makers: dict[str, LayerParameter | None] = {}
    for layer in net.layer:
        if layer.type.endswith("Loss") and labels.intersection(layer.bottom[1:2]):
            yield Head(net, layer, makers.get(layer.bottom[0]))
        elif layer.bottom and labels.issuperset(layer.bottom):
            labels.update(layer.top)
        passes_on = makers.get(layer.bottom[0]) if len(layer.bottom) == 1 else None
        makers |= dict.fromkeys(layer.top, passes_on if sized_block(layer) is None else layer)
