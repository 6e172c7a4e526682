"""The tools that work on a net's or a solver's file."""

from pathlib import Path

import click

from netrun.formats import upgrade_files
from netrun.formats.legacy import upgrade_net
from netrun.formats.prototxt import read_prototxt
from netrun.proto import caffe_pb2

_PATH = click.Path(path_type=Path)
_PHASES = {"TRAIN": caffe_pb2.TRAIN, "TEST": caffe_pb2.TEST, "ALL": None}


@click.command("upgrade_net_proto_text")
@click.argument("source", type=_PATH)
@click.argument("target", type=_PATH)
def upgrade_net_proto_text(source: Path, target: Path) -> None:
    """Rewrite an old net's text in today's format.

    Comments are not kept. netrun also runs old files as they are.

    \b
    Example:
      netrun upgrade_net_proto_text old.prototxt new.prototxt
    """
    upgrade_files.upgrade_net_text(source, target)


@click.command("upgrade_net_proto_binary")
@click.argument("source", type=_PATH)
@click.argument("target", type=_PATH)
def upgrade_net_proto_binary(source: Path, target: Path) -> None:
    """Rewrite an old caffemodel in today's format.

    \b
    Example:
      netrun upgrade_net_proto_binary old.caffemodel new.caffemodel
    """
    upgrade_files.upgrade_net_binary(source, target)


@click.command("upgrade_solver_proto_text")
@click.argument("source", type=_PATH)
@click.argument("target", type=_PATH)
def upgrade_solver_proto_text(source: Path, target: Path) -> None:
    """Rewrite an old solver in today's format.

    \b
    Example:
      netrun upgrade_solver_proto_text old_solver.prototxt solver.prototxt
    """
    upgrade_files.upgrade_solver_text(source, target)


@click.command("draw_net")
@click.argument("net", type=_PATH)
@click.argument("image", type=_PATH)
@click.option(
    "--rankdir",
    type=click.Choice(["LR", "RL", "TB", "BT"], case_sensitive=False),
    default="LR",
    show_default=True,
    help="The direction in which the layers follow each other, such as left to right.",
)
@click.option(
    "--phase",
    type=click.Choice(list(_PHASES), case_sensitive=False),
    default="ALL",
    show_default=True,
    help="Draw only the layers of this phase.",
)
@click.option("--display_lrm", is_flag=True, help="Show the learning-rate multipliers.")
def draw_net(net: Path, image: Path, rankdir: str, phase: str, display_lrm: bool) -> None:
    """Draw a net with Graphviz, as Caffe does.

    IMAGE's extension chooses the format. `netrun draw` needs no Graphviz.

    \b
    Example:
      netrun draw_net lenet.prototxt lenet.svg --rankdir TB --phase TRAIN
    """
    from netrun.pycaffe.draw import draw_net_to_file

    spec, _ = upgrade_net(*read_prototxt(net, caffe_pb2.NetParameter))
    click.echo(f"Drawing net to {image}")
    draw_net_to_file(spec, image, rankdir, _PHASES[phase], display_lrm)
