"""`netrun init`."""

from __future__ import annotations

import shlex
from pathlib import Path

import click

from netrun.cli import options
from netrun.inspection import starters


@click.command()
@click.argument("file", type=options.PATH, default="net.prototxt")
@click.option(
    "--from",
    "template",
    default="starter",
    metavar="NAME",
    shell_complete=lambda ctx, param, start: [
        x for x in starters.templates() if x.startswith(start)
    ],
    help=f"Copy another bundled config: {', '.join(starters.templates())}.",
)
def init(file: Path, template: str) -> None:
    """Write a commented net to start from.

    FILE, by default net.prototxt, holds the solver, the data and a small classifier of images. It
    trains as it is, on the bundled digits. No file is overwritten.

    \b
    Examples:
      netrun init && netrun train net.prototxt --data photos
      netrun init mine.prototxt --from resnet
    """
    name = shlex.quote(str(starters.write_starter(file, template)))
    click.echo(
        f"Wrote {name}. See it with `netrun summary {name}`, and then `netrun train {name}`."
    )
