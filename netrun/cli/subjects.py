"""The arguments that `check`, `summary` and `draw` share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click

from netrun.cli import options
from netrun.inspection import choose_net
from netrun.proto.caffe_pb2 import NetState
from netrun.runs import Run, prepare
from netrun.solver.recipe import NetRecipe, Recipe

source = click.argument("source", type=options.PATH, metavar="FILE|RUN")
phase = click.option(
    "--phase",
    type=click.Choice(["TRAIN", "TEST"], case_sensitive=False),
    help="The phase of the net.  [default: TRAIN, or TEST for a deploy net]",
)


@contextmanager
def recipe_of(
    source: Path, settings: Sequence[str], data: Path | None, weights: Sequence[str] = ()
) -> Iterator[Recipe]:
    """Give what `train` would make of a file or a run. Its paths hold while the block runs."""
    with ExitStack() as stack:
        if source.is_dir():
            run = Run.open(source)
            source, data = run.net_file.absolute(), data and data.absolute()
            weights = [str(Path(name).absolute()) for name in weights]
            stack.enter_context(run.in_working_directory())
        yield prepare(source, settings=settings, data=data, weights=weights)


def select(recipe: Recipe, phase: str | None, level: int | None, stages: list[str]) -> NetRecipe:
    net = choose_net(recipe, None if phase is None else NetState(phase=phase).phase)
    net.state.MergeFrom(NetState(level=level, stage=stages))
    return net
