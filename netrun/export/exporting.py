"""Translates a net, checks the model and writes it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from onnx import ModelProto

from netrun.errors import NetrunError, did_you_mean
from netrun.export import check
from netrun.export.layers import FreeAxes, Request
from netrun.export.model import assemble
from netrun.export.sizes import Dimensions, open_graph
from netrun.formats.atomic import atomic_write
from netrun.logs import NOTICE, log
from netrun.net import Net


@dataclass(frozen=True)
class Export:
    model: ModelProto
    inputs: dict[str, Dimensions]
    outputs: dict[str, Dimensions]
    """Each size is a number, a name such as "batch", or None for one that varies otherwise."""
    differences: dict[int, float]
    """By batch size, how far ONNX Runtime was from netrun, as a share of the largest output."""


def export_net(
    net: Net,
    path: str | os.PathLike[str],
    blobs: Sequence[str] = (),
    carry_state: bool = False,
    verify: bool = True,
) -> Export:
    """Export a deploy net that has been built. The check changes the contents of its blobs."""
    request = Request(net, _outputs(net, blobs), carry_state)
    with atomic_write(path) as file:
        opened = open_graph(request)
        model = assemble(opened, net.assembly.name)
        _note_limits(request, opened.free_axes)
        differences = _verify(model, request, opened.free_axes) if verify else {}
        file.write(model.SerializeToString())
    inputs, outputs = (
        {name: opened.dimensions[name] for name in names}
        for names in (opened.graph.inputs, opened.graph.outputs)
    )
    return Export(model, inputs, outputs, differences)


def _outputs(net: Net, blobs: Sequence[str]) -> list[str]:
    for name in blobs:
        if name not in net.blobs:
            raise NetrunError(f"the net has no blob `{name}`", help=did_you_mean(name, net.blobs))
    # To Caffe, an input that nothing reads is an output.
    written = {name for node in net.assembly.nodes if node.bottoms for name in node.top_names}
    computed = [name for name in net.outputs if name in written or name not in net.inputs]
    if not (outputs := blobs or computed or net.outputs):
        raise NetrunError("the net has no outputs", help="name a blob with `--output-blob`")
    return list(dict.fromkeys(outputs))


def _note_limits(request: Request, free_axes: FreeAxes) -> None:
    if fixed := [f"`{name}`" for name in request.inputs if name not in free_axes]:
        log.warning("the net fixes the batch size of %s, and so does the model", ", ".join(fixed))
    if not request.carry_state and any(getattr(x.layer, "states", ()) for x in request.nodes()):
        log.log(NOTICE, "Each run starts from a fresh state. `--carry-state` lets you pass it on.")


def _verify(model: ModelProto, request: Request, free_axes: FreeAxes) -> dict[int, float]:
    if find_spec("onnxruntime") is None:
        log.warning("the model is not checked, because ONNX Runtime is not installed")
        return {}
    return check.compare(model, request, free_axes)
