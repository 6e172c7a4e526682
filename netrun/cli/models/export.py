"""`netrun export`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from netrun.cell import Shape
from netrun.cli import options
from netrun.cli.messages import StderrHandler, pass_stderr
from netrun.cli.models import flags
from netrun.cli.output import json_option, print_json
from netrun.proto.caffe_pb2 import NetState

if TYPE_CHECKING:
    from netrun.export.exporting import Export


@click.command()
@click.argument("source", type=options.PATH, required=False, metavar="[RUN | NET WEIGHTS]")
@click.argument("weights_file", type=options.PATH, required=False, metavar="")
@click.option(
    "-o",
    "--output",
    type=options.PATH,
    default="model.onnx",
    show_default=True,
    metavar="FILE",
    help="The file to write.",
)
@flags.shapes
@options.stage
@options.level
@click.option(
    "--output-blob",
    "blobs",
    multiple=True,
    metavar="NAME",
    help="A blob to return, in place of the net's outputs. Repeat it for several.",
)
@click.option(
    "--carry-state", is_flag=True, help="Make the states of recurrent layers inputs and outputs."
)
@click.option(
    "--check/--no-check",
    default=True,
    help="Compare the model in ONNX Runtime with the net before writing it. On by default.",
)
@json_option
@pass_stderr
def export(
    stderr: StderrHandler,
    source: Path | None,
    weights_file: Path | None,
    output: Path,
    shapes: list[Shape],
    stages: list[str],
    level: int | None,
    blobs: tuple[str, ...],
    carry_state: bool,
    check: bool,
    as_json: bool,
) -> None:
    """Write a trained net as an ONNX model.

    With no arguments, that is the latest run under `runs`. A training net is first made into a
    deploy net. Inputs and outputs keep their blobs' names, and take any batch size.

    \b
    Examples:
      netrun export
      netrun export deploy.prototxt weights.caffemodel --shape 1x3x240x320 -o faces.onnx
    """
    from netrun.export import export_onnx

    stderr.keep_to_notes()
    net = options.run_or_net(source, has_weights=weights_file is not None)
    result = export_onnx(
        net,
        weights_file,
        output,
        shapes=shapes,
        selection=NetState(level=level, stage=stages),
        blobs=blobs,
        carry_state=carry_state,
        check=check,
    )
    if as_json:
        facts = {name: getattr(result, name) for name in ("inputs", "outputs", "differences")}
        print_json({"file": output, **facts})
    else:
        _describe(result, output)


def _describe(result: Export, output: Path) -> None:
    click.echo(f"Wrote {output}")
    for role, tensors in (("input ", result.inputs), ("output", result.outputs)):
        for name, sizes in tensors.items():
            shape = " x ".join("?" if size is None else str(size) for size in sizes)
            click.echo(f"  {role}  {name}  {shape}".rstrip())
    if result.differences:
        batches, worst = (
            " and ".join(map(str, result.differences)),
            max(result.differences.values()),
        )
        click.echo(f"ONNX Runtime agrees with netrun to {worst:.0e}, on batches of {batches}.")
