"""Moving params between a net and files or other nets. Layers are matched by name."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from netrun.blob import Blob, describe_shape
from netrun.formats.weights import StoredBlob, blob_from_array
from netrun.layers.base import BaseLayer
from netrun.net.assembly import Assembly
from netrun.proto import caffe_pb2

log = logging.getLogger("netrun")

Source = TypeVar("Source", Blob, StoredBlob)


def load(net: Assembly, stored: Mapping[str, Sequence[StoredBlob]], origin: str) -> None:
    """Copy stored weights into the net. If any of them does not fit, none is copied."""
    pairs = list(_match(net, stored, origin))
    for layer, blob, source in pairs:
        if not source.fits(blob.shape):
            raise _mismatch(layer, blob, source.array.shape, origin)
    for _, blob, source in pairs:
        cell = blob.data_cell
        cell.overwrite()[...] = source.array.reshape(cell.shape)


def share(net: Assembly, other: Assembly) -> None:
    """Make the net use the very params of `other`."""
    origin = "the other net"
    pairs = list(_match(net, {node.layer.name: node.layer.blobs for node in other.nodes}, origin))
    for layer, blob, source in pairs:
        if source.shape != blob.shape:
            raise _mismatch(layer, blob, source.shape, origin)
    # Going by cell keeps params that are shared inside the net together.
    sources = {blob.data_cell: source for _, blob, source in pairs}
    for blob in (blob for node in net.nodes for blob in node.layer.blobs):
        source = sources.get(blob.data_cell, blob)
        if source.data_cell is not blob.data_cell:
            blob.share(source, diff=False)
            net.forget_pipelines()


def to_message(net: Assembly, diffs: bool = False) -> caffe_pb2.NetParameter:
    """Return the contents of a caffemodel: every layer, with its settings and its params."""
    message = caffe_pb2.NetParameter(name=net.name)
    for node in net.nodes:
        layer = message.layer.add()
        layer.CopyFrom(node.layer.spec)
        del layer.blobs[:]
        for blob in node.layer.blobs:
            cells = [blob.data_cell, blob.diff_cell][: 1 + diffs]
            layer.blobs.append(blob_from_array(*(c.read().reshape(blob.shape) for c in cells)))
    return message


def _match(
    net: Assembly, sources: Mapping[str, Sequence[Source]], origin: str
) -> Iterator[tuple[BaseLayer, Blob, Source]]:
    layers = {node.layer.name: node.layer for node in reversed(net.nodes)}
    for name, blobs in sources.items():
        if name not in layers:
            if blobs:
                log.info("Ignoring source layer %s", name)
            continue
        layer = layers[name]
        if len(blobs) != len(layer.blobs):
            raise layer.error(
                f"has {len(layer.blobs)} params, but {origin} has {len(blobs)} for it",
                "name",
                help="check `bias_term`, or rename the layer to start it from its fillers",
            )
        yield from ((layer, *pair) for pair in zip(layer.blobs, blobs, strict=True))


def _mismatch(layer: BaseLayer, blob: Blob, shape: tuple[int, ...], origin: str) -> Exception:
    return layer.error(
        f"has a param of shape {describe_shape(blob.shape)}, "
        f"but in {origin} it is {describe_shape(shape)}",
        "name",
        help="check its settings and the size of its input, "
        "or rename the layer to start it from its fillers",
    )
