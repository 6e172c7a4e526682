"""Merges loop nests: epilogues into their producers, and siblings that read the same data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from netrun.compiler.affine import Affine, Axis, Shape, axes, axes_in, covers
from netrun.compiler.nest import Access, Body, Buffer, Nest, Recurrence
from netrun.compiler.recomputing import LARGE
from netrun.compiler.stages import without_dead_stores

MAX_TERMS = 160
"""Larger bodies would spill registers, and take long to compile when they are unrolled."""
MAX_REPEATED_TERMS = 20
"""The same for an epilogue that is repeated for each element of a tile."""
MAX_BLOCKERS = 4
"""How many nests that it depends on a guest may look past for a host."""

Accepts = Callable[[Nest, Nest], bool]
"""The back end's say: (host, guest restated in the host's axes) -> whether to merge them."""


def fuse(nests: list[Nest], state: set[Buffer], accepts: Accepts) -> list[Nest]:
    """Merge what can be merged, and drop the stores that nobody reads any more."""
    fused: list[Nest] = []
    for nest in nests:
        if not _absorb(fused, nest, state, accepts):
            fused.append(nest)
    return without_dead_stores(fused)


def _absorb(nests: list[Nest], guest: Nest, state: set[Buffer], accepts: Accepts) -> bool:
    """Merge `guest`, which would come last, into one of `nests`. Say whether that worked."""
    if guest.accumulates or guest.halts or "dot" in guest.totals:
        return False
    # The nests that must stay before the guest, from among those passed on the way back.
    blockers: list[int] = []
    for position in reversed(range(len(nests))):
        host = nests[position]
        is_apart = guest.buffers.isdisjoint(host.buffers)
        if is_apart and guest.stage == host.stage == "main" and not host.halts:
            continue
        if host.stage != guest.stage and isinstance(guest.stage, Recurrence):
            return False
        # Ahead of the loss, what a gradient needs would take memory all through the passes.
        if host.halts and _only_spreads(guest):
            return False
        # Inside a recurrence every nest costs a meeting of the threads at every step.
        related = isinstance(host.stage, Recurrence) or guest.reads & host.buffers
        if host.stage == guest.stage and related:
            # If there are blockers, the host has to wait for them too.
            crossed = nests[position + 1 : blockers[0] + 1] if blockers else []
            if not any(_conflict(host, other, state) for other in crossed):
                merged = _merge(host, guest, accepts)
                if merged is not None and _may_insert(nests, position + len(crossed), host):
                    nests.insert(position + len(crossed) + 1, merged)
                    del nests[position]
                    return True
        if _conflict(host, guest, state):
            blockers.append(position)
            if len(blockers) > MAX_BLOCKERS:
                return False
    return False


def _only_spreads(nest: Nest) -> bool:
    return not nest.totals and any(b.argument is None and b.size >= LARGE for b in nest.writes)


def _may_insert(nests: list[Nest], position: int, nest: Nest) -> bool:
    """Whether `nest` can come after `position` without cutting a recurrence in two."""
    before, *after = (other.stage for other in nests[position : position + 2])
    return before is nest.stage or not (isinstance(before, Recurrence) and after == [before])


def _conflict(first: Nest, second: Nest, state: set[Buffer]) -> bool:
    """Whether two nests must keep their order."""
    return (
        first.conflicts_with(second)
        or (first.halts and not state.isdisjoint(second.writes))
        or (second.halts and not state.isdisjoint(first.writes))
    )


def _merge(host: Nest, guest: Nest, accepts: Accepts) -> Nest | None:
    if host.accumulates or host.halts:
        return None
    if host.is_tiled and len(guest.terms) <= MAX_REPEATED_TERMS and not guest.totals:
        copies = _one_for_each_element(host, guest)
        if copies and accepts(host, copies[0]) and all(_is_safe(host, x) for x in copies):
            return _joined(host, copies)
    elif len(host.terms) + len(guest.terms) <= MAX_TERMS:
        for aligned in _alignments(host, guest):
            if _is_safe(host, aligned) and accepts(host, aligned):
                return _joined(host, [aligned])
    return None


def _joined(host: Nest, guests: list[Nest]) -> Nest:
    body = Body()
    stores = [body.copy_store(host, store) for store in host.stores]
    body.known = {store.access: store.term for store in stores}
    stores += [body.copy_store(guest, store) for guest in guests for store in guest.stores]
    return replace(host, terms=tuple(body.terms), stores=tuple(stores))


def _one_for_each_element(host: Nest, guest: Nest) -> list[Nest]:
    """Restate a guest that reads a whole result of the host, for each element of a tile."""
    for load in guest.loads:
        tile = [store.access for store in host.stores if store.access.buffer is load.buffer]
        is_whole = _fill(tile, load.shape) and load.index == axes(*load.shape)
        if not is_whole or list(guest.axes) != axes_in(load.index):
            continue
        # Where a tile hangs over the edge, the guest's stores must fall outside too.
        edges = {
            (own, size)
            for place in tile
            for own, entry, size in zip(load.index, place.index, load.shape, strict=True)
            if not entry.fits(size)
        }
        targets = (store.access for store in guest.stores)
        if all(edges <= set(zip(x.index, x.shape, strict=True)) for x in targets):
            own_axes = [Axis(number, size) for number, size in enumerate(load.shape)]
            return [guest.substitute(dict(zip(own_axes, x.index, strict=True))) for x in tile]
    return []


def _fill(tile: list[Access], shape: Shape) -> bool:
    """Whether a tile's stores reach all of a buffer, and not just their part of a Concat."""
    if not tile or tile[0].shape != shape:
        return False
    dimensions = zip(zip(*(place.index for place in tile), strict=True), shape, strict=True)
    return all(
        min(x.lowest for x in entries) == 0 and max(x.highest for x in entries) >= size - 1
        for entries, size in dimensions
    )


def _alignments(host: Nest, guest: Nest) -> Iterator[Nest]:
    """Yield the guest restated in the host's axes, so that the two touch the same elements."""
    if guest.totals:
        alike = guest.axes == host.axes and guest.reduced == host.reduced
        if alike and "dot" not in host.totals and not set(guest.loads).isdisjoint(host.loads):
            yield guest
        return
    kept = set(host.axes) - host.reduced
    links = [store.access for store in host.stores] + ([] if host.totals else host.loads)
    for load in guest.loads:
        for link in links:
            if link.buffer is load.buffer and link.shape == load.shape:
                if link == load and set(guest.axes) == kept:
                    yield guest
                elif (mapping := _solve(load, link)) is not None:
                    named = set(axes_in(mapping.values()))
                    if mapping.keys() == set(guest.axes) and named == kept:
                        yield guest.substitute(mapping)
    if not host.totals and not guest.totals and guest.axes == host.axes:
        yield guest


def _solve(load: Access, link: Access) -> dict[Axis, Affine] | None:
    """Return the one-to-one change of axes that turns `load` into `link`, if there is one."""
    mapping = {}
    for mine, theirs in zip(load.index, link.index, strict=True):
        loops = [(axis, scale) for axis, scale in mine.terms if axis.number >= 0]
        if not loops and mine == theirs:
            continue
        if len(mine.terms) != 1 or not loops or loops[0][1] != 1 or loops[0][0] in mapping:
            return None
        axis, image = loops[0][0], theirs - mine.offset
        if not covers((image,), (axis.extent,)):
            return None
        mapping[axis] = image
    distinct = sum(len(image.terms) for image in mapping.values()) == len(axes_in(mapping.values()))
    return mapping if distinct else None


def _is_safe(host: Nest, guest: Nest) -> bool:
    """Whether no position of one nest touches what another position of the other writes."""
    written = {store.access for store in host.stores}
    if any(load.buffer in host.writes and load not in written for load in guest.loads):
        return False
    if guest.totals and not host.writes.isdisjoint(guest.reads):
        return False
    for store in guest.stores:
        for load in host.loads + guest.loads:
            if load.buffer is store.access.buffer and not _apart_or_same(load, store.access):
                return False
    return True


def _apart_or_same(load: Access, store: Access) -> bool:
    """Whether `load` is the stored element itself, or lies in another step of a recurrence."""
    if load == store:
        return True
    first, other = load.index[:1], store.index[:1]
    in_time = any(axis.number < 0 for axis in axes_in(first))
    return in_time and first[0].terms == other[0].terms and first != other
