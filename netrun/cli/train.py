"""`netrun train`."""

from __future__ import annotations

import signal
from contextlib import ExitStack
from pathlib import Path

import click
from google.protobuf import text_format

from netrun.cli import options
from netrun.cli.messages import StderrHandler, pass_stderr
from netrun.cli.signals import EFFECTS, obeying_signals
from netrun.logs import NOTICE, log
from netrun.runs import Training, read_recipe, refuse_folder, use_data


@click.command(cls=options.CaffeCommand)
@click.argument("file", type=options.PATH, required=False)
@click.option("--solver", type=options.PATH, metavar="FILE", help="Caffe's way to give FILE.")
@options.data
@click.option(
    "--max-iter",
    type=click.IntRange(min=0),
    callback=options.check_int32,
    metavar="N",
    help="Train up to this iteration, whatever the file says.",
)
@options.weights(help="Caffemodels to start from.")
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
@pass_stderr
def train(
    stderr: StderrHandler,
    file: Path | None,
    solver: Path | None,
    data: Path | None,
    max_iter: int | None,
    weights: list[str],
    snapshot: Path | None,
    stages: list[str],
    level: int | None,
    sigint_effect: str,
    sighup_effect: str,
) -> None:
    """Train a net.

    FILE is a Caffe solver file, a net with a `solver { }` block, or a bare net, which gets 1000
    iterations of SGD. Each run gets a new folder under `runs`, for `netrun test` to score.

    A terminal shows a progress bar. A pipe or a file gets Caffe's log lines, on stderr.

    \b
    Examples:
      netrun train configs/lenet.prototxt
      netrun train configs/lenet.prototxt --data fashion-mnist --max-iter 10000
      netrun train -solver solver.prototxt -weights pretrained.caffemodel
      netrun train -solver solver.prototxt -snapshot lenet_iter_5000.solverstate
    """
    file = options.one_file(file, solver, "FILE to train, such as configs/lenet.prototxt")
    if snapshot and weights:
        raise click.UsageError("Give --snapshot to resume or --weights to start anew, not both.")
    if snapshot:
        refuse_folder(snapshot, ".solverstate")
    for name in weights:
        refuse_folder(Path(name), ".caffemodel")
    if stderr.is_watched:
        stderr.keep_to_notes()

    recipe = read_recipe(file)
    if level is not None or stages:
        recipe.select_train_net(level, stages)
    if data is not None:
        use_data(recipe, data)
    if max_iter is not None:
        recipe.param.max_iter = max_iter
    if recipe.kind == "bare net":
        settings = text_format.MessageToString(recipe.param, as_one_line=True)
        log.log(NOTICE, "The net has no `solver` block, so it gets: solver { %s }", settings)
    if weights:
        recipe.start_from(weights)

    effects = {"SIGINT": sigint_effect, "SIGHUP": sighup_effect, "SIGTERM": "stop"}
    stops = _solve(Training(recipe, snapshot), effects, show_bar=stderr.is_watched)
    if signal.SIGTERM in stops:
        # A scheduler must not take the job that it ended for one that has finished.
        raise click.exceptions.Exit(128 + signal.SIGTERM)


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
        again = "Stopped. To go on, run the command again with `--snapshot %s`."
        log.log(NOTICE, again, training.state_file)
    if run is not None:
        log.log(NOTICE, "The run is in %s. Score it with `netrun test`.", run.folder)
    log.info("Optimization Done.")
    return stops
