"""Warns of BatchNorm layers whose `use_global_stats` is unlikely to be what was meant."""

from __future__ import annotations

from netrun.layers.base import BaseLayer
from netrun.layers.normalization import uses_stored_statistics
from netrun.net.assembly import Assembly
from netrun.proto.caffe_pb2 import TEST

_SETTING = ("batch_norm_param", "use_global_stats")


def warn_if_unused(net: Assembly) -> None:
    if net.state.phase == TEST and (layers := _layers(net, use_stored=False)):
        layers[0].place.at(*_SETTING).warn(
            f"{_subject(layers)} normalises by each batch in the TEST phase, "
            "so a result depends on the rest of its batch",
            help="remove `use_global_stats`, and it follows the phase",
        )


def warn_if_empty(net: Assembly) -> None:
    stored = _layers(net, use_stored=True)
    # The third param is the weight of all the batches that have been gathered.
    if layers := [layer for layer in stored if not layer.blobs[2].data_cell.read().any()]:
        layers[0].place.at(*_SETTING).warn(
            f"{_subject(layers)} normalises by stored statistics, but has none",
            help="load trained weights, or gather them by training without `use_global_stats`",
        )


def _layers(net: Assembly, use_stored: bool) -> list[BaseLayer]:
    layers = (node.layer for node in net.nodes if node.layer.type == "BatchNorm")
    # A user may have registered a BatchNorm of another form.
    return [x for x in layers if len(x.blobs) == 3 and uses_stored_statistics(x) == use_stored]


def _subject(layers: list[BaseLayer]) -> str:
    others = f", like {len(layers) - 1} more," if len(layers) > 1 else ""
    return f"layer `{layers[0].name}`{others}"
