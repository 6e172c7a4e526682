"""The primitives: everything that a back end has to implement.

A primitive holds only settings. Its operands, shape and type belong to the `Value` that uses it.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Literal

from netrun.compiler.affine import Affine, Index


class DType(Enum):
    FLOAT = "float32"
    INT = "int32"
    BOOL = "bool"

    def __repr__(self) -> str:
        return self.value

    # Enum's own is a Python function, and every term of every nest calls it.
    __hash__ = object.__hash__


@dataclass(frozen=True, eq=False)
class Input:
    """An array that the caller supplies."""

    name: str


@dataclass(frozen=True)
class Constant:
    """Every element is `number`."""

    number: float


@dataclass(frozen=True)
class Iota:
    """`out[i] = entry(i)`."""

    entry: Affine


@dataclass(frozen=True)
class Map:
    """`out[i] = op(a[i], b[i], ...)`, for a row of the scalar op table."""

    op: str


@dataclass(frozen=True)
class View:
    """`out[i] = x[index(i)]`, or `fill` outside x: transpose, slice, broadcast, pad, windows."""

    index: Index
    fill: float = 0


@dataclass(frozen=True)
class Sum:
    """`out[index(i)] += x[i]`, dropping what lands outside. It is the gradient of `View`."""

    index: Index


@dataclass(frozen=True)
class Reshape:
    """The same elements in C order."""


@dataclass(frozen=True)
class Concat:
    axis: int


@dataclass(frozen=True)
class Max:
    """The maximum over the last `rank` axes, or the flat position of the first maximum in them.

    If there is a NaN, so is the maximum, and the position is any.
    """

    rank: int
    result: Literal["value", "position"]


@dataclass(frozen=True)
class Contract:
    """`out[out(i)] += a[left(i)] * b[right(i)]` over all positions i of the axes named.

    Reads outside an operand give zero and writes outside the result are dropped, which is how
    padding is expressed. Swapping the three roles gives the gradients.
    """

    left: Index
    right: Index
    out: Index

    @property
    def indexes(self) -> tuple[Index, Index, Index]:
        return self.left, self.right, self.out


@dataclass(frozen=True)
class Gather:
    """`out[i] = x[i, with positions[i] on axis]`. The positions must lie inside x."""

    axis: int


@dataclass(frozen=True)
class Scatter:
    """`out[i, with positions[i] on axis] += x[i]`. It is the gradient of `Gather`."""

    axis: int


@dataclass(frozen=True, eq=False)
class Carry:
    """Inside the body of a Scan, a state before each step. Its first axis is time."""


@dataclass(frozen=True)
class Scan:
    """A recurrence. Its operands are n carries, their n initial states, and what follows each.

    `carry[0] = initial[0]` and `carry[t + 1] = following[t]`, or the same from the far end.
    Entry t of `following` may depend on the carries only through their entries t.
    """

    reverse: bool


@dataclass(frozen=True)
class States:
    """One state of a Scan, as it is before or after each step. Only `after` has a gradient."""

    number: int
    side: Literal["before", "after"]


@dataclass(frozen=True, eq=False)
class History:
    """A Scan's initial state and its state after each step, in one array. Lowering makes these."""


Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Transform:
    """Multiplies each of the first axes by a small matrix, then places the result as `Sum` does.

    Only the Winograd rewrite makes these, after gradients are taken.
    """

    matrices: tuple[Matrix, ...]
    index: Index


@dataclass(frozen=True)
class Again:
    """Its operand. What is computed from this never merges with what is from the operand."""


@dataclass(frozen=True)
class Proxy:
    """The first operand, differentiated as the second, or as a constant if there is no second.

    It only steers gradients: back ends never see it.
    """


Primitive = (
    Input
    | Constant
    | Iota
    | Map
    | View
    | Sum
    | Reshape
    | Concat
    | Max
    | Contract
    | Gather
    | Scatter
    | Carry
    | Scan
    | States
    | History
    | Transform
    | Again
    | Proxy
)
