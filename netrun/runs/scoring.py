"""Scores trained weights on test data."""

from __future__ import annotations

import os
from collections.abc import Sequence

from netrun import seeds
from netrun.logs import log
from netrun.net import Net
from netrun.proto.caffe_pb2 import NetState
from netrun.runs.inputs import require_data
from netrun.solver import scores
from netrun.solver.recipe import Recipe, has_test_data

Weights = Sequence[str | os.PathLike[str]]


def score(
    recipe: Recipe, weights: Weights, batches: int | None = None, selection: NetState | None = None
) -> list[scores.Evaluation]:
    """Score each test net on this many batches or, by default, on its whole set exactly once.

    Where a set's size is not known, `test_iter` stands in. `selection` adds to the nets' states.
    """
    if recipe.param.random_seed >= 0:
        seeds.set_random_seed(recipe.param.random_seed)
    if recipe.kind != "bare net" and not recipe.tests and not has_test_data(recipe.train.spec):
        log.warning("The net has no data for the TEST phase, so its training data is scored.")
    evaluations = []
    for test in recipe.nets_to_score():
        test.state.MergeFrom(selection or NetState())
        net = test.build()
        require_data(net, test.place)
        length = batches or (None if scores.feeds(net.assembly) else test.batches or None)
        _prepare(net, weights, length)
        evaluations.append(scores.evaluate(net.assembly, length))
    return evaluations


def score_batches(net: Net, weights: Weights, batches: int) -> scores.Evaluation:
    """Score as `caffe test` does, with log lines for each batch."""

    def log_batch(number: int) -> None:
        for name, value, _ in scores.latest_scores(net.assembly):
            log.info("Batch %d, %s = %g", number, name, value)

    _prepare(net, weights, batches)
    log.info("Running for %d iterations.", batches)
    return scores.evaluate(net.assembly, batches, log_batch)


def as_record(evaluation: scores.Evaluation) -> dict[str, float | list[float]]:
    """Return each output by name: a number, or a list if it has several."""
    values: dict[str, list[float]] = {}
    for result in evaluation.scores:
        values.setdefault(result.name, []).append(result.value)
    return {name: each if len(each) > 1 else each[0] for name, each in values.items()}


def _prepare(net: Net, weights: Weights, batches: int | None) -> None:
    for path in weights:
        net.copy_from(path)
    scores.warn_of_coverage(net.assembly, batches)
