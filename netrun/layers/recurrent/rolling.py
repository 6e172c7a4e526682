"""Finds the steps of an unrolled net again, so that one of them can stand for all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from netrun.proto import caffe_pb2


class Top(NamedTuple):
    layer: int
    number: int


class Source(NamedTuple):
    """Where a bottom of a step comes from, in terms that are the same for every step."""

    kind: Literal["same step", "step before", "time slice", "outside"]
    top: Top
    """For the first two kinds, its layer counts from the start of the step."""


@dataclass(frozen=True)
class Steps:
    """Layers `start` to `end` of a net, which repeat every `period`."""

    start: int
    period: int
    end: int
    sources: list[list[Source]]
    """For each bottom of each layer of a step."""
    initial: dict[Top, Top]
    """For each top that a step leaves to the next, what the first step reads in its place."""


def is_time_slice(layer: caffe_pb2.LayerParameter, count: int) -> bool:
    """Whether the layer cuts its bottom's first axis into `count` equal pieces."""
    param = layer.slice_param
    on_first_axis = param.slice_dim == 0 if param.HasField("slice_dim") else param.axis == 0
    return (
        layer.type == "Slice"
        and len(layer.top) == count
        and on_first_axis
        and not param.slice_point
    )


def find_steps(
    layers: Sequence[caffe_pb2.LayerParameter], producers: Sequence[Sequence[Top]], count: int
) -> Steps | None:
    """Return the longest run of `count` steps that differ in nothing but their names, if any."""
    slices = {number for number, layer in enumerate(layers) if is_time_slice(layer, count)}
    first_readers: dict[int, int] = {}
    for number, tops in enumerate(producers):
        for top in tops:
            if top.layer in slices:
                first_readers.setdefault(top.number, number)
    if 0 not in first_readers or 1 not in first_readers:
        return None
    period = first_readers[1] - first_readers[0]
    settings = [_settings(layer) for layer in layers]
    for start in range(max(0, first_readers[0] - period + 1), first_readers[0] + 1):
        end = start + period * count
        repeats = settings[start:end] == settings[start : start + period] * count
        if repeats and (steps := _match(producers, slices, start, period, count)) is not None:
            return steps
    return None


def _settings(layer: caffe_pb2.LayerParameter) -> object:
    named = ("name", "bottom", "top")
    fields = [(field.name, value) for field, value in layer.ListFields() if field.name not in named]
    return len(layer.bottom), len(layer.top), fields


def _match(
    producers: Sequence[Sequence[Top]], slices: set[int], start: int, period: int, count: int
) -> Steps | None:
    """Return the steps if they are all wired alike."""

    def source(top: Top, step: int) -> Source:
        if top.layer < start:
            if top.layer in slices and top.number == step:
                return Source("time slice", Top(top.layer, 0))
            return Source("outside", top)
        made_in, layer = divmod(top.layer - start, period)
        if made_in < step - 1:
            return Source("outside", top)
        return Source("same step" if made_in == step else "step before", Top(layer, top.number))

    def wiring(step: int) -> list[list[Source]]:
        first = start + step * period
        return [[source(top, step) for top in tops] for tops in producers[first : first + period]]

    sources = wiring(1)
    if any(wiring(step) != sources for step in range(2, count)):
        return None
    initial: dict[Top, Top] = {}
    for wanted, tops in zip(sources, producers[start : start + period], strict=True):
        for expected, top in zip(wanted, tops, strict=True):
            if expected.kind != "step before":
                if source(top, 0) != expected:
                    return None
            elif top.layer >= start or initial.setdefault(expected.top, top) != top:
                return None
    return Steps(start, period, start + period * count, sources, initial)
