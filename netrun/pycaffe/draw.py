"""Draws a NetParameter with Graphviz."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING, Any

from netrun.errors import NetrunError
from netrun.formats.atomic import atomic_write
from netrun.formats.diagnostics import Place
from netrun.formats.legacy import upgrade_net
from netrun.proto import caffe_pb2

if TYPE_CHECKING:
    import pydot

LAYER_STYLE_DEFAULT: dict[str, Any] = {"shape": "box", "style": "filled", "fillcolor": "#6495ED"}
NEURON_LAYER_STYLE: dict[str, Any] = {"shape": "box", "style": "filled", "fillcolor": "#90EE90"}
BLOB_STYLE: dict[str, Any] = {"shape": "octagon", "style": "filled", "fillcolor": "#E0E0E0"}

_CONVOLUTIONS = ("Convolution", "Deconvolution")
_COLOURS = {
    "Convolution": "#FF5050",
    "Deconvolution": "#FF5050",
    "Pooling": "#FF9900",
    "InnerProduct": "#CC33FF",
}


def draw_net_to_file(
    caffe_net: caffe_pb2.NetParameter,
    filename: str | os.PathLike[str],
    rankdir: str = "LR",
    phase: int | None = None,
    display_lrm: bool = False,
) -> None:
    """Write a picture in the format that the file's extension names."""
    picture = draw_net(caffe_net, rankdir, Path(filename).suffix[1:], phase, display_lrm)
    with atomic_write(filename) as file:
        file.write(picture)


def draw_net(
    caffe_net: caffe_pb2.NetParameter,
    rankdir: str,
    ext: str = "png",
    phase: int | None = None,
    display_lrm: bool = False,
) -> bytes:
    """Return a picture in any format of Graphviz. `raw` is its input, and so does not need it."""
    graph = get_pydot_graph(caffe_net, rankdir, phase=phase, display_lrm=display_lrm)
    source, ext = graph.to_string().encode(), ext.lower()
    if ext == "raw":
        return source
    if not ext:
        raise NetrunError("the picture has no format", help="end its name in .png, .svg or .pdf")
    if (dot := shutil.which("dot")) is None:
        raise NetrunError(
            "drawing a net needs Graphviz, but its program `dot` is not on the PATH",
            help="install the package `graphviz` with apt, brew, winget or conda, "
            "or draw to a `.raw` file and view that elsewhere",
        )
    result = subprocess.run([dot, f"-T{ext}"], input=source, capture_output=True, check=False)
    if result.returncode:
        cause = result.stderr.decode(errors="replace").strip()
        raise NetrunError(f"Graphviz cannot draw the net as `{ext}`: {cause}")
    return result.stdout


def get_pydot_graph(
    caffe_net: caffe_pb2.NetParameter,
    rankdir: str,
    label_edges: bool = True,
    phase: int | None = None,
    display_lrm: bool = False,
) -> pydot.Dot:
    """Return the graph of the layers that can run in `phase`, or of all, and of their blobs."""
    import pydot

    if rankdir.upper() not in ("LR", "RL", "TB", "BT"):
        raise NetrunError(f"`{rankdir}` is not a direction", help="use LR, RL, TB or BT")
    if caffe_net.layers:
        caffe_net, _ = upgrade_net(caffe_net, Place.nowhere())
    graph = pydot.Dot(
        _quoted(caffe_net.name or "Net"), graph_type="digraph", rankdir=rankdir.upper()
    )
    blobs: dict[str, str] = {}

    def blob(name: str) -> str:
        # Nodes are numbered, so that a name from the file is never more than a label.
        if name not in blobs:
            blobs[name] = f"blob{len(blobs)}"
            graph.add_node(pydot.Node(blobs[name], label=_quoted(name), **BLOB_STYLE))
        return blobs[name]

    for number, layer in enumerate(caffe_net.layer):
        if phase is not None and not _can_run(layer, phase):
            continue
        style = dict(LAYER_STYLE_DEFAULT)
        style["fillcolor"] = choose_color_by_layertype(layer.type)
        if len(layer.top) == 1 and layer.top == layer.bottom:
            style = NEURON_LAYER_STYLE
        node, label = f"layer{number}", get_layer_label(layer, rankdir, display_lrm)
        graph.add_node(pydot.Node(node, label=label, **style))
        for name in layer.bottom:
            graph.add_edge(pydot.Edge(blob(name), node))
        for name in layer.top:
            label = get_edge_label(layer) if label_edges else '""'
            graph.add_edge(pydot.Edge(node, blob(name), label=label))
    return graph


def get_layer_label(
    layer: caffe_pb2.LayerParameter, rankdir: str, display_lrm: bool = False
) -> str:
    """Return a layer's name, type and geometry, quoted for Graphviz."""
    lines = [layer.name, f"({layer.type})"]
    if layer.type == "Pooling":
        method = get_pooling_types_dict()[layer.pooling_param.pool]
        lines[1:] = [f"(Pooling {method})", *_geometry(layer.pooling_param)]
    elif layer.type in _CONVOLUTIONS:
        lines += _geometry(layer.convolution_param)
    if display_lrm and layer.type in (*_CONVOLUTIONS, "InnerProduct"):
        lines.append("lr mult: {:g}, {:g}".format(*get_layer_lr_mult(layer)))
    return _quoted((" " if rankdir.upper() in ("TB", "BT") else "\n").join(lines))


def get_edge_label(layer: caffe_pb2.LayerParameter) -> str:
    """Return what labels a layer's tops: its batch size or its number of outputs."""
    labels = {
        "Data": f"Batch {layer.data_param.batch_size}",
        "InnerProduct": str(layer.inner_product_param.num_output),
        **dict.fromkeys(_CONVOLUTIONS, str(layer.convolution_param.num_output)),
    }
    return labels.get(layer.type, '""')


def get_layer_lr_mult(layer: caffe_pb2.LayerParameter) -> tuple[float, float]:
    """Return the rate multipliers of a layer's weights and of its biases."""
    weights, biases, *_ = [spec.lr_mult for spec in layer.param] + [1.0, 1.0]
    return weights, biases


def get_pooling_types_dict() -> dict[int, str]:
    return {number: name for name, number in caffe_pb2.PoolingParameter.PoolMethod.items()}


def choose_color_by_layertype(layertype: str) -> str:
    return _COLOURS.get(layertype) or str(LAYER_STYLE_DEFAULT["fillcolor"])


def _geometry(param: Any) -> list[str]:
    if getattr(param, "global_pooling", False):
        return ["global"]
    given = {field.name: value for field, value in param.ListFields()}
    lines = []
    for name, default in (("kernel_size", 1), ("stride", 1), ("pad", 0)):
        sides = [f"{name.removesuffix('_size')}_{side}" for side in "hw"]
        sizes = given.get(name, default)
        if not given.keys().isdisjoint(sides):
            sizes = [given.get(side, default) for side in sides]
        text = str(sizes) if isinstance(sizes, int) else "x".join(map(str, sizes))
        lines.append(f"{name.replace('_', ' ')}: {text}")
    return lines


def _can_run(layer: caffe_pb2.LayerParameter, phase: int) -> bool:
    """Whether the layer is in a net of this phase, at some level and with some stages."""
    if layer.include:
        return any(not rule.HasField("phase") or rule.phase == phase for rule in layer.include)
    return caffe_pb2.NetStateRule(phase=caffe_pb2.Phase.Name(phase)) not in layer.exclude


def _quoted(text: str) -> str:
    """Return a string that Graphviz shows as it is. It would expand `\\N` and `&lt;`."""
    escapes = {"\\": "\\\\", '"': "&quot;", "&": "&amp;", "\n": "\\n"}
    return '"' + "".join(escapes.get(c, c if c.isprintable() else "?") for c in text) + '"'
