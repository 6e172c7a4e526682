"""What a resumed run needs besides weights and history: data positions, random streams, states.

It is kept as an .npz file inside the solver state. docs/data.md gives the layout.
"""

from __future__ import annotations

import io
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

import numpy as np

from netrun.errors import NetrunError
from netrun.layers.base import BaseLayer
from netrun.net.assembly import Assembly
from netrun.proto.caffe_pb2 import SolverState

log = logging.getLogger("netrun")

VERSION = 1

Saved = dict[str, np.ndarray]


def store(nets: Sequence[Assembly], state: SolverState) -> None:
    """Put the progress of the nets' layers into `state`."""
    arrays = {
        prefix + name: value
        for prefix, layer in _layers(nets)
        for name, value in layer.progress().items()
    }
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
        return dict(np.load(io.BytesIO(state.progress)))
    # Damage reaches several parsers and decompressors, each with errors of its own.
    except Exception as error:
        raise NetrunError(
            f"the data position and random state in `{path}` are damaged: {error}",
            help="resume from an earlier snapshot, or start from its caffemodel as `weights`",
        ) from None


def resume(nets: Sequence[Assembly], saved: Saved) -> None:
    """Give each layer its progress. One that the saved run lacked stays as it is."""
    for prefix, layer in _layers(nets):
        present = layer.progress()
        found = {name: saved.get(prefix + name) for name in present}
        if all(_alike(found[name], np.asarray(present[name])) for name in present):
            layer.resume(found)
        else:
            log.warning("Layer `%s` is not as in the saved run, so it starts afresh.", layer.name)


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
