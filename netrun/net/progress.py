"""What a resumed run needs besides weights and history: data positions, random streams, states.

It is kept as an .npz file inside the solver state. docs/data.md gives the layout.
"""

from __future__ import annotations

import io
import logging
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from netrun.errors import NetrunError
from netrun.layers.base import BaseLayer
from netrun.layers.generated_data import MemoryData
from netrun.layers.inputs import FeedLayer
from netrun.layers.recurrent import RecurrentLayer
from netrun.net.assembly import Assembly
from netrun.proto.caffe_pb2 import SolverState

log = logging.getLogger("netrun")

VERSION = 1

Saved = dict[str, np.ndarray]


def collect(nets: Sequence[Assembly], rank: int) -> Saved:
    """Return the progress of the nets' layers, less what rank 0 holds for all ranks."""
    return {
        _folder(rank) + prefix + name: value
        for prefix, layer in _layers(nets)
        if rank == 0 or not _is_common(layer)
        for name, value in layer.progress().items()
    }


def store(ranks: Sequence[Saved], state: SolverState) -> None:
    """Put what `collect` returned on each rank into `state`."""
    arrays: dict[str, Any] = {name: value for saved in ranks for name, value in saved.items()}
    if len(ranks) > 1:
        arrays["ranks"] = len(ranks)
    stream = io.BytesIO()
    np.savez(stream, **arrays)
    state.progress, state.progress_version = stream.getvalue(), VERSION


def unpack(state: SolverState, path: Path) -> Saved | None:
    """Return the progress in the state that was read from `path`, if it has any that is of use."""
    if not state.HasField("progress"):
        log.info("`%s` holds no data position or random state, so those do not resume.", path)
        return None
    if state.progress_version != VERSION:
        log.warning("The data position and random state in `%s` need a newer netrun.", path)
        return None
    try:
        # Member by member, because `np.load` would return one that is no array as bytes.
        with zipfile.ZipFile(io.BytesIO(state.progress)) as archive:
            return {x.removesuffix(".npy"): np.load(archive.open(x)) for x in archive.namelist()}
    # Damage reaches several parsers and decompressors, each with errors of its own.
    except Exception as error:
        raise NetrunError(
            f"the data position and random state in `{path}` are damaged: {error}",
            help="resume from an earlier snapshot, or start from its caffemodel as `weights`",
        ) from None


def resume(nets: Sequence[Assembly], saved: Saved, rank: int, ranks: int) -> None:
    """Give each layer its progress. One that the saved run lacked stays as it is."""
    saved_ranks = int(saved.get("ranks", 1))
    if saved_ranks != ranks:
        log.info("The number of ranks changes from %d to %d.", saved_ranks, ranks)
    for prefix, layer in _layers(nets):
        owner = 0 if _is_common(layer) else rank
        # Among other ranks, a recurrent state would meet other streams.
        if owner >= saved_ranks or (saved_ranks != ranks and isinstance(layer, RecurrentLayer)):
            continue
        present = layer.progress()
        found = {name: saved.get(_folder(owner) + prefix + name) for name in present}
        if all(_alike(found[name], np.asarray(present[name])) for name in present):
            layer.resume(found)
        else:
            log.warning("Layer `%s` is not as in the saved run, so it starts afresh.", layer.name)


def _is_common(layer: BaseLayer) -> bool:
    """A position in the data counts the records of all ranks, so it suits any number of them."""
    return isinstance(layer, FeedLayer | MemoryData)


def _folder(rank: int) -> str:
    return f"rank{rank}/" if rank else ""


def _alike(saved: np.ndarray | None, present: np.ndarray) -> bool:
    # The sizes may differ: a recurrent state follows the batch.
    kind = present.dtype.kind
    return saved is not None and saved.ndim == present.ndim and saved.dtype.kind == kind


def _layers(nets: Sequence[Assembly]) -> Iterator[tuple[str, BaseLayer]]:
    """Yield each layer after the start of its arrays' names. Layers may share a name."""
    for number, net in enumerate(nets):
        earlier: Counter[str] = Counter()
        for layer in (node.layer for node in net.nodes):
            yield f"{number}/{quote(layer.name, safe='')}/{earlier[layer.name]}/", layer
            earlier[layer.name] += 1
