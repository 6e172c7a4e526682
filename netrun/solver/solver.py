"""The training loop, with pycaffe's interface."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import ClassVar

from netrun import seeds
from netrun.logs import log
from netrun.net import Net, progress
from netrun.net.net import IdleHook
from netrun.parallel import current_team
from netrun.parallel.exchange import Exchange, copy_from_leader
from netrun.parallel.shards import shard_training_data
from netrun.proto.caffe_pb2 import SolverState
from netrun.solver import divergence, rates, report, scores, settings, snapshots
from netrun.solver.advice import Advisor
from netrun.solver.observer import Observer
from netrun.solver.passes import Passes
from netrun.solver.recipe import Recipe
from netrun.solver.update import Update, compiled_settings

PathLike = str | os.PathLike[str]
Callback = Callable[[], object]

MOST_UNSEEN = 100
"""The host waits for a GPU at least once in so many iterations, to learn of a NaN."""


class _TestInterrupted(Exception):
    pass


class Solver:
    """Trains a net as a solver file, a net with a `solver` block or a bare net says."""

    rule_name: ClassVar[str | None] = None
    """The update rule to use whatever the file's `type`."""

    def __init__(self, source: PathLike | Recipe) -> None:
        self.team = team = current_team()
        """The ranks that train together. All must step, solve and restore alike."""
        self.recipe = recipe = source if isinstance(source, Recipe) else Recipe.read(source)
        self.param = param = recipe.param
        self._rule = settings.choose_rule(param, recipe.place, self.rule_name)
        settings.check_settings(param, recipe.place, self._rule)
        settings.warn_of_slips(param, self._rule)
        param.snapshot_prefix = snapshots.resolve_prefix(param, recipe.path)
        if param.snapshot and team.leads:
            snapshots.check_writable(param.snapshot_prefix, recipe.place)
        if param.random_seed >= 0:
            seeds.set_random_seed(param.random_seed)

        self.net = recipe.train.build()
        self.test_nets = [test.build() for test in recipe.tests]
        for net in self.test_nets:
            self.share_weights(net)
        self._load_weights()
        shard_training_data(self.net.assembly, team)

        self.observers: list[Observer] = []
        self._callbacks: list[tuple[Callback, Callback]] = []
        self._update = Update(self.net.assembly.params, param, self._rule, team.size)
        self._passes = Passes(self.net.assembly, self._update)
        self._advisor = Advisor(self.net.assembly)
        self._other_ranks: list[progress.Saved] = []
        """Their progress, gathered beforehand, so that rank 0 can take a snapshot by itself."""
        self._compiled_settings = compiled_settings(param)
        self.latest_iteration = 0
        """As `iter`, but any thread may read it during training. It may be ahead of a GPU."""
        self._steps_taken = 0
        self._losses: deque[float] = deque()
        self._display = report.Display(0)
        self._stop_requested = self._snapshot_requested = False
        if team.is_connected:
            self.synchronize()

    def __repr__(self) -> str:
        return f"<{self._rule.name} solver of {self.net.assembly.name!r} at iteration {self.iter}>"

    @property
    def iter(self) -> int:
        """The number of updates so far."""
        return int(self._update.count.read())

    @property
    def lr(self) -> float:
        """The learning rate of the next update."""
        return self._schedule(self.iter)[0]

    @property
    def loss(self) -> float | None:
        """The mean loss of the last `average_loss` iterations of the latest `step`, if any."""
        losses = list(self._losses)
        return sum(losses) / len(losses) if losses else None

    def step(self, iters: int) -> None:
        """Run this many iterations, with the tests and snapshots that fall due."""
        self._train_until(self.iter + iters)
        self._stop_requested = False
        self._gather_progress()

    def solve(self, resume_file: PathLike | None = None) -> None:
        """Train up to `max_iter`, then take the closing snapshot, loss and test."""
        param = self.param
        self.check_can_solve()
        log.info("Solving %s", self.net.assembly.name)
        log.info("Solver type: %s", self._rule.name)
        log.info("Learning Rate Policy: %s", param.lr_policy)
        if not any(self.net.assembly.losses()):
            log.warning("The train net has no loss layer or `loss_weight`, so nothing is learned.")
        for net, test in zip(self.test_nets, self.recipe.tests, strict=True):
            scores.warn_of_coverage(net.assembly, test.batches)
        if resume_file is not None:
            log.info("Restoring previous solver status from %s", resume_file)
            self.restore(resume_file)

        stopped = self._train_until(param.max_iter)
        if param.snapshot_after_train and not _due(self.iter, param.snapshot):
            self._snapshot_if_sound()
        if stopped:
            log.info("Optimization stopped early.")
        else:
            self._report_result()
        self._stop_requested = False
        self._gather_progress()

    def check_can_solve(self) -> None:
        """Raise whatever would keep `solve` from starting, or from saving its result."""
        if not self.param.HasField("max_iter"):
            raise self.recipe.place.error(
                "the solver has no `max_iter`", help="set it to the number of iterations to train"
            )
        if self.param.snapshot_after_train and self.team.leads:
            snapshots.check_writable(self.param.snapshot_prefix, self.recipe.place)

    def apply_update(self) -> None:
        """Update the weights from the params' diffs as they are now, and advance `iter`."""
        self._start_exchange()
        self._passes.average_gradients()
        self._apply_gradients()
        self._gather_progress()

    def add_callback(self, on_start: Callback, on_gradients_ready: Callback | None = None) -> None:
        """Call one function before each iteration's passes, and the other before its update.

        As in pycaffe, an `NCCL` may stand for both. Ranks average their gradients without it.
        """
        if on_gradients_ready is not None:
            self._callbacks.append((on_start, on_gradients_ready))
        elif not isinstance(on_start, IdleHook):
            raise TypeError("add_callback takes two functions, or an NCCL")

    def synchronize(self) -> None:
        """Give every rank the weights and the data position of rank 0."""
        if self.team.size > 1:
            nets = [net.assembly for net in (self.net, *self.test_nets)]
            copy_from_leader(nets, self.team, self.iter)

    def share_weights(self, net: Net) -> None:
        """Make `net` use the train net's params, in the layers of the same name."""
        net.share_with(self.net)

    def snapshot(self) -> None:
        """Write `<snapshot_prefix>_iter_<iter>.caffemodel` and `.solverstate`, on rank 0 only."""
        if not self.team.leads:
            return
        state = SolverState(iter=self.iter, current_step=self._steps_taken)
        nets, history = [self.net, *self.test_nets], self._update.history
        state_file = snapshots.write(nets, self.param, state, history, self._other_ranks)
        for observer in self.observers:
            observer.on_snapshot(state_file)

    def restore(self, state_file: PathLike) -> None:
        """Go on from a solverstate as the run that wrote it would have."""
        if self.team.is_connected:
            # Rank 0 may still be writing the file.
            self.team.barrier()
        nets = [self.net, *self.test_nets]
        path = Path(os.fsdecode(state_file))
        state = snapshots.restore(path, nets, self._update.history, self.team)
        self._update.count.overwrite()[...] = state.iter
        self.latest_iteration, self._steps_taken = state.iter, state.current_step
        self._display = report.Display(state.iter)
        self._gather_progress()

    def request_stop(self) -> None:
        """End the running `step` or `solve` after this iteration or test batch. Signal-safe.

        The weights and the outputs are then exact. Inner blobs are so only after another pass.
        """
        self._stop_requested = True

    def request_snapshot(self) -> None:
        """Take a snapshot after this iteration or test batch. Signal-safe."""
        self._snapshot_requested = True

    def _load_weights(self) -> None:
        trained = {param.blob.data_cell for param in self.net.assembly.params}
        with_own_params = [
            net
            for net in self.test_nets
            if any(param.blob.data_cell not in trained for param in net.assembly.params)
        ]
        for number, names in enumerate(self.param.weights):
            for name in names.split(","):
                path = self.recipe.place.at("weights", number).find(name.strip(), "weights file")
                log.info("Finetuning from %s", path)
                for net in (*with_own_params, self.net):
                    net.copy_from(path, skip_mismatched=self.param.skip_mismatched_weights)

    def _start_exchange(self) -> None:
        """Wait until the first update, before which a script may change weights and device."""
        if self.team.size > 1 and self._passes.exchange is None:
            self.synchronize()
            net = self.net.assembly
            self.team.use_device(net.device)
            self._passes.exchange = Exchange(net, self.team, self.param.layer_wise_reduce)
            report.ranks(net, self.team.size, self.param.iter_size)

    def _gather_progress(self) -> None:
        if self.team.size > 1 and self.team.is_connected:
            nets = [net.assembly for net in (self.net, *self.test_nets)]
            self._other_ranks = self.team.gather(progress.collect(nets, self.team.rank))[1:]

    def _train_until(self, end: int) -> bool:
        """Return whether the ranks were asked to stop."""
        self._start_exchange()
        param, first = self.param, self.iter
        if param.lr_policy == "poly" and first <= param.max_iter + 1 < end:
            log.warning("The `poly` policy has reached 0 at `max_iter`: no more is learned.")
        if param.snapshot_diff:
            for learned in self.net.assembly.params:
                learned.blob.diff_cell.need()
        self._losses = deque(maxlen=max(param.average_loss, 1))
        self._advisor.before_training(first)
        try:
            return self._run_iterations(first, end) or self._meet_requests()
        finally:
            self.net.assembly.wait()

    def _run_iterations(self, first: int, end: int) -> bool:
        param = self.param
        # Scripts often give callbacks to rank 0 alone, but all ranks must sum in the same order.
        has_callbacks = any(self.team.sum([len(self._callbacks)]))
        for iteration in range(first, end):
            if _due(iteration, param.test_interval) and (iteration or param.test_initialization):
                self._test_all()
                if self._meet_requests():
                    return True
            self._iterate(iteration, has_callbacks, remaining=end - iteration - 1)
            self._advisor.after_iteration(iteration)
            if _due(iteration + 1, param.snapshot):
                self.request_snapshot()
            if self._meet_requests():
                return True
        return False

    def _is_loss_shown(self, iteration: int, remaining: int) -> bool:
        """Whether an iteration's loss goes into the next mean that is displayed or left behind."""
        until_display = -iteration % self.param.display if self.param.display > 0 else remaining
        window = max(self.param.average_loss, 1)
        return min(until_display, remaining) < window or _due(iteration, MOST_UNSEEN)

    def _iterate(self, iteration: int, has_callbacks: bool, remaining: int) -> None:
        param, observable = self.param, not remaining
        display = _due(iteration, param.display)
        debug = display and param.debug_info
        if param.iter_size == 1 and not has_callbacks and not debug:
            rate, steps = self._prepare_update(iteration)
            wait = self.net.assembly.device is None or self._is_loss_shown(iteration, remaining)
            # The count of the policy's steps must not get ahead of a run that has failed.
            wait = wait or steps != self._steps_taken
            if (loss := self._passes.whole_iteration(observable, wait)) is not None:
                self._record(iteration, loss, display)
            self._finish_update(iteration, rate, steps, wait)
            return

        self.net.clear_param_diffs()
        for on_start, _ in self._callbacks:
            on_start()
        observable = observable or has_callbacks
        total = 0.0
        for left in reversed(range(param.iter_size)):
            if debug:
                total += self._passes.add_gradients_with_debug_info()
            else:
                total += self._passes.add_gradients(observable and not left)
        self._record(iteration, total / param.iter_size, display)
        self._passes.average_gradients()
        for _, on_gradients_ready in self._callbacks:
            on_gradients_ready()
        self._apply_gradients()

    def _apply_gradients(self) -> None:
        iteration = self.iter
        rate, steps = self._prepare_update(iteration)
        self._passes.apply_gradients()
        self._finish_update(iteration, rate, steps, waited=True)

    def _record(self, iteration: int, loss: float, display: bool) -> None:
        self._losses.append(self.team.mean(loss))
        if display:
            self._display.show(self.net.assembly, iteration, self.param.display, self.loss)
            self._announce_loss(iteration)

    def _announce_loss(self, iteration: int) -> None:
        assert self.loss is not None
        for observer in self.observers:
            observer.on_display(iteration, self.loss, self._schedule(iteration)[0])

    def _schedule(self, iteration: int) -> tuple[float, int]:
        """Return an iteration's rate, and the number of steps that the policy has taken by then."""
        steps = rates.steps_taken(self.param, iteration, self._steps_taken)
        return rates.learning_rate(self.param, iteration, steps), steps

    def _prepare_update(self, iteration: int) -> tuple[float, int]:
        """Hand the update its rate. Return that, and the policy's number of steps."""
        if (current := compiled_settings(self.param)) != self._compiled_settings:
            settings.check_settings(self.param, self.recipe.place, self._rule)
            self._compiled_settings = current
            self.net.assembly.forget_pipelines()
        rate, steps = self._schedule(iteration)
        self._update.set_rate(rate, iteration)
        return rate, steps

    def _finish_update(self, iteration: int, rate: float, steps: int, waited: bool) -> None:
        self.latest_iteration, self._other_ranks = iteration + 1, []
        if steps != self._steps_taken and self.param.lr_policy == "multistep":
            log.info("MultiStep Status: Iteration %d, step = %d", iteration, steps)
        self._steps_taken = steps
        if _due(iteration, self.param.display):
            log.info("Iteration %d, lr = %g", iteration, rate)
        if self.param.clip_gradients >= 0 and waited:
            report.clipping(float(self._update.norm.read()), self.param.clip_gradients)

    def _report_result(self) -> None:
        if _due(self.iter, self.param.display):
            self._losses.append(self.team.mean(self._passes.forward()))
            log.info("Iteration %d, loss = %g", self.iter, self.loss)
            self._announce_loss(self.iter)
        # Whole-set tests, which Caffe lacks, always see the final weights.
        if _due(self.iter, self.param.test_interval) or not self.param.test_iter:
            self._test_all()
        log.info("Optimization Done.")

    def _test_all(self) -> None:
        self.net.assembly.wait()
        for number, (net, test) in enumerate(zip(self.test_nets, self.recipe.tests, strict=True)):
            log.info("Iteration %d, Testing net (#%d)", self.iter, number)
            # A script may have given the train net other params since the last test.
            self.share_weights(net)
            after_batch = partial(self._announce_test_batch, number)
            try:
                evaluation = scores.evaluate(
                    net.assembly, test.batches, after_batch, self.team, self._interrupt_if_asked
                )
            except _TestInterrupted:
                log.info("Test interrupted.")
                return
            report.test(evaluation, self.param.test_compute_loss)
            for observer in self.observers:
                observer.on_test(number, evaluation)

    def _announce_test_batch(self, number: int, batch: int) -> None:
        for observer in self.observers:
            observer.on_test_batch(number, batch)

    def _interrupt_if_asked(self) -> None:
        if self._meet_requests():
            raise _TestInterrupted

    def _meet_requests(self) -> bool:
        """Take a snapshot if any rank has been asked for one. Return whether any is to stop."""
        snapshot, stop = self.team.sum([self._snapshot_requested, self._stop_requested])
        if snapshot:
            self._snapshot_if_sound()
            (stop,) = self.team.sum([self._stop_requested])
        return bool(stop)

    def _snapshot_if_sound(self) -> None:
        self._snapshot_requested = False
        self.net.assembly.wait()
        divergence.check_weights(self.net.assembly, self.iter)
        self._gather_progress()
        self.snapshot()


def _due(iteration: int, interval: int) -> bool:
    return interval != 0 and iteration % interval == 0
