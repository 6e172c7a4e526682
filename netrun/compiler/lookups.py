"""Folds a small lookup table into the product that reads it.

`table[rows] @ w` is `(table @ w)[rows]`, which is far less work if the table has fewer rows than
are looked up, as a character model's has. The product's two gradients shrink in the same way.
"""

from __future__ import annotations

from typing import NamedTuple

from netrun.compiler.affine import Affine, Axis, Index, axes, axes_in, covers
from netrun.compiler.primitives import Contract, Gather, Reshape, Scatter, View
from netrun.compiler.value import Value, broadcast, node

LEAST_SAVING = 2


class _Rows(NamedTuple):
    """Row numbers, as a column, into a table with `height` rows."""

    numbers: Value
    height: int

    def gather(self, table: Value) -> Value:
        shape = (self.numbers.shape[0], table.shape[1])
        return node(Gather(0), (table, broadcast(self.numbers, shape)), shape)

    def scatter(self, x: Value) -> Value:
        x = x.reshape(self.numbers.shape[0], -1)
        operands = (x, broadcast(self.numbers, x.shape))
        return node(Scatter(0), operands, (self.height, x.shape[1]))


def fold_lookups(value: Value) -> Value:
    match value.primitive, value.operands:
        case Contract(left, right, out), (a, b):
            if (found := _looked_up(a)) and _maps_rows(left, a, right, out, value):
                table, rows = found
                row, shape = _row_axis(rows, left, right), (rows.height, value.shape[-1])
                product = node(Contract((row, left[-1]), right, (row, out[-1])), (table, b), shape)
                return rows.gather(product).reshape(*value.shape)
            if (found := _looked_up(b)) and _sums_rows(left, a, right, b, out):
                table, rows = found
                row = _row_axis(rows, left, right)
                primitive = Contract((row, left[-1]), (row, right[-1]), out)
                return node(primitive, (rows.scatter(a), table), value.shape)
        case Scatter(0), (x, positions) if (scattered := _rows(positions, value)) is not None:
            product = _unshaped(x)
            if isinstance(product.primitive, Contract):
                left, right, out = (
                    product.primitive.left,
                    product.primitive.right,
                    product.primitive.out,
                )
                a, b = product.operands
                if _maps_rows(left, a, right, out, product):
                    row = _row_axis(scattered, left, right)
                    primitive = Contract((row, left[-1]), right, (row, out[-1]))
                    return node(primitive, (scattered.scatter(a), b), value.shape)
    return value


def _row_axis(rows: _Rows, *indexes: Index) -> Affine:
    return Affine.of(Axis(max(axes_in(*indexes)).number + 1, rows.height))


def _unshaped(x: Value) -> Value:
    """Look through a reshape that keeps the last axis."""
    if isinstance(x.primitive, Reshape) and x.operands[0].shape[-1:] == x.shape[-1:]:
        return x.operands[0]
    return x


def _looked_up(x: Value) -> tuple[Value, _Rows] | None:
    x = _unshaped(x)
    if x.primitive != Gather(0):
        return None
    table, positions = x.operands
    rows = _rows(positions, table)
    return None if rows is None else (table, rows)


def _rows(positions: Value, table: Value) -> _Rows | None:
    """Return the row numbers, if `positions` picks whole rows of a table that is small enough."""
    if positions.ndim != 2 or table.shape[0] * LEAST_SAVING > positions.shape[0]:
        return None
    if positions.primitive != View((axes(*positions.shape)[0], Affine())):
        return None
    return _Rows(positions.operands[0], table.shape[0])


def _is_whole(index: Index, x: Value) -> bool:
    """Whether each entry of `index` is an axis of its own that spans that dimension of x."""
    own_axes = len(axes_in(index)) == sum(size > 1 for size in x.shape)
    pairs = zip(index, x.shape, strict=True)
    return own_axes and all(
        covers((entry,), (size,)) and len(entry.terms) < 2 and not entry.offset
        for entry, size in pairs
    )


def _maps_rows(left: Index, a: Value, right: Index, out: Index, result: Value) -> bool:
    """Whether the contraction multiplies each row of `a` by the same matrix."""
    same_rows = left[:-1] == out[:-1] and set(axes_in(left[:-1])).isdisjoint(axes_in(right))
    return same_rows and _is_whole(left, a) and _is_whole(out, result)


def _sums_rows(left: Index, a: Value, right: Index, b: Value, out: Index) -> bool:
    """Whether the contraction sums the outer products of the rows of `a` and `b`."""
    same_rows = left[:-1] == right[:-1] and set(axes_in(left[:-1])).isdisjoint(axes_in(out))
    return same_rows and _is_whole(left, a) and _is_whole(right, b)
