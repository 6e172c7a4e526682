"""`netrun test`."""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack
from pathlib import Path

import click

from netrun.cli import options
from netrun.cli.messages import StderrHandler, pass_stderr
from netrun.cli.output import json_option, print_json
from netrun.logs import NOTICE, log
from netrun.net import Net
from netrun.proto.caffe_pb2 import TEST, NetState
from netrun.runs import Run, prepare_to_score, read_net, score, score_batches
from netrun.runs.folder import near_here
from netrun.runs.leaks import check_held_out
from netrun.runs.scoring import as_record
from netrun.runs.training import log_device
from netrun.solver.scores import DEFAULT_BATCHES, Evaluation


@click.command(cls=options.CaffeCommand)
@options.words(metavar="[RUN | NET WEIGHTS] [KEY=VALUE]...")
@click.option(
    "--model",
    type=options.PATH,
    metavar="NET",
    help=f"Caffe's way to give NET: it scores {DEFAULT_BATCHES} batches and logs each.",
)
@options.weights(help="Caffemodels to score.")
@click.option("--best", is_flag=True, help="Score the run's best weights, not its last.")
@options.iterations(help="Score this many batches instead.")
@options.data
@options.label
@options.stage
@options.level
@json_option
@pass_stderr
def test(
    stderr: StderrHandler,
    words: tuple[str, ...],
    model: Path | None,
    weights: list[str],
    best: bool,
    iterations: int | None,
    data: Path | None,
    label: str | None,
    stages: list[str],
    level: int | None,
    as_json: bool,
) -> None:
    """Score a trained net on its whole test set, once.

    With no arguments, that is the latest run under `runs`. RUN is a run's folder, and NET is any
    file that `netrun train` takes. The scores go to stdout, as in `accuracy = 0.964`.

    \b
    Examples:
      netrun test
      netrun test runs/001-lenet --best --json
      netrun test --data new-photos batch_size=10
      netrun test configs/lenet.prototxt lenet_iter_1000.caffemodel
      netrun test -model net.prototxt -weights lenet_iter_1000.caffemodel -iterations 100
    """
    (source, weights_file), settings = options.paths_and_settings(words, 2)
    state = NetState(level=level, stage=stages)
    weights = [*weights, str(weights_file)] if weights_file else weights
    settings += [f"label_source={label}"] if label else []
    if best and weights:
        raise click.UsageError("Give --best or the weights to score, not both.")
    if model is not None:
        if source is not None or data is not None:
            raise click.UsageError("--model takes neither RUN, NET nor --data.")
        if not weights:
            raise click.UsageError("Give the weights to score, with --weights.")
        net = read_net(model, TEST, state, settings).build()
        evaluations = [_test_as_caffe(net, weights, iterations or DEFAULT_BATCHES)]
        # After `2>&1` a script expects each score once, on a log line.
        if as_json or not _streams_are_joined():
            _print(evaluations, weights, as_json)
        return

    stderr.keep_to_notes()
    given = options.run_or_net(source, has_weights=bool(weights))
    with ExitStack() as stack:
        if isinstance(given, Run):
            log.log(NOTICE, "Scoring %s", given.folder)
            weights = weights or [str(given.find_weights("best" if best else "weights"))]
            # These are the user's paths, and the working directory is about to change.
            weights, data = [str(Path(x).absolute()) for x in weights], data and data.absolute()
            run = stack.enter_context(given.entered())
            recipe = prepare_to_score(run.net_file, settings, data and near_here(data), weights)
            check_held_out(run, recipe)
        else:
            recipe = prepare_to_score(given, settings, data, weights)
        evaluations = score(recipe, weights, iterations, state)
    _print(evaluations, weights, as_json)


def _test_as_caffe(net: Net, weights: list[str], batches: int) -> Evaluation:
    log_device()
    evaluation = score_batches(net, weights, batches)
    log.info("Loss: %g", evaluation.loss)
    for result in evaluation.scores:
        log.info("%s", result)
    return evaluation


def _print(evaluations: list[Evaluation], weights: list[str], as_json: bool) -> None:
    if as_json:
        print_json({"weights": weights, "tests": list(map(as_record, evaluations))})
        return
    for number, evaluation in enumerate(evaluations):
        if len(evaluations) > 1:
            click.echo(f"test net #{number}")
        for result in evaluation.scores:
            click.echo(f"{result.name} = {result.value:g}")


def _streams_are_joined() -> bool:
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except OSError:
        return False
