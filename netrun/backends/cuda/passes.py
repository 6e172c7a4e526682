"""The way from a Function to a list of nests, each a kernel or a library's call."""

from __future__ import annotations

from netrun.backends.cuda.cells import join_gates, lead_with_products
from netrun.backends.cuda.channels_last import use_channels_last
from netrun.backends.cuda.gathering import gathered, without_zeroing
from netrun.backends.cuda.products import LibraryNest, as_convolution, as_matrix_product, is_large
from netrun.compiler.factors import FactorGatherer
from netrun.compiler.fusion import fuse
from netrun.compiler.graph import Function
from netrun.compiler.lookups import fold_lookups
from netrun.compiler.lowering import Program, lower
from netrun.compiler.nest import Buffer, Nest
from netrun.compiler.primitives import Contract
from netrun.compiler.rewrites import gather_in_place_of_scatter
from netrun.compiler.stages import hoist_steady_work, keep_one_step, write_through
from netrun.compiler.value import Value

MOST_TOTALS = 8
"""Each takes a block's worth of shared memory."""


def plan_program(function: Function, has_cudnn: bool, has_cublas: bool) -> Program:
    program = lower(function.rewritten(FactorGatherer(), fold_lookups, _gather_if_small))
    nests = without_zeroing(program.nests)
    if has_cudnn:
        nests = list(use_channels_last(list(map(as_convolution, nests))))
    if has_cublas:
        nests = [part for nest in nests for part in as_matrix_product(nest)]
    nests = [nest if isinstance(nest, LibraryNest) else gathered(nest) for nest in nests]
    nests = hoist_steady_work(list(lead_with_products(nests)), program.steady)
    nests = fuse(nests, program.state, _is_worth_fusing)
    if (joined := join_gates(nests)) != nests:
        nests = fuse(joined, program.state, _is_worth_fusing)
    nests = write_through(nests, program.state, is_plain=lambda buffer: True)
    return Program(keep_one_step(nests, _one_step), program.state, program.steady)


def _gather_if_small(value: Value) -> Value:
    """cuDNN knows a convolution's gradient only in its first form."""
    match value.primitive:
        case Contract(left, right, out) if not is_large(left, right, out):
            return gather_in_place_of_scatter(value)
    return value


def _is_worth_fusing(host: Nest, guest: Nest) -> bool:
    return not isinstance(host, LibraryNest) and len(host.totals + guest.totals) <= MOST_TOTALS


def _one_step(stack: Buffer) -> Buffer:
    return Buffer((1, *stack.shape[1:]), stack.dtype)
