"""`netrun draw`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click

from netrun.cell import Shape
from netrun.cli import options, subjects
from netrun.cli.messages import StderrHandler, pass_stderr
from netrun.cli.models.flags import shapes as shapes_option
from netrun.formats.atomic import atomic_write
from netrun.inspection import draw_svg


@click.command()
@subjects.source
@click.argument("words", nargs=-1, metavar="[PICTURE.svg] [KEY=VALUE]...")
@click.option("-o", "--output", metavar="PICTURE", help="Another way to give it. `-` is stdout.")
@options.data
@shapes_option
@subjects.phase
@options.stage
@options.level
@pass_stderr
def draw(
    stderr: StderrHandler,
    source: Path,
    words: Sequence[str],
    output: str | None,
    data: Path | None,
    shapes: list[Shape],
    phase: str | None,
    stages: list[str],
    level: int | None,
) -> None:
    """Draw a net as SVG, with its shapes.

    The picture is by default named after FILE, and goes to the working directory.

    \b
    Examples:
      netrun draw configs/resnet.prototxt
      netrun draw net.prototxt picture.svg --phase TEST
    """
    stderr.keep_to_notes()
    settings = [word for word in words if "=" in word and not word.lower().endswith(".svg")]
    names = [word for word in (*words, output) if word and word not in settings]
    name, *others = names or [f"{source.resolve().stem}.svg"]
    if others or (name != "-" and not name.lower().endswith(".svg")):
        raise click.UsageError("Give one picture, ending in .svg. `draw_net` has other formats.")
    with subjects.recipe_of(source, settings, data) as recipe:
        picture = draw_svg(subjects.select(recipe, phase, level, stages), shapes).encode()
    if name == "-":
        click.echo(picture)
        return
    with atomic_write(name) as file:
        file.write(picture)
    click.echo(f"Wrote {name}.")
