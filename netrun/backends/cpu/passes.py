"""The way from a Function to a list of nests that are ready to become kernels."""

from __future__ import annotations

import math

from netrun.backends.cpu.lanes import choose_lanes
from netrun.backends.cpu.relayout import Layouts, apply_layouts
from netrun.backends.cpu.splitting import split_sum
from netrun.compiler.fusion import fuse
from netrun.compiler.graph import Function
from netrun.compiler.lookups import fold_lookups
from netrun.compiler.lowering import lower
from netrun.compiler.nest import Nest
from netrun.compiler.padding import make_padding_explicit
from netrun.compiler.rewrites import gather_in_place_of_scatter
from netrun.compiler.stages import (
    hoist_steady_work,
    in_one_step,
    one_step_buffers,
    read_from_copies,
    steady_buffers,
)
from netrun.compiler.winograd import use_winograd

REWRITES = (fold_lookups, use_winograd, gather_in_place_of_scatter, make_padding_explicit)
FEW_RESULTS = 32


def plan_nests(function: Function, lanes: int) -> tuple[list[Nest], Layouts]:
    program = lower(function.rewritten(*REWRITES))
    chosen = choose_lanes(program.nests, steady_buffers(program.nests, program.steady), lanes)
    nests, layouts = apply_layouts(program.nests, chosen, lanes)
    nests = [part for nest in nests for part in split_sum(nest, layouts, lanes)]
    nests = hoist_steady_work(nests, program.steady)

    def keeps_its_vectors(host: Nest, guest: Nest) -> bool:
        if host.lane in host.reduced and not guest.totals:
            return math.prod(axis.extent for axis in guest.axes) <= FEW_RESULTS
        locations = [layouts[access.buffer].locate(access, lanes) for access in guest.accesses]
        if host.lane is None or (host.lane in host.reduced and "argmax" in guest.totals):
            return guest.lane is None and host.lane is None
        return all(x.is_contiguous(host.lane) or not x.mentions(host.lane) for x in locations)

    nests = fuse(nests, program.state, keeps_its_vectors)
    nests = read_from_copies(
        nests, lambda a, b: layouts[a] == layouts[b] and layouts[a].suits(b.shape)
    )
    single = one_step_buffers(nests)
    # A layout that cuts across time has no meaning for a single step.
    single = {
        stack: buffer for stack, buffer in single.items() if layouts[stack].suits(buffer.shape)
    }
    for stack, buffer in single.items():
        layouts[buffer] = layouts[stack]
    return [nest.map_accesses(lambda a: in_one_step(a, single)) for nest in nests], layouts
