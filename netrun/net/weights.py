"""Moving params between a net and files or other nets. Layers are matched by name."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from netrun.blob import Blob, describe_shape
from netrun.errors import NetrunError
from netrun.formats import wire
from netrun.formats.stored import Arrays, StoredBlob, Weights
from netrun.formats.weights import encode_caffemodel, write_pieces
from netrun.layers.base import BaseLayer
from netrun.net.assembly import Assembly
from netrun.proto import caffe_pb2

log = logging.getLogger("netrun")

Source = TypeVar("Source", Blob, StoredBlob)

_NAMES_SHOWN = 12


def load(net: Assembly, stored: Weights, origin: str) -> None:
    """Copy stored weights into the net. If any of them does not fit, none is copied.

    Layers that get no weights are logged, and it is an error if none gets any.
    """
    pairs = list(_match(net, stored, origin))
    for layer, blob, source in pairs:
        if not source.fits(blob.shape):
            raise _mismatch(layer, blob, source.shape, origin)
    loaded = {blob.data_cell for _, blob, _ in pairs}
    left_out = [param.layer.name for param in net.params if param.blob.data_cell not in loaded]
    if left_out and not loaded:
        offered = [name for name, blobs in stored.items() if blobs]
        raise NetrunError(
            f"{origin} has weights for none of the net's layers",
            help=f"layers are matched by name: it has {_names(offered) or 'no weights at all'}, "
            f"and the net has {_names(left_out)}",
        )
    for _, blob, source in pairs:
        source.read_into(blob.data_cell.overwrite())
    if left_out:
        log.warning("%s has no weights for %s", origin, _names(left_out))


def share(net: Assembly, other: Assembly) -> None:
    """Make the net use the very params of `other`."""
    origin = "the other net"
    offered = {name: layer.blobs for name, layer in _layers_by_name(other).items()}
    pairs = list(_match(net, offered, origin))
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


def save(net: Assembly, path: str | os.PathLike[str], diffs: bool = False) -> None:
    """Write a binary caffemodel: every layer, with its settings and its params."""
    write_pieces(path, _encode(net, diffs))


def fits_caffemodel(net: Assembly, diffs: bool = False) -> bool:
    """Whether `save` can write this net, which it cannot beyond 2 GB."""
    return wire.size_of(_encode(net, diffs)) <= wire.MAX_MESSAGE_BYTES


def save_hdf5(net: Assembly, path: str | os.PathLike[str], diffs: bool = False) -> None:
    """Write the params as HDF5, which has no limit on their size."""
    from netrun.formats.hdf5_weights import write_hdf5_weights

    owned = {param.blob for param in net.params}
    layers = {
        name: {n: _arrays(blob, diffs) for n, blob in enumerate(layer.blobs) if blob in owned}
        for name, layer in _layers_by_name(net).items()
    }
    write_hdf5_weights(path, layers)


def _encode(net: Assembly, diffs: bool) -> list[wire.Piece]:
    layers = []
    for node in net.nodes:
        spec = caffe_pb2.LayerParameter()
        spec.CopyFrom(node.layer.spec)
        del spec.blobs[:]
        layers.append((spec, [_arrays(blob, diffs) for blob in node.layer.blobs]))
    return encode_caffemodel(net.name, layers)


def _arrays(blob: Blob, diffs: bool) -> Arrays:
    diff = blob.diff_cell.read().reshape(blob.shape) if diffs else None
    return Arrays(blob.data_cell.read().reshape(blob.shape), diff)


def _layers_by_name(net: Assembly) -> dict[str, BaseLayer]:
    """Of layers that share a name, take the first that has params."""
    layers: dict[str, BaseLayer] = {}
    for layer in (node.layer for node in net.nodes):
        if layer.name not in layers or not layers[layer.name].blobs:
            layers[layer.name] = layer
    return layers


def _match(
    net: Assembly, sources: Mapping[str, Sequence[Source | None]], origin: str
) -> Iterator[tuple[BaseLayer, Blob, Source]]:
    layers, owned = _layers_by_name(net), {param.blob for param in net.params}
    for name, blobs in sources.items():
        if name not in layers:
            if blobs:
                log.info("Ignoring source layer %s", name)
            continue
        layer = layers[name]
        given = {number: blob for number, blob in enumerate(blobs) if blob is not None}
        # An HDF5 file leaves out the params that a layer borrows from another.
        needed = {number for number, blob in enumerate(layer.blobs) if blob in owned}
        if len(blobs) > len(layer.blobs) or not needed <= given.keys():
            raise layer.error(
                f"has {len(layer.blobs)} params, but {origin} has {len(given)} for it",
                "name",
                help="check `bias_term`, or rename the layer to start it from its fillers",
            )
        yield from ((layer, layer.blobs[number], blob) for number, blob in given.items())


def _names(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    shown = ", ".join(f"`{name}`" for name in distinct[:_NAMES_SHOWN])
    more = len(distinct) - _NAMES_SHOWN
    return f"{shown} and {more} more" if more > 0 else shown


def _mismatch(layer: BaseLayer, blob: Blob, shape: tuple[int, ...], origin: str) -> Exception:
    return layer.error(
        f"has a param of shape {describe_shape(blob.shape)}, "
        f"but in {origin} it is {describe_shape(shape)}",
        "name",
        help="check its settings and the size of its input, "
        "or rename the layer to start it from its fillers",
    )
