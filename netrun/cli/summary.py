"""`netrun summary`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import click
from rich.cells import cell_len
from rich.filesize import decimal

from netrun.blob import describe_shape
from netrun.cell import Shape
from netrun.cli import options, subjects
from netrun.cli.messages import StderrHandler, pass_stderr
from netrun.cli.models.flags import shapes as shapes_option
from netrun.cli.output import json_option, print_json
from netrun.formats.source import printable
from netrun.inspection import Summary, summarize

_HEADINGS = ("Layer", "Type", "Output", "Params", "FLOPs", "Memory")
_TEXT_COLUMNS = 3


@click.command()
@subjects.source
@options.settings
@options.data
@shapes_option
@subjects.phase
@options.stage
@options.level
@json_option
@pass_stderr
def summary(
    stderr: StderrHandler,
    source: Path,
    settings: Sequence[str],
    data: Path | None,
    shapes: list[Shape],
    phase: str | None,
    stages: list[str],
    level: int | None,
    as_json: bool,
) -> None:
    """Show a net's shapes, params, FLOPs and memory.

    The figures are for one forward pass on one batch. Nothing is run.

    \b
    Examples:
      netrun summary configs/lenet.prototxt
      netrun summary configs/resnet.prototxt --data photos
      netrun summary deploy.prototxt --shape 1x3x448x448 --json
    """
    stderr.keep_to_notes()
    with subjects.recipe_of(source, settings, data) as recipe:
        result = summarize(subjects.select(recipe, phase, level, stages), shapes)
    if as_json:
        print_json(asdict(result))
        return
    click.secho(
        f"{printable(result.name or source.name)}, in the {result.phase} phase\n", bold=True
    )
    for line in _table(result):
        click.echo(line)
    frozen = result.params - result.learned_params
    click.echo(
        f"\nParams   {result.params:,}{f', of which {frozen:,} are not learned' * bool(frozen)}\n"
        f"Forward  {_count(result.flops)}FLOPs a batch, "
        f"with {_count(result.multiply_adds).strip()} multiply-adds\n"
        f"Memory   {decimal(result.param_bytes)} of params, "
        f"and {decimal(result.blob_bytes)} of blobs if none were fused away or reused"
    )


def _table(result: Summary) -> Iterator[str]:
    """Plain lines, which unlike a fitted table never cut a name short."""
    rows = [_HEADINGS] + [
        (
            printable(layer.name),
            printable(layer.type),
            ", ".join(map(describe_shape, layer.tops.values())),
            f"{layer.params:,}" if layer.params else "",
            _count(layer.flops).strip() if layer.flops else "",
            decimal(layer.blob_bytes).replace("bytes", "B") if layer.blob_bytes else "",
        )
        for layer in result.layers
    ]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        pads = (" " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True))
        cells = (row[n] + pad if n < _TEXT_COLUMNS else pad + row[n] for n, pad in enumerate(pads))
        yield click.style("  ".join(cells).rstrip(), bold=row is _HEADINGS)


def _count(number: float) -> str:
    """Return a count to three digits, to go before a unit: `3.86 G`."""
    for prefix in ("", "k", "M", "G"):
        if number < 999.5:
            return f"{number:.3g} {prefix}"
        number /= 1000
    return f"{number:,.1f} T"
