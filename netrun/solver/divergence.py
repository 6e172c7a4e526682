"""Stops training at a NaN or an infinity, and finds the layer where it began."""

from __future__ import annotations

import math

import numpy as np

from netrun.backends.array import ArrayBackend
from netrun.compiler import Value, reduce_sum, to_float
from netrun.compiler.graph import inputs_of, simplify
from netrun.errors import NetrunError
from netrun.net.assembly import Assembly
from netrun.net.node import Node
from netrun.net.pipeline import Traced
from netrun.net.tracer import Tracer

_REMEDY = "lower `base_lr`, set `clip_gradients`, or scale the data and the fillers down"


def is_not_finite(x: Value) -> Value:
    return ~(abs(x) < math.inf)


def explain_loss(net: Assembly, loss: float, iteration: int) -> NetrunError:
    """Return the error for a loss that is not finite, after a pass that was stopped by it."""
    summary = f"the loss is {loss} at iteration {iteration}"
    if (origin := _first_bad_top(net)) is None:
        return NetrunError(summary, help=_REMEDY)
    node, top = origin
    return node.layer.place.at("top", top).error(
        f"{summary}, starting from layer `{node.layer.name}`",
        label="the first blob to hold a NaN or an infinity",
        help=_REMEDY if node.bottoms else "the data itself holds them",
    )


def check_weights(net: Assembly, iteration: int) -> None:
    """Refuse weights that a gradient has ruined while the loss was still finite."""
    for param in net.params:
        if param.spec.lr_mult and not np.isfinite(param.blob.data_cell.read()).all():
            raise param.layer.error(
                f"has a NaN or an infinity in its weights at iteration {iteration}",
                "name",
                help=_REMEDY,
            )


def _first_bad_top(net: Assembly) -> tuple[Node, int] | None:
    """Go through the forward pass again, changing nothing.

    The blobs cannot tell, because one that is changed in place shows only its last values.
    """
    tracer = Tracer()
    counts: dict[tuple[Node, int], Value] = {}
    for node in net.nodes:
        for step in node.forward_steps():
            if isinstance(step, Traced):
                step.trace(tracer)
        for number, blob in enumerate(node.tops):
            counts[node, number] = reduce_sum(to_float(is_not_finite(tracer.read(blob.data_cell))))
    simplified = simplify(counts.values())
    roots = [simplified[count] for count in counts.values()]
    used = set(inputs_of(roots))
    given = {symbol: cell.read() for cell, symbol in tracer.inputs.items() if symbol in used}
    found = ArrayBackend().evaluate(roots, given)
    return next((top for top, count in zip(counts, found, strict=True) if count), None)
