"""A kernel: a nest whose accesses are offsets from its arguments. It alone determines the code."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from netrun.backends.cpu.layout import Layout, Location
from netrun.compiler.affine import Affine, Axis, axes_in
from netrun.compiler.nest import Access, Buffer, Inside, Nest, Region, Total
from netrun.compiler.primitives import Constant, DType, Iota, Map


@dataclass(frozen=True)
class Address:
    argument: int
    location: Location
    guards: tuple[Inside, ...]
    """Where one of these fails, a load gives 0, and the buffer is not touched."""
    padded: bool
    """Whether a last, partial vector may be accessed whole."""
    picked: int | None
    """The term that gives the value of the PICKED axis."""
    picked_by_lane: bool


class Operation(NamedTuple):
    what: Constant | Iota | Inside | Map | Total | Address
    arguments: tuple[int, ...]
    dtype: DType


class Share(NamedTuple):
    """Task n must do the nth group of `rows` positions of `axis`, and nothing else."""

    axis: Axis
    rows: int


@dataclass(frozen=True)
class Kernel:
    """As a Nest, but equal for any two nests that need the same code."""

    axes: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    serial: tuple[Axis, ...]
    lane: Axis | None
    operations: tuple[Operation, ...]
    stores: tuple[tuple[Address, int], ...]
    accumulates: bool
    share: Share | None
    is_chunk: bool
    """Whether it is part of a Region. Each task is then one chunk."""
    runs_errands: bool
    """Whether it has one more argument: a table of what to prefetch."""

    @cached_property
    def loads(self) -> list[Address]:
        return [op.what for op in self.operations if isinstance(op.what, Address)]

    @cached_property
    def addresses(self) -> list[Address]:
        return [*self.loads, *(address for address, _ in self.stores)]

    @cached_property
    def guards(self) -> list[Inside]:
        tests = [op.what for op in self.operations if isinstance(op.what, Inside)]
        return list(dict.fromkeys([*tests, *(g for x in self.addresses for g in x.guards)]))

    @cached_property
    def works_in_place(self) -> bool:
        written = {address.argument for address, _ in self.stores}
        return any(load.argument in written for load in self.loads)

    @cached_property
    def totals(self) -> list[int]:
        return [n for n, op in enumerate(self.operations) if isinstance(op.what, Total)]

    @cached_property
    def factors(self) -> list[Address]:
        """The two operands, if the kernel is a contraction."""
        products = [op for op in self.operations if op.what == Total("dot")]
        loads = [self.operations[n].what for op in products for n in op.arguments]
        return [load for load in loads if isinstance(load, Address)]

    @cached_property
    def needs_masks(self) -> bool:
        """Whether the lanes past the end of the lane axis could do harm."""
        return self.lane in self.reduced or any(
            address.picked_by_lane or (address.location.mentions(self.lane) and not address.padded)
            for address in self.addresses
        )


def make_kernel(
    nest: Nest,
    layouts: Mapping[Buffer, Layout],
    lanes: int,
    share: Share | None,
    runs_errands: bool = False,
) -> tuple[Kernel, list[Buffer]]:
    """Return the kernel of a nest, and the buffers that are its arguments."""
    nest = _summed_by_blocks(nest, layouts, lanes)
    buffers = list(dict.fromkeys(access.buffer for access in nest.accesses))

    def address(access: Access, picked: tuple[int, ...], stored: bool = False) -> Address:
        layout = layouts[access.buffer]
        location = layout.locate(access, lanes)
        sizes = zip(access.index, access.shape, strict=True)
        # Generated code has no other bounds checks than these guards.
        guards = tuple(Inside(entry, size) for entry, size in sizes if not entry.fits(size))
        whole_blocks = layout.is_cut and _fills_blocks(location, nest.lane, lanes)
        return Address(
            buffers.index(access.buffer),
            location,
            guards,
            padded=whole_blocks and (not stored or _ends_the_blocks(access, nest.lane, layout)),
            picked=picked[0] if picked else None,
            picked_by_lane=any(nest.varies(term, nest.lane) for term in picked),
        )

    operations = tuple(
        Operation(address(what, arguments), (), dtype)
        if isinstance(what, Access)
        else Operation(what, arguments, dtype)
        for what, arguments, dtype in nest.terms
    )
    stores = tuple((address(s.access, s.arguments, stored=True), s.term) for s in nest.stores)
    reduced, serial = tuple(sorted(nest.reduced)), tuple(sorted(nest.serial))
    kernel = Kernel(
        nest.axes,
        reduced,
        serial,
        nest.lane,
        operations,
        stores,
        nest.accumulates,
        share,
        isinstance(nest.stage, Region),
        runs_errands,
    )
    return _coalesced(kernel), buffers


def _summed_by_blocks(nest: Nest, layouts: Mapping[Buffer, Layout], lanes: int) -> Nest:
    """Where a product's innermost loop crosses blocks, make it two, whose addresses are linear."""
    inner = max(nest.reduced, default=None)
    if "dot" not in nest.totals or inner is None or inner == nest.lane or inner.extent % lanes:
        return nest
    if not any(layouts[x.buffer].locate(x, lanes).cut.coefficient(inner) for x in nest.loads):
        return nest
    block, within = (
        Axis(inner.number, inner.extent // lanes),
        Axis(max(nest.axes).number + 1, lanes),
    )
    return nest.substitute({inner: Affine.of(block) * lanes + Affine.of(within)})


def _fills_blocks(location: Location, lane: Axis | None, lanes: int) -> bool:
    """Whether each vector is one block."""
    rest = location.linear.without(lane)
    steps = (rest.offset, *(scale for _, scale in rest.terms))
    return location.is_contiguous(lane) and all(step % lanes == 0 for step in steps)


def _ends_the_blocks(access: Access, lane: Axis | None, layout: Layout) -> bool:
    """Whether nothing but padding lies past the end of the lane axis."""
    return lane is not None and all(
        entry.without(lane).lowest + lane.extent == size == layout.size
        for entry, size in zip(access.index, access.shape, strict=True)
        if entry.coefficient(lane)
    )


def _coalesced(kernel: Kernel) -> Kernel:
    """Merge axes that always move together, such as the rows and columns of whole planes."""
    while (pair := next(_mergeable_axes(kernel), None)) is not None:
        kernel = _merged(kernel, *pair)
    return kernel


def _mergeable_axes(kernel: Kernel) -> Iterator[tuple[Axis, Axis]]:
    entries = [op.what.entry for op in kernel.operations if isinstance(op.what, Iota | Inside)]
    for address in kernel.addresses:
        entries += [address.location.linear, *(guard.entry for guard in address.guards)]
    fixed = [*kernel.serial, *axes_in(address.location.cut for address in kernel.addresses)]
    fixed += [kernel.share.axis] if kernel.share else []
    free = [axis for axis in kernel.axes if axis not in fixed]
    for outer, inner in itertools.permutations(free, 2):
        alike = (outer in kernel.reduced) == (inner in kernel.reduced) and outer != kernel.lane
        if alike and all(
            e.coefficient(outer) == e.coefficient(inner) * inner.extent for e in entries
        ):
            yield outer, inner


def _merged(kernel: Kernel, outer: Axis, inner: Axis) -> Kernel:
    both = Axis(inner.number, outer.extent * inner.extent)
    change = {outer: Affine(), inner: Affine.of(both)}

    def renamed(old: tuple[Axis, ...]) -> tuple[Axis, ...]:
        return tuple(both if axis == inner else axis for axis in old if axis != outer)

    return replace(
        _map_entries(kernel, lambda entry: entry.substitute(change)),
        axes=renamed(kernel.axes),
        reduced=renamed(kernel.reduced),
        lane=both if kernel.lane == inner else kernel.lane,
    )


def _map_entries(kernel: Kernel, change: Callable[[Affine], Affine]) -> Kernel:
    def moved(address: Address) -> Address:
        linear, cut, stride = address.location
        guards = tuple(Inside(change(guard.entry), guard.size) for guard in address.guards)
        return replace(
            address, location=Location(change(linear), change(cut), stride), guards=guards
        )

    def changed(operation: Operation) -> Operation:
        what = operation.what
        if isinstance(what, Iota | Inside):
            return operation._replace(what=replace(what, entry=change(what.entry)))
        return operation._replace(what=moved(what)) if isinstance(what, Address) else operation

    stores = tuple((moved(address), term) for address, term in kernel.stores)
    return replace(kernel, operations=tuple(map(changed, kernel.operations)), stores=stores)
