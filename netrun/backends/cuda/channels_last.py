"""Puts the channels last in the buffers of cuDNN's convolutions, and in those around them.

In Caffe's order cuDNN would transpose every operand in every call.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from netrun.backends.cuda.products import LibraryNest
from netrun.compiler.affine import Shape, axes
from netrun.compiler.nest import Access, Buffer, Nest, Recurrence, copy_nest

_Item = TypeVar("_Item")


def use_channels_last(nests: Sequence[Nest]) -> Iterator[Nest]:
    """Every LibraryNest must be a convolution."""
    moved = {old: Buffer(_turned(old.shape), old.dtype) for old in _movable(nests)}
    copies: dict[tuple[Buffer, Shape], Buffer] = {}

    def relocated(access: Access, buffer: Buffer) -> Access:
        return Access(buffer, _turned(access.shape), _turned(access.index))

    for nest in nests:
        if not isinstance(nest, LibraryNest):
            yield nest.map_accesses(
                lambda a: relocated(a, moved[a.buffer]) if a.buffer in moved else a
            )
            continue
        homes: dict[Access, Access] = {}
        copy_back = []
        for access in nest.accesses:
            buffer, shape = key = access.buffer, access.shape
            if buffer in moved or _is_either_order(shape):
                homes[access] = relocated(access, moved.get(buffer, buffer))
                continue
            if key not in copies:
                copies[key] = Buffer(_turned(shape), buffer.dtype)
                plain = replace(access, index=axes(*shape))
                if access in nest.loads:
                    yield copy_nest(plain, relocated(plain, copies[key]))
                else:
                    copy_back.append(copy_nest(relocated(plain, copies[key]), plain))
            homes[access] = relocated(access, copies[key])
        yield nest.map_accesses(homes.__getitem__)
        yield from copy_back


def _movable(nests: Sequence[Nest]) -> set[Buffer]:
    """Return the scratch buffers that meet a convolution's in some nest, and so on outwards."""
    fixed: set[Buffer] = set()
    neighbours: defaultdict[Buffer, set[Buffer]] = defaultdict(set)
    for nest in nests:
        for access in nest.accesses:
            buffer = access.buffer
            is_reshaped = access.shape != buffer.shape
            if is_reshaped or buffer.argument is not None or isinstance(nest.stage, Recurrence):
                fixed.add(buffer)
            alike = (x.buffer for x in nest.accesses if len(x.shape) == len(buffer.shape))
            neighbours[buffer].update(alike)
    found: set[Buffer] = set()
    reached = {x.buffer for nest in nests if isinstance(nest, LibraryNest) for x in nest.accesses}
    while reached := reached - fixed - found:
        found |= reached
        reached = set().union(*(neighbours[buffer] for buffer in reached))
    return found


def _is_either_order(shape: Shape) -> bool:
    return shape[1] == 1 or set(shape[2:]) == {1}


def _turned(items: tuple[_Item, ...]) -> tuple[_Item, ...]:
    return (items[0], *items[2:], items[1])
