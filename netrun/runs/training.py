"""Trains a recipe, and keeps its run's folder up to date."""

from __future__ import annotations

import logging
import os
from contextlib import ExitStack

from netrun import devices
from netrun.errors import NetrunError
from netrun.logs import NOTICE, log, logging_to
from netrun.proto.caffe_pb2 import SolverParameter
from netrun.runs.folder import Run
from netrun.runs.inputs import require_data
from netrun.solver import Observer, Recipe, divergence, get_solver


class Training(Observer):
    """A solver that is ready to start, with a new run. If it cannot be made, no folder is left."""

    def __init__(self, recipe: Recipe, resume_file: str | os.PathLike[str] | None = None) -> None:
        param = recipe.param
        if param.HasField("solver_mode") and param.solver_mode == SolverParameter.GPU:
            devices.prefer_gpu(param.device_id)
        gpu = devices.chosen_gpu()
        log.info("Use CPU." if gpu is None else f"Using GPUs {gpu}")
        if resume_file is not None:
            param.ClearField("weights")
        self.run = _create_run(recipe)
        try:
            self.solver = get_solver(recipe)
            self.solver.check_can_solve()
            # A solver file may train on zeros, as in Caffe; a lone net may be a deploy net.
            if recipe.kind == "bare net":
                require_data(self.solver.net, recipe.train.place)
            if resume_file is not None:
                log.log(NOTICE, "Resuming from %s", resume_file)
                self.solver.restore(resume_file)
                if self.solver.iter >= param.max_iter:
                    log.warning("The snapshot has reached `max_iter`. Raise it to train further.")
        except BaseException:
            if self.run is not None:
                self.run.discard()
            raise
        self.solver.observers.append(self)
        self.state_file: str | None = None
        """The latest solverstate that this training has written."""
        self._saved_iteration: int | None = None

    def solve(self) -> None:
        """Train to the end, or until the solver is asked to stop."""
        with ExitStack() as stack:
            if self.run is not None:
                file = logging.FileHandler(self.run.log_file, "w", "utf-8", errors="replace")
                stack.enter_context(logging_to(file))
            log.info("Starting Optimization")
            self.solver.solve()
            if self._saved_iteration != self.solver.iter:
                divergence.check_weights(self.solver.net.assembly, self.solver.iter)
                self._save_weights()

    def on_snapshot(self, state_file: str) -> None:
        self.state_file = state_file
        self._save_weights()

    def _save_weights(self) -> None:
        if self.run is not None:
            self.run.save_weights(self.solver.net)
        self._saved_iteration = self.solver.iter


def _create_run(recipe: Recipe) -> Run | None:
    """Make the run, and send the snapshots there unless the recipe has a place for them."""
    if recipe.kind != "solver file" and not recipe.param.HasField("snapshot_prefix"):
        run = Run.create(recipe)
        recipe.param.snapshot_prefix = str(run.folder)
        return run
    try:
        return Run.create(recipe)
    except NetrunError as error:
        # Caffe would train here, so netrun must too.
        log.warning("`netrun test` will need the net and its weights: %s", error.message)
        return None
