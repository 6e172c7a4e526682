"""Exports nets to ONNX."""

from __future__ import annotations

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from netrun.cell import Shape
from netrun.errors import NetrunError
from netrun.inference import load_model
from netrun.proto.caffe_pb2 import NetState
from netrun.runs import Run

if TYPE_CHECKING:
    from netrun.export.exporting import Export

__all__ = ["export_onnx"]


def export_onnx(
    net: Run | str | os.PathLike[str] | None = None,
    weights: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] = "model.onnx",
    *,
    shapes: Sequence[Shape] = (),
    selection: NetState | None = None,
    blobs: Sequence[str] = (),
    carry_state: bool = False,
    check: bool = True,
) -> Export:
    """Write a net with its weights, or a run (by default the latest), as an ONNX model.

    `shapes` replace those of the first inputs, and `blobs` the net's outputs. `selection` adds
    stages and a level. With `carry_state`, the states of recurrent layers are inputs and outputs
    too. With `check`, the file is written only if ONNX Runtime, where it is installed, gives
    netrun's results.
    """
    if find_spec("onnx") is None:
        raise NetrunError(
            "exporting needs the `onnx` package", help="run `pip install 'netrun-caffe[all]'`"
        )
    from netrun.export.exporting import export_net

    model = load_model(net, [weights] if weights else [], shapes, selection)
    built = model.build()
    if built.params and not model.weights and not any(x.blobs for x in model.net.spec.layer):
        raise NetrunError("there are no weights to export", help="give a caffemodel after the net")
    for source in filter(None, [model.net.place.file, *model.weights]):
        if Path(output).exists() and Path(output).samefile(source):
            raise NetrunError(f"`{output}` is what is being exported", help="give another name")
    return export_net(built, output, blobs, carry_state, check)
