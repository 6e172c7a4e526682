"""Builds a net's layers, blobs and params, and works out where gradients flow."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from netrun import devices
from netrun.backends import new_backend
from netrun.backends.array import ArrayBackend
from netrun.backends.base import Backend
from netrun.backends.reluctant import ReluctantBackend
from netrun.blob import Blob, BlobVec, describe_shape
from netrun.cell import Cell, Shape
from netrun.compiler import full
from netrun.formats.diagnostics import Place
from netrun.layers.base import BaseLayer, HostLayer
from netrun.mirror import Device
from netrun.net.lineage import noting_shapes
from netrun.net.node import Node
from netrun.net.pipeline import Pipeline, Step, Traced
from netrun.net.tracer import Tracer
from netrun.net.wiring import Entry, wire
from netrun.proto import caffe_pb2

UNNAMED_TOP = "(automatic)"
USUAL_SHAPES = 2
"""A full batch and a last one. A net that meets more is taken to keep changing."""


@dataclass
class Param:
    """A param as the solver sees it: once, however many layers share it."""

    layer: BaseLayer
    """The layer that owns it."""
    number: int
    spec: caffe_pb2.ParamSpec
    """The multipliers, merged from all layers that share it."""

    @property
    def blob(self) -> Blob:
        return self.layer.blobs[self.number]


Hook = Callable[[int], object]


@dataclass
class Hooks:
    """What a script wants called, with the layer's number, around each layer of a pass."""

    before: list[Hook] = field(default_factory=list)
    after: list[Hook] = field(default_factory=list)

    def around(self, number: int, steps: Iterable[Step]) -> Iterator[Step]:
        yield from (partial(hook, number) for hook in self.before)
        yield from steps
        yield from (partial(hook, number) for hook in self.after)


class Assembly:
    """The inside of a Net."""

    def __init__(
        self, spec: caffe_pb2.NetParameter, place: Place, state: caffe_pb2.NetState
    ) -> None:
        self.name, self.state = spec.name, state
        self.nodes: list[Node] = []
        self.blobs: dict[str, Blob] = {}
        self.params: list[Param] = []
        self.forward_hooks, self.backward_hooks = Hooks(), Hooks()
        self._named_params: dict[str, Param] = {}
        self._use_backend(new_backend(devices.chosen_gpu()))
        self._pipelines: dict[Hashable, Pipeline] = {}

        unread: set[str] = set()
        for entry in wire(spec, place, state):
            self._add(entry)
            unread = unread.difference(entry.spec.bottom).union(entry.spec.top)
        self.outputs = sorted(unread)
        self.inputs = [n for x in self.nodes if x.layer.type == "Input" for n in x.top_names]
        self._declared = self._example_shapes()
        self._place_blobs()
        devices.follow_mode(self)
        self._warn_of_namesakes()
        self._mark_changes_in_place()
        self._link_reshaped_tops()
        self._mark_needed_blobs()
        self._mark_gradient_paths()
        if spec.force_backward:
            for node in self.nodes:
                node.runs_backward = True
                node.propagate_down = [True] * len(node.bottoms)
                node.learns = [n not in node.layer.statistics for n in range(len(node.learns))]

    @property
    def device(self) -> Device | None:
        """The GPU that the net runs on, if any."""
        return self._backend.device

    def move_to(self, gpu: int | None) -> None:
        self.forget_pipelines()
        self._use_backend(new_backend(gpu))
        self._place_blobs()

    def wait(self) -> None:
        """Raise the error of any pass that a GPU was left to run on its own."""
        for pipeline in list(self._pipelines.values()):
            pipeline.wait()

    def losses(self, first: int = 0, last: int | None = None) -> Iterator[tuple[Blob, float]]:
        """Yield each blob that counts towards the loss, with its weight."""
        for _, node in self._between(first, last):
            yield from ((b, w) for b, w in zip(node.tops, node.loss_weights, strict=True) if w)

    def loss(self, first: int = 0, last: int | None = None) -> float:
        """Return the weighted sum of the losses that the last forward pass left."""
        losses = self.losses(first, last)
        return sum((weight * float(blob.data_cell.read().sum()) for blob, weight in losses), 0.0)

    def forward_steps(self, first: int = 0, last: int | None = None) -> list[Step]:
        steps: list[Step] = []
        for number, node in self._between(first, last):
            steps += self.forward_hooks.around(number, [*node.forward_steps(), *_reseed(node)])
        return steps

    def backward_steps(self, first: int = 0, last: int | None = None) -> list[Step]:
        """Return the steps that go back from layer `last` to layer `first`."""
        steps: list[Step] = []
        for number, node in reversed(self._between(first, last)):
            steps += self.backward_hooks.around(number, node.backward_steps())
        return steps + [step for _, node in self._between(first, last) for step in _echo(node)]

    def pipeline(self, key: Hashable, steps: Callable[[], Iterable[Step]]) -> Pipeline:
        """Return the pipeline known as `key`, making it from `steps` if it is new."""
        if key not in self._pipelines:
            # Only a pipeline's last stretch can go unobserved, but a hook may read any blob.
            has_hooks = self.forward_hooks != Hooks() or self.backward_hooks != Hooks()
            closing: list[Step] = [lambda: None] if has_hooks else []
            self._pipelines[key] = Pipeline([*steps(), *closing], self._backend_for)
        return self._pipelines[key]

    def forget_pipelines(self) -> None:
        """Call this after giving a blob other cells, or changing which steps a pass has."""
        self.wait()
        self._pipelines.clear()

    def _use_backend(self, backend: Backend) -> None:
        self._backend = backend
        self._reluctant = (
            backend if isinstance(backend, ArrayBackend) else ReluctantBackend(backend)
        )

    def _backend_for(self, other_shapes: int) -> Backend:
        # Training is always compiled, or a resumed run would differ from an unbroken one.
        is_tested = self.state.phase == caffe_pb2.TEST and self.device is None
        is_restless = other_shapes >= USUAL_SHAPES or self._example_shapes() != self._declared
        return self._reluctant if is_tested and is_restless else self._backend

    def _example_shapes(self) -> list[Shape]:
        return [self.blobs[name].shape[1:] for name in self.inputs]

    def _between(self, first: int, last: int | None) -> list[tuple[int, Node]]:
        return list(enumerate(self.nodes))[first : None if last is None else last + 1]

    def _add(self, entry: Entry) -> None:
        layer = entry.kind(entry.spec, entry.place)
        if not isinstance(layer.blobs, BlobVec):
            layer.blobs = BlobVec(layer.blobs)
        layer.blobs.on_replace = self._pipelines.clear
        bottoms = [self.blobs[name] for name in entry.spec.bottom]
        names = list(entry.spec.top) or [UNNAMED_TOP] * len(entry.loss_weights)
        tops = []
        for name, weight in zip(names, entry.loss_weights, strict=True):
            if name not in self.blobs or not entry.spec.top:
                self.blobs[name] = Blob(data=bottoms[0].data_cell if layer.shares_data else None)
            tops.append(self.blobs[name])
            # The diff of a loss holds its weight, and so starts the backward pass.
            tops[-1].diff_cell.blank = weight
        node = Node(layer, bottoms, tops, names, entry.loss_weights)
        if isinstance(layer, HostLayer):
            layer.setup(bottoms, tops)
        with noting_shapes(self.nodes, node):
            node.reshape()
        self._add_params(node)
        self.nodes.append(node)

    def _add_params(self, node: Node) -> None:
        layer, count = node.layer, len(node.layer.blobs)
        for name, given in (("param", layer.spec.param), ("blobs", layer.spec.blobs)):
            if len(given) > count:
                message = f"has {len(given)} `{name}` entries, but only {count} params"
                raise layer.error(message, name, count)
        for number in range(count):
            spec = caffe_pb2.ParamSpec()
            if number < len(layer.spec.param):
                spec.CopyFrom(layer.spec.param[number])
            if number in layer.statistics:
                spec.lr_mult = spec.decay_mult = 0
            node.learns.append(spec.lr_mult != 0)
            if spec.name in self._named_params:
                _share(Param(layer, number, spec), owner=self._named_params[spec.name])
                continue
            self.params.append(Param(layer, number, spec))
            if spec.name:
                self._named_params[spec.name] = self.params[-1]

    def _place_blobs(self) -> None:
        for node in self.nodes:
            for blob in (*node.tops, *node.layer.blobs):
                blob.device = self.device

    def _warn_of_namesakes(self) -> None:
        first: dict[str, BaseLayer] = {}
        for layer in dict.fromkeys(param.layer for param in self.params):
            if first.setdefault(layer.name, layer) is not layer:
                layer.place.at("name").warn(
                    f"a second layer with params is named `{layer.name}`. Weights are matched by "
                    "name, so neither will get its own from a file",
                    help="rename it",
                )

    def _mark_changes_in_place(self) -> None:
        changed: set[Cell] = set()
        for node in reversed(self.nodes):
            cells = (blob.data_cell for blob in node.bottoms + node.tops)
            node.changed_later = changed.intersection(cells)
            changed |= node.in_place

    def _link_reshaped_tops(self) -> None:
        """Let a Reshape's top show its bottom, unless a layer working in place would spoil one."""
        for node in self.nodes:
            if node.layer.only_reshapes and not node.changed_later and not node.in_place:
                node.tops[0].data_cell.source = node.bottoms[0].data_cell

    def _mark_needed_blobs(self) -> None:
        blobs = [self.blobs[name] for name in self.outputs] + [blob for blob, _ in self.losses()]
        for node in self.nodes:
            if isinstance(node.layer, HostLayer) and node.layer.overrides("forward"):
                blobs += node.bottoms
        for blob in blobs:
            blob.data_cell.need()

    def _mark_gradient_paths(self) -> None:
        """A layer runs backward if something at or below it learns, and it feeds a loss."""
        above_learning: set[Blob] = set()
        for node in self.nodes:
            from_below = [blob in above_learning for blob in node.bottoms]
            node.propagate_down = list(node.layer.spec.propagate_down) or from_below
            node.runs_backward = any(from_below) or any(node.learns)
            if node.runs_backward:
                above_learning.update(node.tops)

        under_loss: set[Blob] = set()
        cut_off: set[Blob] = set()
        for node in reversed(self.nodes):
            feeds_loss = any(node.loss_weights) or not under_loss.isdisjoint(node.tops)
            if feeds_loss:
                under_loss.update(node.bottoms)
            if not feeds_loss or cut_off.issuperset(node.tops):
                node.runs_backward = False
                node.propagate_down = [False] * len(node.bottoms)
            pairs = zip(node.bottoms, node.propagate_down, strict=True)
            cut_off.update(blob for blob, wanted in pairs if not wanted)


def _reseed(node: Node) -> Iterator[Step]:
    """Put back the loss weights that a layer working in place overwrites as it runs backward."""

    def fill(blob: Blob, weight: float, tracer: Tracer) -> None:
        tracer.write(blob.diff_cell, full(tracer.read(blob.data_cell).shape, weight))

    for blob, weight in zip(node.tops, node.loss_weights, strict=True):
        if weight and blob.data_cell in node.in_place:
            yield Traced(partial(fill, blob, weight))


def _echo(node: Node) -> Iterator[Step]:
    """Show in a top that shares its bottom's diff what in-place layers below have made of it."""

    def copy(tracer: Tracer) -> None:
        (bottom,), (top,) = node.bottoms, node.tops
        tracer.write(top.diff_cell, tracer.read(bottom.diff_cell).reshape(*top.shape))

    passes_diff = node.runs_backward and any(node.propagate_down)
    if node.layer.only_reshapes and passes_diff and not any(node.loss_weights):
        yield Traced(copy)


def _share(param: Param, owner: Param) -> None:
    mine, theirs = param.blob, owner.blob
    at = ("param", param.number)
    sharing = f"shares `{param.spec.name}` with layer `{owner.layer.name}`"
    permissive = param.spec.share_mode == param.spec.PERMISSIVE
    if mine.count != theirs.count or (mine.shape != theirs.shape and not permissive):
        raise param.layer.error(
            f"{sharing}, but their shapes differ",
            *at,
            "name",
            label=f"{describe_shape(mine.shape)} here, {describe_shape(theirs.shape)} there",
            help="`share_mode: PERMISSIVE` allows this" if mine.count == theirs.count else None,
        )
    for name in ("lr_mult", "decay_mult"):
        if param.spec.HasField(name):
            if owner.spec.HasField(name) and getattr(owner.spec, name) != getattr(param.spec, name):
                raise param.layer.error(f"{sharing}, but gives it another `{name}`", *at, name)
            setattr(owner.spec, name, getattr(param.spec, name))
    mine.share(theirs, diff=True)
