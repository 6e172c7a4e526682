"""The way from a Function to a list of nests that are ready to become kernels."""

from __future__ import annotations

from functools import partial

from netrun.backends.cpu.lanes import choose_lanes
from netrun.backends.cpu.layout import PLAIN
from netrun.backends.cpu.regions import form_regions
from netrun.backends.cpu.relayout import Layouts, apply_layouts, uncut_stacks
from netrun.backends.cpu.splitting import split_sum
from netrun.backends.cpu.staggering import staggered_layouts
from netrun.compiler.affine import positions
from netrun.compiler.factors import FactorGatherer
from netrun.compiler.fusion import fuse
from netrun.compiler.graph import Function, merger
from netrun.compiler.lookups import fold_lookups
from netrun.compiler.lowering import lower
from netrun.compiler.nest import Buffer, Nest
from netrun.compiler.padding import make_padding_explicit
from netrun.compiler.recomputing import recompute_for_gradients
from netrun.compiler.rewrites import gather_in_place_of_scatter, roots_in_place_of_powers
from netrun.compiler.stages import (
    hoist_steady_work,
    keep_one_step,
    read_from_copies,
    steady_buffers,
    write_through,
)
from netrun.compiler.thinning import thin_strided_products
from netrun.compiler.winograd import use_winograd

FEW_RESULTS = 32
"""After a sum across the lanes an epilogue is scalar code, which only so many results repay."""


def plan_nests(function: Function, lanes: int, threads: int) -> tuple[list[Nest], Layouts]:
    function = thin_strided_products(function).rewritten(
        roots_in_place_of_powers,
        FactorGatherer(),
        fold_lookups,
        gather_in_place_of_scatter,
        partial(use_winograd, steady={function.inputs[number] for number in function.steady}),
        make_padding_explicit,
        merger(),
    )
    program = lower(recompute_for_gradients(function))
    chosen = choose_lanes(program.nests, steady_buffers(program.nests, program.steady), lanes)
    nests, layouts = apply_layouts(program.nests, chosen, lanes)
    nests = [part for nest in nests for part in split_sum(nest, layouts, lanes)]
    nests = hoist_steady_work(nests, program.steady)
    nests = fuse(nests, program.state, partial(_keeps_its_vectors, layouts, lanes))
    nests = read_from_copies(nests, partial(_lie_alike, layouts))
    nests = write_through(nests, program.state, lambda buffer: layouts[buffer] == PLAIN)
    nests = keep_one_step(nests, partial(_one_step, layouts))
    layouts.update(dict.fromkeys(uncut_stacks(nests, layouts, lanes), PLAIN))
    nests = form_regions(nests, layouts, lanes, threads)
    layouts.update(staggered_layouts(nests, layouts, lanes))
    return nests, layouts


def _keeps_its_vectors(layouts: Layouts, lanes: int, host: Nest, guest: Nest) -> bool:
    """Whether `guest` is as well off with the lanes of `host` as with its own."""
    if host.lane in host.reduced and not guest.totals:
        return positions(guest.axes) <= FEW_RESULTS
    if host.lane is None:
        return guest.lane is None
    if host.lane in host.reduced and "argmax" in guest.totals:
        return False
    locations = (layouts[access.buffer].locate(access, lanes) for access in guest.accesses)
    return all(x.is_contiguous(host.lane) or not x.mentions(host.lane) for x in locations)


def _lie_alike(layouts: Layouts, first: Buffer, second: Buffer) -> bool:
    return layouts[first] == layouts[second] and layouts[first].suits(second.shape)


def _one_step(layouts: Layouts, stack: Buffer) -> Buffer | None:
    entry = Buffer((1, *stack.shape[1:]), stack.dtype)
    layouts[entry] = layouts[stack]
    # A layout that cuts across time has no meaning for a single step.
    return entry if layouts[stack].suits(entry.shape) else None
