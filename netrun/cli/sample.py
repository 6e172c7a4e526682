"""`netrun sample`."""

from __future__ import annotations

import itertools
from pathlib import Path

import click

from netrun.cli import options
from netrun.cli.messages import StderrHandler, pass_stderr
from netrun.cli.output import json_option, print_json
from netrun.runs import Run, TextModel, read_recipe


@click.command()
@click.argument("source", type=options.PATH, required=False, metavar="[RUN | NET WEIGHTS]")
@click.argument("weights_file", type=options.PATH, required=False, metavar="")
@click.option("--prime", default="", metavar="TEXT", help="The text to go on from.")
@click.option(
    "--length",
    type=click.IntRange(min=0),
    callback=options.check_int32,
    default=1000,
    show_default=True,
    metavar="N",
    help="The characters to write after the prime.",
)
@click.option(
    "--temperature",
    default=0.8,
    show_default=True,
    help="Lower is safer and duller. 1 is the net's own odds, and 0 always its first choice.",
)
@click.option("--seed", type=click.IntRange(min=0), metavar="N", help="Makes the text repeatable.")
@json_option
@pass_stderr
def sample(
    stderr: StderrHandler,
    source: Path | None,
    weights_file: Path | None,
    prime: str,
    length: int,
    temperature: float,
    seed: int | None,
    as_json: bool,
) -> None:
    """Write text with a net that was trained on a TextData layer.

    With no arguments, that is the latest run under `runs`. The text goes to stdout, as UTF-8.

    \b
    Examples:
      netrun sample
      netrun sample runs/001-char-lstm --prime "The class " --length 300 --seed 1
      netrun sample --temperature 0 --json
    """
    stderr.keep_to_notes()
    weights = [weights_file] if weights_file else []
    given = options.run_or_net(source, has_weights=bool(weights))
    if isinstance(given, Run):
        weights = weights or [given.find_weights()]
        given = given.net_file
    characters = TextModel(read_recipe(given), weights).sample(length, prime, temperature, seed)
    if as_json:
        print_json({"prime": prime, "text": "".join(characters)})
        return
    for text in itertools.chain([prime], characters, ["\n"]):
        click.echo(text.encode(errors="surrogateescape"), nl=False)
