"""`netrun time`."""

from __future__ import annotations

from pathlib import Path

import click

from netrun.cli import options
from netrun.cli.output import json_option, print_json
from netrun.logs import NOTICE, log
from netrun.proto.caffe_pb2 import TEST, TRAIN, NetState
from netrun.runs import read_net
from netrun.runs.training import log_device
from netrun.solver.scores import DEFAULT_BATCHES
from netrun.solver.timing import log_timing, time_net


@click.command(cls=options.CaffeCommand)
@options.words(metavar="[NET] [KEY=VALUE]...")
@click.option("--model", type=options.PATH, metavar="NET", help="Caffe's way to give NET.")
@options.iterations(help=f"The number of passes to average.  [default: {DEFAULT_BATCHES}]")
@click.option(
    "--phase",
    type=click.Choice(["TRAIN", "TEST"]),
    default="TRAIN",
    show_default=True,
    help="The phase of the net.",
)
@options.stage
@options.level
@json_option
def time(
    words: tuple[str, ...],
    model: Path | None,
    iterations: int | None,
    phase: str,
    stages: list[str],
    level: int | None,
    as_json: bool,
) -> None:
    """Time a net's forward and backward passes.

    The whole passes are timed as they really run, with their layers fused. Each layer is then
    timed unfused. Compiling is not counted.

    \b
    Examples:
      netrun time configs/lenet.prototxt
      netrun time configs/lenet.prototxt batch_size=256 --json
      netrun time -model deploy.prototxt -phase TEST -iterations 10
    """
    (net_file,), settings = options.paths_and_settings(words, 1)
    file = options.one_file(net_file, model, "NET to time")
    iterations = iterations or DEFAULT_BATCHES
    log_device()
    selection = NetState(level=level, stage=stages)
    net = read_net(file, TEST if phase == "TEST" else TRAIN, selection, settings).build().assembly
    if not any(node.runs_backward for node in net.nodes):
        log.log(NOTICE, "No layer runs backward: that takes a loss, or `force_backward: true`.")
    log.info("*** Benchmark begins ***")
    log.info("Testing for %d iterations.", iterations)
    timing = time_net(net, iterations)
    log_timing(timing, iterations)
    log.info("*** Benchmark ends ***")
    if as_json:
        print_json(
            {
                "iterations": iterations,
                "forward_ms": timing.forward,
                "backward_ms": timing.backward,
                "forward_backward_ms": timing.forward_backward,
                "layers": [
                    {"name": name, "forward_ms": forward, "backward_ms": backward}
                    for name, forward, backward in timing.layers
                ],
            }
        )
