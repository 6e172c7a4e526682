"""Caffe's log lines for training. Scripts parse them, so the wording is fixed."""

from __future__ import annotations

import logging
import math
import time

import numpy as np

from netrun.cell import Cell
from netrun.logs import NOTICE, log
from netrun.net.assembly import Assembly
from netrun.net.node import Node
from netrun.solver.scores import Evaluation, Score, feeds, latest_scores


class Display:
    """Reports the loss, and the speed since the report before."""

    def __init__(self, iteration: int) -> None:
        self._iteration, self._time = iteration, time.perf_counter()

    def show(self, net: Assembly, iteration: int, interval: int, loss: float | None) -> None:
        now = time.perf_counter()
        done, seconds = iteration - self._iteration, now - self._time
        self._iteration, self._time = iteration, now
        if log.isEnabledFor(logging.INFO):
            speed = f"{done / (seconds or 1):g} iter/s, {seconds:g}s/{interval} iters"
            log.info("Iteration %d (%s), loss = %g", iteration, speed, loss)
            _outputs("Train", latest_scores(net))


def ranks(net: Assembly, count: int, iter_size: int) -> None:
    batches = [feed.batch_size * count * iter_size for feed in feeds(net)]
    effect = f"The effective batch size is {batches[0]}." if batches else "Each takes a batch."
    log.log(NOTICE, "Training on %d ranks. %s", count, effect)


def test(evaluation: Evaluation, with_loss: bool) -> None:
    if with_loss:
        log.info("Test loss: %g", evaluation.loss)
    _outputs("Test", evaluation.scores)


def clipping(norm: float, limit: float) -> None:
    if norm > limit:
        log.info(
            "Gradient clipping: scaling down gradients (L2 norm %g > %g) by scale factor %g",
            *(norm, limit, limit / norm),
        )


def forward_magnitudes(node: Node) -> None:
    """Report on a layer that has just run forward, for `debug_info`."""
    layer = node.layer
    for name, blob in zip(node.top_names, node.tops, strict=True):
        _magnitude("Forward", layer.name, f"top blob {name} data", blob.data_cell)
    for number, blob in enumerate(layer.blobs):
        name = layer.spec.param[number].name if number < len(layer.spec.param) else ""
        _magnitude("Forward", layer.name, f"param blob {name or number} data", blob.data_cell)


def backward_magnitudes(node: Node) -> None:
    """Report on a layer that has just run backward, for `debug_info`."""
    layer = node.layer
    for number, (name, blob) in enumerate(zip(layer.spec.bottom, node.bottoms, strict=True)):
        if node.propagate_down[number]:
            _magnitude("Backward", layer.name, f"bottom blob {name} diff", blob.diff_cell)
    for number, blob in enumerate(layer.blobs):
        if node.learns[number]:
            _magnitude("Backward", layer.name, f"param blob {number} diff", blob.diff_cell)


def param_norms(net: Assembly) -> None:
    data = [param.blob.data_cell.read() for param in net.params]
    diffs = [param.blob.diff_cell.read() for param in net.params]
    log.info(
        "    [Backward] All net params (data, diff): L1 norm = (%g, %g); L2 norm = (%g, %g)",
        *(sum(np.abs(x).sum(dtype=float) for x in arrays) for arrays in (data, diffs)),
        *(math.sqrt(sum(np.vdot(x, x) for x in arrays)) for arrays in (data, diffs)),
    )


def _outputs(kind: str, scores: list[Score]) -> None:
    for number, score in enumerate(scores):
        log.info("    %s net output #%d: %s", kind, number, score)


def _magnitude(direction: str, layer: str, what: str, cell: Cell) -> None:
    array = cell.read()
    mean = np.abs(array).sum(dtype=float) / max(array.size, 1)
    log.info("    [%s] Layer %s, %s: %g", direction, layer, what, mean)
