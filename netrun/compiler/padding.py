"""Make the padding of contractions and sums explicit, so that their loops need no bounds checks."""

from __future__ import annotations

from netrun.compiler.affine import Index, Shape, axes, fits
from netrun.compiler.primitives import Contract, Sum
from netrun.compiler.value import Value, node, view


def make_padding_explicit(value: Value) -> Value:
    """Pad operands that are read outside their shape, and crop results that are written there."""
    match value.primitive:
        case Sum(index) if not fits(index, value.shape):
            inside, shape, margins = enlarge(index, value.shape)
            larger = node(Sum(inside), value.operands, shape)
            return _shift(larger, margins, value.shape)
        case Contract(left, right, out) if not _all_fit(value, left, right, out):
            (a, left), (b, right) = map(_pad, value.operands, (left, right))
            out, shape, margins = enlarge(out, value.shape)
            return _shift(node(Contract(left, right, out), (a, b), shape), margins, value.shape)
    return value


def _all_fit(value: Value, *indexes: Index) -> bool:
    return all(map(fits, indexes, (x.shape for x in (*value.operands, value))))


def enlarge(index: Index, shape: Shape) -> tuple[Index, Shape, list[int]]:
    """Return the index within the smallest shape that holds it, that shape, and its margins."""
    margins = [max(0, -entry.lowest) for entry in index]
    inside = tuple(entry + margin for entry, margin in zip(index, margins, strict=True))
    sizes = zip(inside, shape, margins, strict=True)
    return inside, tuple(max(entry.highest + 1, size + m) for entry, size, m in sizes), margins


def _pad(x: Value, index: Index) -> tuple[Value, Index]:
    inside, shape, margins = enlarge(index, x.shape)
    return _shift(x, [-margin for margin in margins], shape), inside


def _shift(x: Value, offsets: list[int], shape: Shape) -> Value:
    return view(x, tuple(a + n for a, n in zip(axes(*shape), offsets, strict=True)), shape)
