"""`netrun train`."""

from __future__ import annotations

import shlex
import signal
from contextlib import ExitStack
from pathlib import Path

import click
from google.protobuf import text_format

from netrun import parallel
from netrun.cli import options
from netrun.cli.messages import StderrHandler, pass_stderr
from netrun.cli.output import json_option, print_json
from netrun.cli.signals import EFFECTS, obeying_signals
from netrun.logs import NOTICE, log
from netrun.runs import Run, Training, prepare, prepare_to_resume, refuse_folder
from netrun.runs.scoring import as_record


@click.command(cls=options.CaffeCommand)
@options.words(metavar="[FILE] [KEY=VALUE]...")
@click.option("--solver", type=options.PATH, metavar="FILE", help="Caffe's way to give FILE.")
@options.data
@options.label
@click.option(
    "--max-iter",
    type=click.IntRange(min=0),
    callback=options.check_int32,
    metavar="N",
    help="Train up to this iteration, whatever the file says.",
)
@options.weights(help="Caffemodels to start from.")
@click.option("--resume", is_flag=True, help="Go on with the latest run, or with the one named.")
@click.option("--snapshot", type=options.PATH, metavar="STATE", help="A solverstate to resume.")
@options.stage
@options.level
@click.option(
    "--sigint-effect",
    type=click.Choice(EFFECTS),
    default="stop",
    show_default=True,
    help="What Ctrl-C does. Stopping saves first.",
)
@click.option(
    "--sighup-effect",
    type=click.Choice(EFFECTS),
    default="snapshot",
    show_default=True,
    help="What SIGHUP does.",
)
@json_option
@pass_stderr
def train(
    stderr: StderrHandler,
    words: tuple[str, ...],
    solver: Path | None,
    data: Path | None,
    label: str | None,
    max_iter: int | None,
    weights: list[str],
    resume: bool,
    snapshot: Path | None,
    stages: list[str],
    level: int | None,
    sigint_effect: str,
    sighup_effect: str,
    as_json: bool,
) -> None:
    """Train a net.

    FILE is a Caffe solver file, a net with a `solver { }` block, or a bare net, which gets 1000
    iterations of SGD. Each run gets a new folder under `runs`, for `netrun test` to score.

    KEY=VALUE replaces a setting: the solver's (base_lr=0.1), a layer's (conv1.num_output=32), or
    that of all layers that have it (batch_size=16).

    A terminal shows a progress bar. A pipe or a file gets Caffe's log lines, on stderr.

    \b
    Examples:
      netrun train configs/lenet.prototxt
      netrun train configs/lenet.prototxt --data photos base_lr=0.003 batch_size=32
      netrun train configs/mlp.prototxt --data flowers.csv --label species
      netrun train --resume runs/001-lenet max_iter=5000
      netrun train -solver solver.prototxt -weights pretrained.caffemodel
      netrun train -solver solver.prototxt -snapshot lenet_iter_5000.solverstate
    """
    leads = parallel.current_team().leads
    (file,), settings = options.paths_and_settings(words, 1)
    _check_starts(weights, resume, snapshot)
    flags = {"max_iter": max_iter, "label_source": label}
    settings += [f"{key}={value}" for key, value in flags.items() if value is not None]
    if stderr.is_watched:
        stderr.keep_to_notes()

    with ExitStack() as stack:
        if resume:
            data = data and data.absolute()
            run = stack.enter_context(_run_to_resume(file or solver).entered())
            recipe = prepare_to_resume(run.net_file, settings, data)
        else:
            file = options.one_file(file, solver, "FILE to train, such as configs/lenet.prototxt")
            run, recipe = None, prepare(file, settings, data, weights)
        if (level is not None or stages) and not resume:
            recipe.select_train_net(level, stages)
        if recipe.kind == "bare net":
            block = text_format.MessageToString(recipe.param, as_one_line=True)
            log.log(NOTICE, "The net has no `solver` block, so it gets: solver { %s }", block)

        training = Training(recipe, snapshot, run)
        effects = {"SIGINT": sigint_effect, "SIGHUP": sighup_effect, "SIGTERM": "stop"}
        stops = _solve(training, effects, show_bar=stderr.is_watched and leads)
        if as_json and leads:
            print_json(_result(training))
    if signal.SIGTERM in stops:
        # A scheduler must not take the job that it ended for one that has finished.
        raise click.exceptions.Exit(128 + signal.SIGTERM)


def _check_starts(weights: list[str], resume: bool, snapshot: Path | None) -> None:
    if snapshot and (weights or resume):
        other = "--resume" if resume else "--weights to start anew"
        raise click.UsageError(f"Give --snapshot to resume or {other}, not both.")
    if snapshot:
        refuse_folder(snapshot, ".solverstate")
    for name in weights:
        refuse_folder(Path(name), ".caffemodel")
    if weights and resume:
        log.log(NOTICE, "The run goes on from its own weights, not from --weights.")


def _run_to_resume(source: Path | None) -> Run:
    """Return the run in this folder or, so that a command can be repeated, this file's latest."""
    if source is None:
        return Run.latest()
    return Run.open(source) if source.is_dir() or not source.suffix else Run.latest(source.stem)


def _solve(training: Training, effects: dict[str, str], show_bar: bool) -> list[int]:
    """Train, say how it ended, and return the signals that stopped it."""
    solver, run = training.solver, training.run
    with ExitStack() as stack:
        stops = stack.enter_context(obeying_signals(solver, effects))
        if show_bar:
            from netrun.cli.progress import ProgressBar

            stack.enter_context(ProgressBar(solver))
        training.solve()
    if solver.iter < solver.param.max_iter and training.state_file is not None:
        again = f"run the command again with `--snapshot {training.state_file}`"
        if run is not None:
            again = f"run `netrun train --resume {shlex.quote(str(run.folder))}`"
        log.log(NOTICE, "Stopped. To go on, %s.", again)
    if run is not None:
        log.log(NOTICE, "The run is in %s. Score it with `netrun test`.", run.folder)
        if run.report_file.is_file():
            log.log(NOTICE, "Its report is %s", run.report_file)
    log.info("Optimization Done.")
    return stops


def _result(training: Training) -> dict[str, object]:
    solver, run = training.solver, training.run
    return {
        "run": run and run.folder.absolute(),
        "weights": run and run.find_weights().absolute(),
        "iteration": solver.iter,
        "finished": solver.iter >= solver.param.max_iter,
        "loss": solver.loss,
        "tests": list(map(as_record, training.evaluations.values())),
    }
