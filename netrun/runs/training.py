"""Trains a recipe, and keeps its run's folder up to date."""

from __future__ import annotations

import logging
import os
from contextlib import ExitStack
from pathlib import Path

from netrun import devices, parallel, seeds
from netrun.errors import NetrunError
from netrun.logs import NOTICE, log, logging_to
from netrun.proto.caffe_pb2 import SolverParameter
from netrun.runs import leaks
from netrun.runs.autosave import Autosave
from netrun.runs.folder import Run
from netrun.runs.inputs import require_data
from netrun.runs.own_data import class_names
from netrun.solver import Observer, Recipe, Solver, divergence, get_solver
from netrun.solver.scores import Evaluation


class Training(Observer):
    """A solver that is ready to start, with its run. If it cannot be made, no folder is left.

    It starts a new run, perhaps from `resume_file`, or else goes on with `run`. Of several ranks,
    only the first has a run.
    """

    def __init__(
        self,
        recipe: Recipe,
        resume_file: str | os.PathLike[str] | None = None,
        run: Run | None = None,
    ) -> None:
        param, team = recipe.param, parallel.current_team()
        if param.HasField("solver_mode") and param.solver_mode == SolverParameter.GPU:
            devices.prefer_gpu(param.device_id)
        log_device()
        if param.random_seed < 0:
            # With its seed written down, a run can be repeated.
            param.random_seed = team.broadcast(int(seeds.new_generator().integers(2**31)))
        if run is not None:
            resume_file = _where_to_resume(run, param)
        self.run = (run or _create_run(recipe)) if team.leads else None
        if prefix := team.broadcast(param.snapshot_prefix):
            param.snapshot_prefix = prefix
        try:
            self.solver = _ready_solver(recipe, resume_file)
            if self.run is not None:
                leaks.note_trained_on(self.run, leaks.check_held_out(self.run, recipe))
        except BaseException:
            if run is None and self.run is not None:
                self.run.discard()
            raise
        if run is not None and team.leads:
            run.describe(recipe)
        self.solver.observers.append(self)
        self.state_file: str | None = None
        """The latest solverstate that this training has written."""
        self.evaluations: dict[int, Evaluation] = {}
        """The latest result of each test net."""
        self._saved_iteration: int | None = None

    def solve(self) -> None:
        """Train to the end, or until the solver is asked to stop."""
        with ExitStack() as stack:
            if self.run is not None:
                from netrun.runs.report import Recorder

                file = logging.FileHandler(self.run.log_file, "a", "utf-8", errors="replace")
                stack.enter_context(logging_to(file))
                names = class_names(self.solver.recipe.train.spec)
                stack.enter_context(Recorder(self.solver, self.run, names))
                if Path(self.solver.param.snapshot_prefix).parent == self.run.folder:
                    stack.enter_context(Autosave(self.solver))
            log.info("Starting Optimization")
            self.solver.solve()
            if self._saved_iteration != self.solver.iter:
                divergence.check_weights(self.solver.net.assembly, self.solver.iter)
                self._save_weights()

    def on_test(self, number: int, evaluation: Evaluation) -> None:
        self.evaluations[number] = evaluation

    def on_snapshot(self, state_file: str) -> None:
        self.state_file = state_file
        if self.run is not None:
            self.run.note_snapshot(Path(state_file))
        self._save_weights()

    def _save_weights(self) -> None:
        if self.run is not None:
            self.run.save_weights(self.solver.net)
        self._saved_iteration = self.solver.iter


def log_device() -> None:
    gpu = devices.chosen_gpu()
    log.info("Use CPU." if gpu is None else f"Using GPUs {gpu}")


def _ready_solver(recipe: Recipe, resume_file: str | os.PathLike[str] | None) -> Solver:
    # A snapshot brings its own weights, and those that the run began with may be gone.
    weights = list(recipe.param.weights)
    if resume_file is not None:
        recipe.param.ClearField("weights")
    solver = get_solver(recipe)
    recipe.param.weights[:] = weights
    solver.check_can_solve()
    # A solver file may train on zeros, as in Caffe; a lone net may be a deploy net.
    if recipe.kind == "bare net":
        require_data(solver.net, recipe.train.place)
    if resume_file is not None:
        log.log(NOTICE, "Resuming from %s", resume_file)
        solver.restore(resume_file)
        if solver.iter >= recipe.param.max_iter:
            log.warning("The snapshot has reached `max_iter`. Raise it to train further.")
    return solver


def _where_to_resume(run: Run, param: SolverParameter) -> Path | None:
    """Return the run's latest snapshot, and send the next ones to the same place."""
    state_file, prefix = run.latest_snapshot() or (None, str(run.folder))
    if state_file is None:
        log.warning("The run has no snapshot, so it starts again.")
    if not param.HasField("snapshot_prefix"):
        param.snapshot_prefix = prefix
    return state_file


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
