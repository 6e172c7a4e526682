"""Reshapes the step of a recurrence so that fusion makes one kernel of its product and its cell."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from netrun.backends.cuda.products import LibraryNest
from netrun.compiler.affine import Affine, Axis
from netrun.compiler.nest import TIME, Body, Nest, Recurrence

MOST_GATES = 8


def lead_with_products(nests: Sequence[Nest]) -> Iterator[Nest]:
    """Move what comes before each step's product to the end of the step before."""
    for stage, group in itertools.groupby(nests, lambda nest: nest.stage):
        body = list(group)
        first = next((n for n, nest in enumerate(body) if "dot" in nest.totals), 0)
        if not isinstance(stage, Recurrence) or not first or stage.time.extent < 3:
            yield from body
            continue
        head, tail, last = body[:first], body[first:], stage.time.extent - 1
        shorter = Recurrence(Axis(TIME, last), stage.reverse)
        time, start, end = Affine.of(shorter.time), Affine(), Affine((), last)
        now, following = (time + 1, time) if stage.reverse else (time, time + 1)
        pieces: tuple[tuple[list[Nest], Affine, Recurrence | Literal["main"]], ...] = (
            (head, end if stage.reverse else start, "main"),
            (tail, now, shorter),
            (head, following, shorter),
            (tail, start if stage.reverse else end, "main"),
        )
        for part, when, new_stage in pieces:
            yield from (replace(x.substitute({stage.time: when}), stage=new_stage) for x in part)


def join_gates(nests: Sequence[Nest]) -> list[Nest]:
    """Where a cell reads slices of a product, have each position compute one entry of each."""
    return [_joined(nest, nests[n + 1 :]) for n, nest in enumerate(nests)]


def _joined(product: Nest, later: Sequence[Nest]) -> Nest:
    is_fusible = product.totals == ["dot"] and not isinstance(product, LibraryNest)
    if not is_fusible or not isinstance(product.stage, Recurrence):
        return product
    loads = [load for nest in later if nest.stage is product.stage for load in nest.loads]
    for store, load in itertools.product(product.stores, loads):
        if load.buffer is store.access.buffer and load.shape == store.access.shape:
            for written, read in zip(store.access.index, load.index, strict=True):
                if len(written.terms) == len(read.terms) == 1 and written.axes[0].number != TIME:
                    (whole,), (gate,) = written.axes, read.axes
                    count, rest = divmod(whole.extent, gate.extent)
                    if 1 < count <= MOST_GATES and not rest:
                        return _unrolled(product, whole, gate.extent)
    return product


def _unrolled(nest: Nest, axis: Axis, width: int) -> Nest:
    within, body = Affine.of(Axis(axis.number, width)), Body()
    gates = [nest.substitute({axis: within + start}) for start in range(0, axis.extent, width)]
    stores = tuple(body.copy_store(gate, store) for gate in gates for store in gate.stores)
    return replace(gates[0], terms=tuple(body.terms), stores=stores)
