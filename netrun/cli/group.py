"""The top-level command: it finds the subcommand, sets up the log and reports errors."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NoReturn

import click

import netrun
from netrun.cli.device_query import device_query
from netrun.cli.flags import Argument, respell
from netrun.cli.messages import StderrHandler, open_log_file
from netrun.cli.sample import sample
from netrun.cli.test import test
from netrun.cli.time import time
from netrun.cli.train import train
from netrun.errors import NetrunError
from netrun.logs import GLOG_LEVELS, logging_to

_INTERRUPTED = 130
_IGNORED_GLOG_SETTINGS = "v vmodule stderrthreshold logbuflevel logbufsecs max_log_size log_link"
_IGNORED_GLOG_SWITCHES = "colorlogtostderr log_prefix stop_logging_if_full_disk"


class _Group(click.Group):
    """The tools are imported only when one is asked for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for names, is_flag in ((_IGNORED_GLOG_SETTINGS, False), (_IGNORED_GLOG_SWITCHES, True)):
            self.params += [
                click.Option([f"--{name}"], is_flag=is_flag, hidden=True, expose_value=False)
                for name in names.split()
            ]

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self.commands, *_tools()]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = cmd_name.replace("-", "_")
        return self.commands.get(name) or _tools().get(name)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Put the group's own flags before the command and all others after it."""
        own = self.get_params(ctx)
        # Only the flags' options can tell the command from the value of a flag before it.
        known = [*own, *(param for command in self.commands.values() for param in command.params)]
        name = next((a.words[0] for a in respell(args, known) if _is_plain(a.words)), None)
        command = self.get_command(ctx, name) if name else None
        if name is None or command is None:
            words = [name] if name else [w for a in respell(args, own) for w in a.words]
            return super().parse_args(ctx, words)

        arguments = list(respell(args, [*own, *command.get_params(ctx)]))
        arguments.remove(Argument(None, [name]))
        before = [word for a in arguments if a.option in self.params for word in a.words]
        after = [word for a in arguments if a.option not in self.params for word in a.words]
        return super().parse_args(ctx, [*before, name, *after])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly.
        except (NetrunError, OSError) as error:
            _fail(ctx, str(error))
        except MemoryError as error:
            _fail(ctx, str(NetrunError(f"out of memory. {error}", help="try a smaller batch")))
        except KeyboardInterrupt:
            _fail(ctx, "interrupted", _INTERRUPTED)


def _tools() -> dict[str, click.Command]:
    from netrun.cli import models, tools

    return models.COMMANDS | tools.COMMANDS


def _is_plain(words: list[str]) -> bool:
    return bool(words) and not words[0].startswith("-")


def _fail(ctx: click.Context, message: str, status: int = 1) -> NoReturn:
    click.echo(f"{click.style('error', fg='red', bold=True)}: {message}", err=True)
    ctx.exit(status)


@click.group(
    cls=_Group,
    commands=[train, test, sample, time, device_query],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(netrun.__version__, message="netrun version %(version)s")
@click.option(
    "--minloglevel",
    type=int,
    default=0,
    envvar="GLOG_minloglevel",
    metavar="0..3",
    help="Hide log lines below info, warning, error or fatal.",
)
@click.option(
    "--log-dir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    envvar="GLOG_log_dir",
    help="Also write the log to a file in this folder.",
)
@click.option(
    "--logtostderr",
    "--alsologtostderr",
    "wants_lines",
    is_flag=True,
    envvar=["GLOG_logtostderr", "GLOG_alsologtostderr"],
    help="Write Caffe's log lines even on a terminal.",
)
@click.pass_context
def main(ctx: click.Context, minloglevel: int, log_dir: Path | None, wants_lines: bool) -> None:
    """Train and run neural networks that are described in Caffe's prototxt files.

    Flags may also be spelled as for Caffe, as in `-solver FILE`, before or after the command.

    \b
    Examples:
      netrun train configs/lenet.prototxt
      netrun test
      caffe train --solver=solver.prototxt 2> train.log
    """
    level = GLOG_LEVELS[min(max(minloglevel, 0), 3)]
    ctx.obj = StderrHandler(level, wants_lines)
    ctx.with_resource(logging_to(ctx.obj))
    if log_dir is not None:
        ctx.with_resource(logging_to(open_log_file(log_dir, level)))
