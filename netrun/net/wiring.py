"""From a NetParameter to the list of layers that runs: phases and stages, names, Splits."""

from __future__ import annotations

import copy
from collections import Counter
from dataclasses import dataclass

from netrun.errors import NetrunError, did_you_mean
from netrun.formats.diagnostics import Place
from netrun.formats.forks import refuse_unsupported_values
from netrun.formats.legacy import upgrade_net
from netrun.layers.base import BaseLayer
from netrun.layers.registry import check_counts, layer_class, refuse_unknown_types
from netrun.proto import caffe_pb2

Top = tuple[int, int]
"""A top, as (number of its layer, number among that layer's tops)."""


@dataclass
class Entry:
    """A layer to build. `spec` is a private copy."""

    spec: caffe_pb2.LayerParameter
    place: Place
    kind: type[BaseLayer]
    in_place: list[bool]
    """For each top, whether it was named like the bottom of the same number."""
    loss_weights: list[float]

    @staticmethod
    def of(spec: caffe_pb2.LayerParameter, place: Place) -> Entry:
        kind = layer_class(spec, place)
        in_place = [spec.bottom[n : n + 1] == [top] for n, top in enumerate(spec.top)]
        weights = list(spec.loss_weight) or [float(kind.is_loss), *[0.0] * len(spec.top)]
        return Entry(spec, place, kind, in_place, weights[: max(len(spec.top), kind.is_loss)])

    def error(self, message: str, *at: str | int, **notes: str | None) -> NetrunError:
        return self.place.at(*at).error(f"layer `{self.spec.name}` {message}", **notes)


def wire(net: caffe_pb2.NetParameter, place: Place, state: caffe_pb2.NetState) -> list[Entry]:
    """Return the layers that are active in `state`, checked, with Splits where blobs fan out."""
    if net.input and not (net.input_shape or net.input_dim):
        raise place.at("input", 0).error(
            "the net's inputs have no shapes",
            help="give each `input` one `input_shape`, or else four `input_dim`",
        )
    net, place = upgrade_net(net, place)
    layers = [(spec, place.at("layer", number)) for number, spec in enumerate(net.layer)]
    active = [layer for layer in layers if is_active(*layer, state)]
    refuse_unknown_types(active)
    entries = [Entry.of(copy.deepcopy(spec), at) for spec, at in active]
    if not entries:
        phase = caffe_pb2.Phase.Name(state.phase)
        raise place.error(f"the net has no layers{f' in the {phase} phase' * bool(net.layer)}")
    for entry in entries:
        check_counts(entry.spec, entry.place, entry.kind)
        refuse_unsupported_values(entry.spec, entry.place)
    entries = _insert_splits(entries, _find_producers(entries, net, state))
    for entry in entries:
        if not entry.spec.HasField("phase"):
            entry.spec.phase = state.phase
    return entries


def is_active(spec: caffe_pb2.LayerParameter, place: Place, state: caffe_pb2.NetState) -> bool:
    if spec.include and spec.exclude:
        raise place.at("exclude", 0).error(f"layer `{spec.name}` has both `include` and `exclude`")
    if spec.include:
        return any(_holds(rule, state) for rule in spec.include)
    return not any(_holds(rule, state) for rule in spec.exclude)


def _holds(rule: caffe_pb2.NetStateRule, state: caffe_pb2.NetState) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and set(rule.stage) <= set(state.stage)
        and set(rule.not_stage).isdisjoint(state.stage)
    )


def _find_producers(
    entries: list[Entry], net: caffe_pb2.NetParameter, state: caffe_pb2.NetState
) -> list[list[Top]]:
    """Return, for each bottom of each layer, the top that it reads."""
    latest: dict[str, Top] = {}
    producers = []
    for number, entry in enumerate(entries):
        for n, name in enumerate(entry.spec.bottom):
            if name not in latest:
                raise entry.error(
                    f"reads unknown blob `{name}`",
                    "bottom",
                    n,
                    label="no earlier layer has this top",
                    help=_why_unknown(name, entries[number + 1 :], net, state)
                    or did_you_mean(name, latest),
                )
        producers.append([latest[name] for name in entry.spec.bottom])
        for n, name in enumerate(entry.spec.top):
            if name in latest and not entry.in_place[n]:
                raise entry.error(
                    f"makes a second blob named `{name}`",
                    "top",
                    n,
                    label=f"already a top of layer `{entries[latest[name][0]].spec.name}`",
                    help="rename it. A layer works in place if a top is named like its bottom",
                )
            latest[name] = (number, n)
    return producers


def _why_unknown(
    name: str, later: list[Entry], net: caffe_pb2.NetParameter, state: caffe_pb2.NetState
) -> str | None:
    for entry in later:
        if name in entry.spec.top and name not in entry.spec.bottom:
            return f"layer `{entry.spec.name}` makes it later; layers run in the file's order"
    for spec in net.layer:
        if name in spec.top and name not in spec.bottom:
            phase = caffe_pb2.Phase.Name(state.phase)
            return f"layer `{spec.name}` makes it, but its rules leave it out of this {phase} net"
    return None


def _insert_splits(entries: list[Entry], producers: list[list[Top]]) -> list[Entry]:
    """Give each use of a top its own blob, named as in Caffe. A loss weight counts as a use."""
    readers = Counter(top for tops in producers for top in tops)
    branches: dict[Top, list[str]] = {}
    wired = []
    for number, entry in enumerate(entries):
        for n, top in enumerate(producers[number]):
            if top in branches:
                entry.spec.bottom[n] = branches[top].pop(0)
        wired.append(entry)
        for n, blob in enumerate(entry.spec.top):
            weight = entry.loss_weights[n]
            uses = readers[number, n] + bool(weight)
            if uses < 2:
                continue
            name = f"{blob}_{entry.spec.name}_{n}_split"
            tops = [f"{name}_{use}" for use in range(uses)]
            split = caffe_pb2.LayerParameter(name=name, type="Split", bottom=[blob], top=tops)
            if weight:
                split.loss_weight[:] = [weight, *[0] * (uses - 1)]
                entry.loss_weights[n] = 0
                entry.spec.loss_weight[:] = entry.loss_weights
            branches[number, n] = tops[bool(weight) :]
            wired.append(Entry.of(split, entry.place.at("top", n)))
    return wired
