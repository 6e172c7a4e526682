"""Finds what would keep a file from running, and runs nothing."""

from __future__ import annotations

import tempfile

from netrun.inspection.nets import choose_net, is_for_training
from netrun.net import Net
from netrun.solver import Recipe, get_solver, scores


def check(recipe: Recipe) -> list[Net]:
    """Build the nets, open their data and load their weights. Return them, or raise the fault."""
    if not is_for_training(recipe):
        deployed = choose_net(recipe)
        deployed.state.MergeFrom(recipe.param.train_state)
        net = deployed.build()
        for path in recipe.param.weights:
            net.copy_from(path)
        return [net]
    if recipe.kind != "solver file" and not recipe.param.HasField("snapshot_prefix"):
        # The snapshots would go to a run's folder, which only training makes.
        recipe.param.snapshot_prefix = tempfile.gettempdir()
    solver = get_solver(recipe)
    solver.check_can_solve()
    for net, test in zip(solver.test_nets, recipe.tests, strict=True):
        scores.warn_of_coverage(net.assembly, test.batches)
    return [solver.net, *solver.test_nets]
