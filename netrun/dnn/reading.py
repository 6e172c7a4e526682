"""Opens Caffe models as OpenCV does: from two files, or from their contents."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import numpy as np

from netrun.dnn.net import Net
from netrun.errors import NetrunError
from netrun.formats.legacy import upgrade_net
from netrun.formats.prototxt import parse_prototxt, read_prototxt
from netrun.formats.stored import StoredBlob, Weights
from netrun.formats.weights import read_weights
from netrun.proto.caffe_pb2 import TEST, NetParameter, NetState
from netrun.solver.recipe import NetRecipe

File = str | os.PathLike[str] | bytes | bytearray | np.ndarray
"""A file's path, or its bytes."""


def readNetFromCaffe(prototxt: File, caffeModel: File = "") -> Net:
    """Return the TEST phase of a net, with its weights."""
    if isinstance(prototxt, str | os.PathLike):
        spec, place = read_prototxt(prototxt, NetParameter)
    else:
        spec, place = parse_prototxt(bytes(prototxt).decode(errors="replace"), NetParameter)
    state = NetState(phase=TEST, level=spec.state.level, stage=spec.state.stage)
    # OpenCV needs no shapes for these, since they come with `setInput`.
    inputs = list(spec.input)
    return Net(NetRecipe(*upgrade_net(spec, place), state), inputs, _read_weights(caffeModel))


def readNet(
    model: str | os.PathLike[str], config: str | os.PathLike[str] = "", framework: str = ""
) -> Net:
    """Like `readNetFromCaffe`, with the two files in either order."""
    first, second = Path(model).suffix.lower(), Path(config).suffix.lower()
    if framework.lower() != "caffe" and not {first, second} & {".prototxt", ".caffemodel"}:
        raise NetrunError(
            f"`{model}` is not a Caffe model: expected a .caffemodel and a .prototxt",
            help="call `readNetFromCaffe` for Caffe's files under other names, "
            "and `cv2.dnn.readNet` for other frameworks",
        )
    if first == ".prototxt" or second == ".caffemodel":
        model, config = config, model
    if not config:
        raise NetrunError(f"`{model}` needs its .prototxt, as the second argument")
    return readNetFromCaffe(config, model)


def _read_weights(file: File) -> Weights:
    if not isinstance(file, str | os.PathLike):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "buffer.caffemodel")
            path.write_bytes(bytes(file))
            return _read_weights(path)
    # The values are read now, because a script may delete the file before it runs the net.
    return {
        name: [blob and StoredBlob(blob.array, blob.legacy) for blob in blobs]
        for name, blobs in (read_weights(file) if file else {}).items()
    }
