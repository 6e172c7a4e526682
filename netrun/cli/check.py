"""`netrun check`."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from logging.handlers import BufferingHandler
from pathlib import Path
from sys import maxsize

import click

from netrun import inspection
from netrun.cli import options, subjects
from netrun.cli.messages import StderrHandler, pass_stderr
from netrun.cli.output import json_option, print_json
from netrun.errors import NetrunError
from netrun.logs import logging_to
from netrun.net import Net
from netrun.proto.caffe_pb2 import Phase


@click.command()
@subjects.source
@options.settings
@options.data
@options.weights(help="Also check that these caffemodels fit.")
@options.stage
@options.level
@click.option("--strict", is_flag=True, help="Fail on a warning too.")
@json_option
@pass_stderr
def check(
    stderr: StderrHandler,
    source: Path,
    settings: Sequence[str],
    data: Path | None,
    weights: list[str],
    stages: list[str],
    level: int | None,
    strict: bool,
    as_json: bool,
) -> None:
    """Validate a net or a solver without running it.

    This reads the settings, builds each net, opens its data and loads its weights, as `train`
    would. It writes nothing. The exit status is 1 if there is a fault.

    \b
    Examples:
      netrun check configs/lenet.prototxt
      netrun check net.prototxt --data photos base_lr=0.1
      netrun check deploy.prototxt --weights weights.caffemodel --json
    """
    stderr.keep_to_notes()
    heard, nets, fault = BufferingHandler(maxsize), [], None
    heard.setLevel(logging.WARNING)
    with logging_to(heard):
        try:
            with subjects.recipe_of(source, settings, data, weights) as recipe:
                recipe.select_train_net(level, stages)
                nets = [_describe(net) for net in inspection.check(recipe)]
        except NetrunError as error:
            fault = error
        warnings = [record.getMessage() for record in heard.buffer]
    if strict and warnings and fault is None:
        fault = NetrunError(f"`{source}` has warnings, which `--strict` does not allow")
    if as_json:
        cause = fault and str(fault)
        print_json({"ok": fault is None, "error": cause, "warnings": warnings, "nets": nets})
    if fault is not None:
        raise fault
    if not as_json:
        for net in nets:
            click.echo("{phase:<5}  {layers} layers, {params:,} params".format_map(net))
        click.echo(f"{source} can run{', but see the warnings' * bool(warnings)}.")


def _describe(net: Net) -> dict[str, object]:
    assembly = net.assembly
    return {
        "phase": Phase.Name(assembly.state.phase),
        "layers": sum(node.layer.type != "Split" for node in assembly.nodes),
        "params": sum(param.blob.count for param in assembly.params),
    }
