"""Chooses among a library's plans: the first whose result agrees with the array back end's.

Timing them would choose better, but differently from run to run, and the bits would follow.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import cupy

from netrun.backends.array import ArrayBackend
from netrun.backends.cuda.products import LibraryNest
from netrun.compiler.affine import Affine, Axis, axes_in, flatten, positions
from netrun.compiler.nest import TIME, Access
from netrun.compiler.ops import uniform
from netrun.compiler.primitives import Contract, DType
from netrun.compiler.value import full, node
from netrun.logs import log

MOST_PLANS = 8
LARGEST_UNFOLDING = 2**25
"""The array back end unfolds a convolution's windows. Past this, it computes only a sample."""
STRICT_TOLERANCE, TF32_TOLERANCE = 1e-4, 5e-3
"""As a share of the largest result."""


class LibraryPlan(NamedTuple):
    launch: Callable[[Sequence[int], int], None]
    """Takes the addresses of the two factors and of the result, and that of a workspace."""
    workspace: int


def start_of(access: Access, time: int) -> int:
    """Return the offset, in bytes, at which a matrix begins in its buffer."""
    offset = flatten(access.index, access.shape)
    return 4 * (offset.offset + sum(n * time for axis, n in offset.terms if axis.number == TIME))


def first_sound(
    plans: Iterable[LibraryPlan], nest: LibraryNest, starts: Sequence[int], strict: bool
) -> LibraryPlan | None:
    """Try the plans on random numbers. The operands begin `starts` bytes into their buffers."""
    accesses, sample = _sampled(nest)
    *factors, expected = _reference(accesses)
    limit = float(abs(expected).max()) * (STRICT_TOLERANCE if strict else TF32_TOLERANCE)
    result = cupy.empty(nest.stores[0].access.shape, "float32")
    for plan in itertools.islice(plans, MOST_PLANS):
        result.fill(math.nan)
        arrays = zip((*factors, result), starts, strict=True)
        try:
            workspace = cupy.empty(plan.workspace, "uint8")
            plan.launch([array.data.ptr + start for array, start in arrays], workspace.data.ptr)
        except (MemoryError, RuntimeError, ValueError) as error:
            log.warning("A library's plan does not run, and is not used: %s: %s", nest.call, error)
            continue
        if (abs(result[sample] - expected) <= limit).all():
            return plan
        log.warning("A library's plan gives wrong results, and is not used: %s", nest.call)
    return None


def _reference(accesses: Sequence[Access]) -> list[cupy.ndarray]:
    """Return two random factors and their contraction."""
    factors = tuple(
        uniform(access.shape, full((), key, DType.INT)) - 0.5
        for key, access in enumerate(accesses[:2])
    )
    product = node(Contract(*(access.index for access in accesses)), factors, accesses[2].shape)
    return list(map(cupy.ascontiguousarray, ArrayBackend(cupy).evaluate([*factors, product], {})))


def _sampled(nest: LibraryNest) -> tuple[list[Access], tuple[slice, ...]]:
    """Return the accesses that compute a part of the result, and the slices that pick that part."""
    accesses, target = list(nest.accesses), nest.stores[0].access
    sample, index, shape = [], [], []
    for entry, size in zip(target.index, target.shape, strict=True):
        own = [axis for axis in entry.axes if axis.number == TIME or axis.extent == size]
        if all(axis.number == TIME for axis in entry.axes):
            part, entry, size = slice(entry.offset, entry.offset + 1), Affine(), 1
            accesses = [access.substitute(dict.fromkeys(own, entry)) for access in accesses]
        elif len(entry.terms) != 1 or not own:
            part = slice(None)
        else:
            unfolded = (axes_in(x.index) for x in accesses if own[0] in axes_in(x.index))
            step = math.ceil(max(map(positions, unfolded)) / LARGEST_UNFOLDING)
            part, size = slice(None, None, step), math.ceil(size / step)
            entry = Affine.of(Axis(own[0].number, size))
            accesses = [access.substitute({own[0]: entry * step}) for access in accesses]
        sample.append(part)
        index.append(entry)
        shape.append(size)
    return [*accesses[:2], Access(target.buffer, tuple(shape), tuple(index))], tuple(sample)
