"""Derives a deploy net from a training net: Inputs for its data, predictions for its losses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from netrun.formats.diagnostics import Place, Steps
from netrun.layers.inputs import FeedLayer
from netrun.layers.registry import layer_class
from netrun.net.wiring import is_active
from netrun.proto.caffe_pb2 import TEST, LayerParameter, NetParameter, NetState
from netrun.solver.recipe import NetRecipe

# For each judge of scores, the layer that makes probabilities of them, and the block with its axis.
_LAST_STEP = {
    "SoftmaxWithLoss": ("Softmax", "softmax_param"),
    "InfogainLoss": ("Softmax", "infogain_loss_param"),
    "Accuracy": ("Softmax", "accuracy_param"),
    "SigmoidCrossEntropyLoss": ("Sigmoid", "softmax_param"),
}
_METRICS = ("Accuracy", "SequenceAccuracy")
_SYMMETRIC_LOSSES = ("EuclideanLoss", "SmoothL1Loss")
_SINKS = ("Silence", "HDF5Output")


class Placed(NamedTuple):
    """A private copy of a layer, and where the user wrote it."""

    spec: LayerParameter
    place: Place


def active_layers(net: NetRecipe) -> list[Placed]:
    """Return the layers that run in the net's state, without the rules that chose them."""
    layers = []
    for number, original in enumerate(net.spec.layer):
        place = net.place.at("layer", number)
        if is_active(original, place, net.state):
            spec = LayerParameter()
            spec.CopyFrom(original)
            del spec.include[:], spec.exclude[:]
            layers.append(Placed(spec, place))
    return layers


def data_layers(layers: Sequence[Placed]) -> list[Placed]:
    """Return the layers that bring in data. DummyData counts only where nothing else does."""
    sources = [layer for layer in layers if not layer.spec.bottom]
    real = [
        layer
        for layer in sources
        if layer.spec.type in ("Input", "MemoryData", "Python")
        or issubclass(layer_class(*layer), FeedLayer)
    ]
    return real or [layer for layer in sources if layer.spec.type == "DummyData"]


def without_training(layers: Sequence[Placed]) -> list[Placed]:
    """Return the layers that predictions need. Data layers are left for the caller to replace."""
    if not any(map(_is_judge, layers)):
        return list(layers)
    wanted = _unread_results(layers)
    names = {name for layer in layers for name in (layer.spec.name, *layer.spec.top)}
    judges, kept = _main_judges(layers), []
    for layer in reversed(layers):
        spec = layer.spec
        if layer in judges:
            scores = _predictions(spec, layers)
            wanted.update(scores)
            if step := _last_step(spec, scores[0], layers, names):
                kept.append(Placed(step, layer.place))
        elif spec.type == "Silence":
            kept.append(layer)
        elif not _is_judge(layer) and wanted.intersection(spec.top):
            wanted.update(spec.bottom)
            del spec.loss_weight[:], spec.propagate_down[:]
            if spec.type == "BatchNorm" and spec.HasField("batch_norm_param"):
                # A prediction must not depend on what else is in its batch.
                spec.batch_norm_param.ClearField("use_global_stats")
            kept.append(layer)
    return _without_idle_silences(kept[::-1], wanted)


def as_net(layers: Sequence[Placed], name: str = "") -> NetRecipe:
    """Join layers into a net whose errors still point into the user's text."""
    spec = NetParameter(name=name or None, layer=[layer.spec for layer in layers])
    first = layers[0].place
    root = Place(first.source, first.steps[:-2], first.origins)
    moves = {x.place.steps: (*root.steps, "layer", number) for number, x in enumerate(layers)}
    origins: dict[Steps, Steps] = {new: old for old, new in moves.items()}
    depth = len(root.steps) + 2
    for steps, text in (root.origins or {}).items():
        if steps[:depth] in moves:
            origins[moves[steps[:depth]] + steps[depth:]] = text
    return NetRecipe(spec, Place(root.source, root.steps, origins), NetState(phase=TEST))


def _is_judge(layer: Placed) -> bool:
    """Whether the layer compares predictions with the truth."""
    spec = layer.spec
    is_own_loss = spec.type == "Python" and any(spec.loss_weight)
    return bool(spec.bottom) and (
        spec.type in _METRICS or is_own_loss or layer_class(*layer).is_loss
    )


def _main_judges(layers: Sequence[Placed]) -> list[Placed]:
    """Of those that hold predictions against one truth, take the last of the heaviest.

    That drops side heads such as GoogLeNet's, and keeps each task of a net that has several.
    """

    def weight(layer: Placed) -> float:
        return max(layer.spec.loss_weight, default=layer.spec.type not in _METRICS)

    by_truth = {}
    for layer in sorted(filter(_is_judge, layers), key=weight):
        scores = _predictions(layer.spec, layers)
        by_truth[next((name for name in layer.spec.bottom if name not in scores), None)] = layer
    return list(by_truth.values())


def _predictions(judge: LayerParameter, layers: Sequence[Placed]) -> list[str]:
    if judge.type == "ContrastiveLoss":
        return judge.bottom[:2]
    if judge.type in _SYMMETRIC_LOSSES:
        depths: dict[str, int] = {}
        for spec, _ in layers:
            depth = 1 + max((depths.get(name, 0) for name in spec.bottom), default=0)
            depths.update(dict.fromkeys(spec.top, depth))
        return [max(judge.bottom[:2], key=lambda name: depths.get(name, 0))]
    return judge.bottom[:1]


def _unread_results(layers: Sequence[Placed]) -> set[str]:
    """Name the net's outputs, except those that come from labels or from a loss."""
    tainted = {name for source in data_layers(layers) for name in source.spec.top[1:]}
    unread: set[str] = set()
    for layer in layers:
        spec = layer.spec
        unread.difference_update(spec.bottom)
        if _is_judge(layer) or any(spec.loss_weight) or tainted.intersection(spec.bottom):
            tainted.update(spec.top)
        elif spec.bottom and spec.type not in _SINKS:
            unread.update(spec.top)
    return unread - tainted


def _last_step(
    loss: LayerParameter, scores: str, layers: Sequence[Placed], names: set[str]
) -> LayerParameter | None:
    """Return the layer that turns a loss's scores into probabilities, unless the net has it."""
    if loss.type not in _LAST_STEP:
        return None
    kind, block = _LAST_STEP[loss.type]
    outputs = _unread_results(layers)
    for spec in (spec for spec, _ in layers if spec.type == kind):
        if scores in spec.top or (scores in spec.bottom and outputs.issuperset(spec.top)):
            return None
    name = "prob"
    while name in names:
        name = f"{scores}_{name}"
    names.add(name)
    step = LayerParameter(name=name, type=kind, bottom=[scores], top=[name])
    if (axis := getattr(loss, block).axis) != step.softmax_param.axis:
        step.softmax_param.axis = axis
    return step


def _without_idle_silences(layers: list[Placed], wanted: set[str]) -> list[Placed]:
    """Have a Silence keep only the spare tops of layers that still run from becoming outputs."""
    spare = {name for spec, _ in layers if spec.bottom for name in spec.top} - wanted
    for spec, _ in layers:
        if spec.type == "Silence":
            spec.bottom[:] = [name for name in spec.bottom if name in spare]
    return [layer for layer in layers if layer.spec.bottom or layer.spec.top]
