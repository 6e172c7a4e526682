"""What all layers have in common, and the layers that run as Python code."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from netrun.blob import Blob, describe_shape
from netrun.cell import Cell, Shape
from netrun.errors import NetrunError
from netrun.formats.diagnostics import Place
from netrun.formats.registered import read_block
from netrun.proto import caffe_pb2

MANY = 2**31
"""As the upper end of a range of bottoms or tops: any number."""


class BaseLayer:
    """One layer of a net: its settings, its place in the prototxt and its params."""

    bottom_count: ClassVar[tuple[int, int]] = (0, MANY)
    top_count: ClassVar[tuple[int, int]] = (1, 1)
    is_loss: ClassVar[bool] = False
    """Whether the first top has a loss weight of 1 by default, and need not be named."""
    shares_data: ClassVar[bool] = False
    """Whether the tops are the bottom itself, so that a write to one shows in all."""
    only_reshapes: ClassVar[bool] = False
    """Whether the top's data and diff are the bottom's in another shape."""
    own_block: ClassVar[str | None] = None
    """The name of the block of settings that was registered with the type."""
    rank, ranks = 0, 1
    """Which of how many processes that train together this copy of the layer is in."""

    def __init__(self, spec: caffe_pb2.LayerParameter, place: Place) -> None:
        self.spec, self.place = spec, place
        self.name, self.type = spec.name, spec.type
        self.blobs: list[Blob] = []
        self.statistics: set[int] = set()
        """The numbers of the blobs that the layer maintains itself, and no solver may change."""
        if self.own_block is not None:
            try:
                self.param: Any = read_block(spec, self.own_block)
            except NetrunError as error:
                raise self.error(error.message, self.own_block) from None

    def __repr__(self) -> str:
        return f"<{self.type} layer {self.name!r}>"

    @property
    def training(self) -> bool:
        return self.spec.phase == caffe_pb2.TRAIN

    def progress(self) -> Mapping[str, Any]:
        """Return the numbers and arrays, other than params, that the next passes depend on."""
        return {}

    def resume(self, progress: Mapping[str, Any]) -> None:
        """Go on from what `progress` returned, perhaps in another process."""

    def error(
        self, message: str, *at: str | int, label: str | None = None, help: str | None = None
    ) -> NetrunError:
        """Return an error that reads "layer `name` <message>" and points at the field `at`."""
        return self.place.at(*at).error(f"layer `{self.name}` {message}", label=label, help=help)

    def bad_bottom(
        self, number: int, shape: Shape, needs: str, help: str | None = None
    ) -> NetrunError:
        """Return an error that says what the layer `needs`, and shows the bottom's shape."""
        label = f"has the shape {describe_shape(shape)}"
        return self.error(f"needs {needs}", "bottom", number, label=label, help=help)

    def check_same_shapes(self, shapes: Sequence[Shape]) -> None:
        """Refuse bottoms of these shapes unless they are all alike."""
        for number, shape in enumerate(shapes):
            if shape != shapes[0]:
                needs = f"bottoms of one shape, and the first is {describe_shape(shapes[0])}"
                raise self.bad_bottom(number, shape, needs)

    def positive(self, block: str, name: str) -> int:
        """Return the setting `name` of `block`, which must be at least 1."""
        number: int = getattr(getattr(self.spec, block), name)
        if number < 1:
            raise self.error(f"needs a `{name}` of at least 1 in its `{block}`", block, name)
        return number

    def finite(self, block: str, name: str) -> float:
        """Return the setting `name` of `block`, which must be neither infinite nor NaN."""
        number: float = getattr(getattr(self.spec, block), name)
        if not math.isfinite(number):
            raise self.error(f"needs a finite `{name}`", block, name)
        return number

    def pair(self, block: str, both: str | None, stem: str) -> list[str]:
        """Name the fields that give a setting for rows and columns, or none if it is absent.

        They are `stem_h` and `stem_w`, or else twice the field `both`.
        """
        given, names = getattr(self.spec, block).HasField, [f"{stem}_h", f"{stem}_w"]
        spelled = list(filter(given, names))
        if both and given(both):
            if spelled:
                raise self.error(f"sets both `{both}` and `{spelled[0]}`", block, spelled[0])
            return [both, both]
        if len(spelled) == 1:
            raise self.error(f"needs both `{names[0]}` and `{names[1]}`", block, spelled[0])
        return spelled

    def axis(self, axis: int, shape: Shape, *at: str | int) -> int:
        """Return `axis` counted from the front of `shape`. It was set by the field `at`."""
        if not -len(shape) <= axis < len(shape):
            raise self.no_axis(axis, shape, *at)
        return axis % len(shape)

    def no_axis(self, axis: int, shape: Shape, *at: str | int) -> NetrunError:
        label = f"its bottom has the shape {describe_shape(shape)}"
        return self.error(f"has no axis {axis} to work on", *at, label=label)

    def span(self, first: int, shape: Shape, block: str) -> int:
        """Return `num_axes` of `block`: how many axes it takes from `first` on, -1 being all."""
        count: int = getattr(self.spec, block).num_axes
        if not -1 <= count <= len(shape) - first:
            label = f"its bottom has the shape {describe_shape(shape)}"
            message = f"cannot take {count} axes from axis {first} on"
            raise self.error(message, block, "num_axes", label=label)
        return len(shape) - first if count == -1 else count


class HostLayer(BaseLayer):
    """A layer that runs as Python code on whole blobs, between the compiled parts of a pass."""

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Called once, when the net is built."""

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Give the tops their shapes. Called after `setup` and before each `forward`."""

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Write the data of the tops."""

    def backward(
        self, top: Sequence[Blob], propagate_down: Sequence[bool], bottom: Sequence[Blob]
    ) -> None:
        """Write the diffs of the bottoms that ask for one, and add to those of the params."""

    def refuse_in_place(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        for number, blob in enumerate(top):
            if blob in bottom:
                help = "give the top a name of its own"
                raise self.error("cannot work in place", "top", number, help=help)

    def overrides(self, *methods: str) -> bool:
        """Whether any of these methods does something. A pass need not stop for the others."""
        return any(getattr(type(self), name) is not getattr(HostLayer, name) for name in methods)


def contents(cell: Cell) -> np.ndarray:
    """Return a cell's array for a host layer to read, which passes write from now on."""
    cell.need()
    return cell.read()
