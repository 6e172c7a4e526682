"""Moving params between a net and files or other nets. Layers are matched by name."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from netrun import memory
from netrun.blob import Blob, describe_shape
from netrun.errors import NetrunError
from netrun.formats import wire
from netrun.formats.stored import Arrays, StoredBlob, Weights
from netrun.formats.weights import encode_caffemodel, write_pieces
from netrun.layers.base import BaseLayer
from netrun.net import lineage
from netrun.net.assembly import Assembly
from netrun.proto import caffe_pb2

log = logging.getLogger("netrun")

Source = TypeVar("Source", Blob, StoredBlob)

_NAMES_SHOWN = 12
_SKIP = "give `skip_mismatched=True` to `copy_from`, or `skip_mismatched_weights: true` to a solver"


def load(net: Assembly, stored: Weights, origin: str, skip_mismatched: bool = False) -> None:
    """Copy stored weights into the net. If any of them does not fit, none is copied.

    Layers that get no weights are logged, and it is an error if none gets any. With
    `skip_mismatched`, a layer that its weights do not fit gets none.
    """
    pairs = list(_match(net, stored, origin))
    misfits = [
        (layer, blob, source) for layer, blob, source in pairs if not source.fits(blob.shape)
    ]
    if misfits and (not skip_mismatched or {x[0] for x in misfits} == {x[0] for x in pairs}):
        layer, blob, source = misfits[0]
        raise _mismatch(net, layer, blob, source.shape, origin, None if skip_mismatched else _SKIP)
    skipped = {layer: None for layer, _, _ in misfits}
    pairs = [pair for pair in pairs if pair[0] not in skipped]
    loaded = {blob.data_cell for _, blob, _ in pairs}
    left_out = [param.layer.name for param in net.params if param.blob.data_cell not in loaded]
    if left_out and not loaded:
        offered = [name for name, blobs in stored.items() if blobs]
        raise NetrunError(
            f"{origin} has weights for none of the net's layers",
            help=f"layers are matched by name: it has {quoted(offered) or 'no weights at all'}, "
            f"and the net has {quoted(left_out)}",
        )
    memory.require(sum(4 * math.prod(cell.shape) for cell in loaded), f"loading {origin}")
    for _, blob, source in pairs:
        source.read_into(blob.data_cell.overwrite())
    for node in net.nodes:
        node.has_loaded_weights |= any(blob.data_cell in loaded for blob in node.layer.blobs)
    if reshaped := [layer.name for layer in skipped]:
        log.warning("%s has weights of other shapes for %s", origin, quoted(reshaped))
    if absent := [name for name in left_out if name not in reshaped]:
        log.warning("%s has no weights for %s", origin, quoted(absent))


def share(net: Assembly, other: Assembly) -> None:
    """Make the net use the very params of `other`."""
    origin = "the other net"
    offered = {name: layer.blobs for name, layer in _layers_by_name(other).items()}
    pairs = list(_match(net, offered, origin))
    for layer, blob, source in pairs:
        if source.shape != blob.shape:
            raise _mismatch(net, layer, blob, source.shape, origin)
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


def quoted(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    shown = ", ".join(f"`{name}`" for name in distinct[:_NAMES_SHOWN])
    more = len(distinct) - _NAMES_SHOWN
    return f"{shown} and {more} more" if more > 0 else shown


def _mismatch(
    net: Assembly,
    layer: BaseLayer,
    blob: Blob,
    shape: tuple[int, ...],
    origin: str,
    option: str | None = None,
) -> Exception:
    number = next(n for n, node in enumerate(net.nodes) if node.layer is layer)
    causes = ["check its settings and the size of its input"]
    causes += [lineage.trace_shape(net.nodes[:number], name) for name in layer.spec.bottom[:1]]
    remedy = ", or ".join(filter(None, ["rename the layer", option]))
    return layer.error(
        f"has a param of shape {describe_shape(blob.shape)}, "
        f"but in {origin} it is {describe_shape(shape)}",
        "name",
        help=f"{': '.join(causes)}. To start it from its fillers, {remedy}",
    )
