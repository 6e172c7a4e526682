"""Blobs: pycaffe's pairs of data and diff."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from netrun.cell import Cell, Role, Shape
from netrun.errors import NetrunError
from netrun.mirror import Device

MAX_AXES = 32
DLPACK_CPU, DLPACK_CUDA = 1, 2
MAX_COUNT = 2**31 - 1


class NotAssignable(NetrunError, AttributeError):
    """pycaffe raises an AttributeError here."""


class Blob:
    """An array and its gradient, both float32 in C order.

    `data` and `diff` are live: what a script writes to them, now or later, the next pass reads.
    """

    def __init__(self, shape: Shape = (0,), role: Role = "data", data: Cell | None = None) -> None:
        self.data_cell = data or Cell(shape, role)
        self.diff_cell = Cell(self.data_cell.shape, "diff", leader=self.data_cell)
        self.device: Device | None = None
        """The GPU of its net, if that has one."""
        # Set where a param is shared with one of another shape.
        self._alias_shape: Shape | None = None

    def __repr__(self) -> str:
        return f"<Blob {describe_shape(self.shape)}>"

    def __reduce__(self) -> NoReturn:
        raise NetrunError("a blob cannot be copied or pickled", help="take `blob.data.copy()`")

    def __dlpack__(self, **options: Any) -> Any:
        """Share the data, where the net has it, with another array library."""
        if self.device is None:
            return self.data.__dlpack__(**options)
        array = self.data_cell.lend_on(self.device)
        with self.device.active():
            return array.reshape(self.shape).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (DLPACK_CPU, 0) if self.device is None else (DLPACK_CUDA, self.device.number)

    @property
    def __cuda_array_interface__(self) -> Any:
        if self.device is None:
            raise AttributeError("the blob's net is not on a GPU")
        array = self.data_cell.lend_on(self.device)
        with self.device.active():
            return array.reshape(self.shape).__cuda_array_interface__

    @property
    def data(self) -> np.ndarray:
        return self._lend(self.data_cell)

    @data.setter
    def data(self, values: object) -> None:
        raise NotAssignable("cannot replace a blob's data", help="write `blob.data[...] = values`")

    @property
    def diff(self) -> np.ndarray:
        return self._lend(self.diff_cell)

    @diff.setter
    def diff(self, values: object) -> None:
        raise NotAssignable("cannot replace a blob's diff", help="write `blob.diff[...] = values`")

    @property
    def shape(self) -> Shape:
        return self.data_cell.shape if self._alias_shape is None else self._alias_shape

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def num(self) -> int:
        return self._legacy_size(0)

    @property
    def channels(self) -> int:
        return self._legacy_size(1)

    @property
    def height(self) -> int:
        return self._legacy_size(2)

    @property
    def width(self) -> int:
        return self._legacy_size(3)

    def reshape(self, *shape: int) -> None:
        """Change the shape. The flat contents stay, unless the blob outgrows its storage."""
        if shape == self.shape:
            return
        shape = _checked(shape, "reshape a blob")
        for cell in (self.data_cell, self.diff_cell):
            if cell.debtor is not None and math.prod(shape) <= self.count:
                cell.read()
        self._alias_shape = None
        self.data_cell.resize(shape)

    def share(self, owner: Blob, *, diff: bool) -> None:
        """Use the data of `owner`, and perhaps its diff, from now on. The counts must be equal."""
        shape = self.shape
        self.data_cell = owner.data_cell
        if diff:
            self.diff_cell = owner.diff_cell
        self._alias_shape = None if shape == owner.data_cell.shape else shape

    def _lend(self, cell: Cell) -> np.ndarray:
        array = cell.lend()
        return array if self._alias_shape is None else array.reshape(self._alias_shape)

    def _legacy_size(self, axis: int) -> int:
        if len(self.shape) > 4:
            raise NetrunError(
                f"a blob of shape {describe_shape(self.shape)} has no num, channels, height, width",
                help="use `shape`",
            )
        return (*self.shape, 1, 1, 1, 1)[axis]


class BlobVec(list[Blob]):
    """A layer's params."""

    def __init__(self, blobs: Iterable[Blob] = ()) -> None:
        super().__init__(blobs)
        self.on_replace: Callable[[], object] = lambda: None

    def add_blob(self, *shape: int) -> None:
        """Append a param that is all zeros."""
        self.append(Blob(_checked(shape, "add a blob"), "weights"))

    def __setitem__(self, index: Any, blob: Any) -> None:
        if not isinstance(blob, Blob):
            raise NetrunError(
                f"a param cannot be replaced by a `{type(blob).__name__}`",
                help=f"to copy values into it, write `params[{index}].data[...] = values`",
            )
        super().__setitem__(index, blob)
        self.on_replace()


def _checked(sizes: Shape, action: str) -> Shape:
    try:
        shape = tuple(map(operator.index, sizes))
    except TypeError:
        raise NetrunError(
            f"cannot {action}: the sizes must be whole numbers, not {', '.join(map(repr, sizes))}",
            help="unpack a shape with `*shape`, and divide sizes with `//`",
        ) from None
    if (problem := shape_problem(shape)) is not None:
        raise NetrunError(f"cannot {action}: {problem}")
    return shape


def describe_shape(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"


def shape_problem(shape: Shape) -> str | None:
    """Say why no blob can have this shape, if none can. The limits are Caffe's."""
    if len(shape) > MAX_AXES:
        return f"{len(shape)} axes are more than the limit of {MAX_AXES}"
    if any(size < 0 for size in shape):
        return f"the shape {describe_shape(shape)} has a negative size"
    if math.prod(size or 1 for size in shape) > MAX_COUNT:
        return f"the shape {describe_shape(shape)} has more than {MAX_COUNT:,} elements"
    return None
