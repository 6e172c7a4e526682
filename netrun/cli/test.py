"""`netrun test`."""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack
from pathlib import Path

import click

from netrun.cli import options
from netrun.cli.messages import StderrHandler, pass_stderr
from netrun.logs import NOTICE, log
from netrun.proto.caffe_pb2 import TEST, NetState
from netrun.runs import Run, read_net, read_recipe, score, score_batches, use_data
from netrun.solver.scores import DEFAULT_BATCHES, Evaluation


@click.command(cls=options.CaffeCommand)
@click.argument("source", type=options.PATH, required=False, metavar="[RUN | NET WEIGHTS]")
@click.argument("weights_file", required=False, metavar="")
@click.option(
    "--model",
    type=options.PATH,
    metavar="NET",
    help=f"Caffe's way to give NET: it scores {DEFAULT_BATCHES} batches and logs each.",
)
@options.weights(help="Caffemodels to score.")
@options.iterations(help="Score this many batches instead.")
@options.data
@options.stage
@options.level
@pass_stderr
def test(
    stderr: StderrHandler,
    source: Path | None,
    weights_file: str | None,
    model: Path | None,
    weights: list[str],
    iterations: int | None,
    data: Path | None,
    stages: list[str],
    level: int | None,
) -> None:
    """Score a trained net on its whole test set, once.

    With no arguments, that is the latest run under `runs`. RUN is a run's folder, and NET is any
    file that `netrun train` takes. The scores go to stdout, as in `accuracy = 0.964`.

    \b
    Examples:
      netrun test
      netrun test runs/001-lenet
      netrun test configs/lenet.prototxt lenet_iter_1000.caffemodel
      netrun test -model net.prototxt -weights lenet_iter_1000.caffemodel -iterations 100
    """
    state = NetState(level=level, stage=stages)
    if weights_file:
        weights = [*weights, weights_file]
    if model is not None:
        if source is not None or data is not None:
            raise click.UsageError("--model takes neither RUN, NET nor --data.")
        if not weights:
            raise click.UsageError("Give the weights to score, with --weights.")
        _test_as_caffe(model, weights, state, iterations or DEFAULT_BATCHES)
        return

    stderr.keep_to_notes()
    given = options.run_or_net(source, has_weights=bool(weights))
    with ExitStack() as stack:
        if isinstance(given, Run):
            log.log(NOTICE, "Scoring %s", given.folder)
            weights = weights or [str(given.find_weights())]
            # These are the user's paths, and the working directory is about to change.
            weights = [str(Path(name).absolute()) for name in weights]
            net_file, data = given.net_file.absolute(), data and data.absolute()
            stack.enter_context(given.in_working_directory())
        else:
            net_file = given
        recipe = read_recipe(net_file)
        if data is not None:
            use_data(recipe, data)
        evaluations = score(recipe, weights, iterations, state)
    for number, evaluation in enumerate(evaluations):
        if len(evaluations) > 1:
            click.echo(f"test net #{number}")
        _print(evaluation)


def _test_as_caffe(model: Path, weights: list[str], state: NetState, batches: int) -> None:
    log.info("Use CPU.")
    evaluation = score_batches(read_net(model, TEST, state).build(), weights, batches)
    log.info("Loss: %g", evaluation.loss)
    for result in evaluation.scores:
        log.info("%s", result)
    # After `2>&1` a script expects each score once, on a log line.
    if not _streams_are_joined():
        _print(evaluation)


def _print(evaluation: Evaluation) -> None:
    for result in evaluation.scores:
        click.echo(f"{result.name} = {result.value:g}")


def _streams_are_joined() -> bool:
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except OSError:
        return False
