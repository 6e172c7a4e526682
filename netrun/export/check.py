"""Runs a model in ONNX Runtime and its net in netrun, on the same made-up inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from onnx import GraphProto, ModelProto, ValueInfoProto

from netrun.cell import Cell, Shape
from netrun.errors import NetrunError
from netrun.export.layers import FreeAxes, Request, state_name
from netrun.layers.recurrent import RecurrentLayer
from netrun.logs import log
from netrun.net.call import Call
from netrun.net.node import Node

TOLERANCE = 1e-3
"""As a share of an output's largest value."""

# Where a layer picks one of two values that are nearly equal, two runtimes may pick differently.
_PICKERS = ("ArgMax", "Threshold", "Upsample", "DetectionOutput")
_SHARE_OF_OTHER_PICKS = 0.05

Arrays = dict[str, np.ndarray]
Maker = Callable[[np.random.Generator, Shape], np.ndarray]


def compare(model: ModelProto, request: Request, free_axes: FreeAxes) -> dict[int, float]:
    """Return the largest difference at each batch size tried. It changes the net's blobs."""
    probes = _probes(model, request)
    run = _runner(model, probes)
    wanted = {name: request.net.blobs[name] for name in (*request.outputs, *probes)}
    steps = [step for node in request.nodes() for step in node.forward_steps()]
    cells = [(name, blob.data_cell) for name, blob in wanted.items()]
    forward = Call(request.net.assembly, ("export", *wanted), lambda: steps, cells)
    states = {
        state_name(node.layer, number): (cell, cell.read().copy())
        for node in request.nodes()
        for number, cell in enumerate(getattr(node.layer, "states", ()))
    }
    differences: dict[int, float] = {}
    for size in _batch_sizes(request, free_axes):
        _resize(request, free_axes, size)
        feeds = _made_up_inputs(request, np.random.default_rng(size), bool(differences))
        for name, array in feeds.items():
            request.net.blobs[name].data[...] = array
        feeds |= {name: _restart(cell, first) for name, (cell, first) in states.items()}
        try:
            expected = forward.run()
        except NetrunError as error:
            log.warning("the model is not checked: on made-up inputs, %s", error.message)
            return {}
        results = run({x.name: feeds[x.name] for x in model.graph.input})
        differences[size] = max(
            _difference(request, name, results[request.output_name(name)], want)
            for name, want in expected.items()
        )
    return differences


def _runner(model: ModelProto, probes: Sequence[str]) -> Callable[[Arrays], Arrays]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Messages that are joined end to end merge.
    extra = ModelProto(graph=GraphProto(output=[ValueInfoProto(name=name) for name in probes]))
    content = model.SerializeToString() + extra.SerializeToString()
    with _reporting_refusal():
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def run(feeds: Arrays) -> Arrays:
        with _reporting_refusal():
            return dict(zip(names, session.run(names, feeds), strict=True))

    return run


@contextmanager
def _reporting_refusal() -> Iterator[None]:
    try:
        yield
    # ONNX Runtime's errors have no nearer base class.
    except Exception as error:
        raise _mismatch(f"the model fails with: {error}") from error


def _probes(model: ModelProto, request: Request) -> list[str]:
    """Name the blobs that detections are made from, since a detector may find nothing in noise."""
    detectors = (node for node in request.nodes() if node.layer.type == "DetectionOutput")
    cells = {blob.data_cell for node in detectors for blob in node.bottoms}
    made = {name for node in model.graph.node for name in node.output}.difference(request.outputs)
    return [name for name, x in request.net.blobs.items() if x.data_cell in cells and name in made]


def _batch_sizes(request: Request, free_axes: FreeAxes) -> list[int]:
    blobs = request.net.blobs
    if not free_axes:
        return [next((size for x in request.inputs for size in blobs[x].shape[:1]), 1)]
    name, (axis, _) = next(iter(free_axes.items()))
    given = blobs[name].shape[axis]
    try:
        _resize(request, free_axes, 1)
    except NetrunError:
        return [given, given + 1]
    return [1, 2]


def _resize(request: Request, free_axes: FreeAxes, size: int) -> None:
    symbols = list(dict.fromkeys(symbol for _, symbol in free_axes.values()))
    for name, (axis, symbol) in free_axes.items():
        blob = request.net.blobs[name]
        blob.reshape(*blob.shape[:axis], size + symbols.index(symbol), *blob.shape[axis + 1 :])
    for node in request.nodes():
        node.reshape()


def _restart(cell: Cell, first: np.ndarray) -> np.ndarray:
    contents = cell.overwrite()
    contents[...] = first if first.shape == cell.shape else 0
    return contents.copy()


def _made_up_inputs(request: Request, random: np.random.Generator, broken_streams: bool) -> Arrays:
    """Return noise for each input, or whole numbers where a layer reads it as such."""
    makers: dict[Cell, Maker] = {}
    for node in reversed(request.nodes()):
        for number, bottom in enumerate(node.bottoms):
            only_moves = node.layer.type in ("Reshape", "Flatten", "Slice", "Permute", "Concat")
            passed_on = makers.get(node.tops[0].data_cell) if only_moves else None
            if maker := _maker(node, number, broken_streams) or passed_on:
                makers[bottom.data_cell] = maker
    blobs = {name: request.net.blobs[name] for name in request.inputs}
    return {
        name: np.asarray(makers.get(blob.data_cell, _noise)(random, blob.shape), np.float32)
        for name, blob in blobs.items()
    }


def _maker(node: Node, bottom: int, broken_streams: bool) -> Maker | None:
    layer, first = node.layer, node.bottoms[0].shape
    if layer.type == "Embed":
        return lambda random, shape: random.integers(layer.spec.embed_param.input_dim, size=shape)
    if bottom != 1:
        return None
    if isinstance(layer, RecurrentLayer):
        return lambda random, shape: random.random(shape) >= 0.2 * broken_streams
    if layer.type.startswith("Temporal"):
        return lambda random, shape: np.full(shape, first[0])
    if layer.type.endswith("ROIPooling"):
        return _boxes
    if layer.is_loss or layer.type in ("Accuracy", "SequenceAccuracy", "BatchReindex"):
        return lambda random, shape: np.zeros(shape)
    return None


def _noise(random: np.random.Generator, shape: Shape) -> np.ndarray:
    return random.standard_normal(shape)


def _boxes(random: np.random.Generator, shape: Shape) -> np.ndarray:
    corners = np.sort(random.integers(200, size=(shape[0], 4)))
    return np.pad(corners, ((0, 0), (1, 0))).reshape(shape)


def _difference(request: Request, name: str, got: np.ndarray, want: np.ndarray) -> float:
    """Return how far an output is from netrun's. Raise if that is more than rounding explains."""
    kinds = {node.layer.type for node in Request(request.net, [name]).nodes()}
    finite = abs(want[np.isfinite(want)])
    if "DetectionOutput" in kinds and want.shape[-1:] == got.shape[-1:] == (7,):
        errors = _box_errors(got.reshape(-1, 7), want.reshape(-1, 7))
    elif got.shape == want.shape:
        with np.errstate(invalid="ignore"):
            # An overflow spreads differently in each runtime.
            errors = np.where(np.isfinite(want), abs(got - want), 0) / (finite.max(initial=0) or 1)
    else:
        raise _mismatch(f"`{name}` has the shape {got.shape}, and in netrun {want.shape}")
    close = errors <= TOLERANCE
    if np.sum(~close) > close.size * _SHARE_OF_OTHER_PICKS * bool(kinds.intersection(_PICKERS)):
        raise _mismatch(f"`{name}` is off by {errors.max():.2g} of its largest value")
    return float(errors[close].max(initial=0))


def _box_errors(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """Return how far each box of either side is from the nearest of the other side."""
    return np.array(
        [
            (abs(others - box) / np.maximum(abs(box), 1)).max(1).min()
            for boxes, others in ((got, want), (want, got))
            for box in boxes[:: 1 + len(boxes) // 1000]
        ]
    )


def _mismatch(problem: str) -> NetrunError:
    return NetrunError(
        f"nothing was written, because in ONNX Runtime {problem}",
        help="`--no-check` writes the model all the same",
    )
