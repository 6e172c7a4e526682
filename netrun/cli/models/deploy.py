"""`netrun deploy`."""

from __future__ import annotations

from pathlib import Path

import click

from netrun.cell import Shape
from netrun.cli import options
from netrun.cli.messages import StderrHandler, pass_stderr
from netrun.cli.models import flags
from netrun.cli.output import json_option, print_json
from netrun.errors import NetrunError
from netrun.formats.atomic import atomic_write
from netrun.logs import NOTICE, log
from netrun.proto.caffe_pb2 import NetState


@click.command()
@click.argument("source", type=options.PATH, required=False, metavar="[RUN | NET]")
@click.option("-o", "--output", type=options.PATH, metavar="FILE", help="Write the net here.")
@flags.shapes
@options.stage
@options.level
@json_option
@options.gpu
@pass_stderr
def deploy(
    stderr: StderrHandler,
    source: Path | None,
    output: Path | None,
    shapes: list[Shape],
    stages: list[str],
    level: int | None,
    as_json: bool,
) -> None:
    """Derive the deploy net from a training net.

    Data layers become Input layers, a loss becomes the prediction that it judges, and what only
    training needs is left out. With no argument, that is done for the latest run under `runs`.
    The net goes to stdout, and takes the same weights as the original.

    \b
    Examples:
      netrun deploy -o deploy.prototxt
      netrun deploy train_val.prototxt --shape 1x3x227x227 -o deploy.prototxt
    """
    from netrun.inference import load_model

    stderr.keep_to_notes()
    model = load_model(source, shapes=shapes, selection=NetState(level=level, stage=stages))
    net = model.net.build()
    inputs = {name: net.blobs[name].shape for name in net.inputs}
    first = inputs[net.inputs[0]]
    steps = model.preprocessing and model.preprocessing.describe(first[1] * (len(first) == 4))
    note = f"# Preprocessing: {' '.join(steps.split())}\n" if steps else ""
    text = note + model.prototxt()
    if output is not None:
        if (origin := model.net.place.file) and output.exists() and output.samefile(origin):
            raise NetrunError(f"`{output}` is the training net", help="give another name")
        with atomic_write(output) as file:
            file.write(text.encode())
        weights = "".join(f", for the weights in {path}" for path in model.weights)
        log.log(NOTICE, "Wrote %s%s", output, weights)
    if as_json:
        outputs = {name: net.blobs[name].shape for name in net.outputs}
        facts = {"inputs": inputs, "outputs": outputs, "preprocessing": steps}
        print_json(facts | {"classes": model.classes, "weights": model.weights, "prototxt": text})
    elif output is None:
        click.echo(text, nl=False)
