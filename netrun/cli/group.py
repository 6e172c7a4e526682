"""The top-level command: it finds the subcommand, sets up the log and reports errors."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NoReturn

import click

import netrun
from netrun import parallel
from netrun.cli import commands
from netrun.cli.flags import Argument, respell
from netrun.cli.messages import StderrHandler, open_log_file
from netrun.errors import NetrunError, did_you_mean
from netrun.logs import GLOG_LEVELS, logging_to

_INTERRUPTED = 130
_IGNORED_GLOG_SETTINGS = "v vmodule stderrthreshold logbuflevel logbufsecs max_log_size log_link"
_IGNORED_GLOG_SWITCHES = "colorlogtostderr log_prefix stop_logging_if_full_disk"


class _Group(click.Group):
    """Takes its commands from `commands`, and its flags as Caffe does."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for names, is_flag in ((_IGNORED_GLOG_SETTINGS, False), (_IGNORED_GLOG_SWITCHES, True)):
            self.params += [
                click.Option([f"--{name}"], is_flag=is_flag, hidden=True, expose_value=False)
                for name in names.split()
            ]

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for section in commands.by_section().values() for name in section]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return commands.find(cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if commands.find(args[0]) is None and not ctx.resilient_parsing:
            hint = did_you_mean(args[0], self.list_commands(ctx))
            if args[0].endswith(".prototxt"):
                hint = f"did you mean `train {args[0]}`?"
            ctx.fail(str(NetrunError(f"No such command {args[0]!r}.", help=hint)))
        return super().resolve_command(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the commands under headings, and the options after them."""
        for heading, section in commands.by_section().items():
            with formatter.section(heading):
                formatter.write_dl([(n, c.get_short_help_str(120)) for n, c in section.items()])
        click.Command.format_options(self, ctx, formatter)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Put the group's own flags before the command and all others after it."""
        if ctx.resilient_parsing:
            # A line that the shell is completing may end before a flag's value.
            return super().parse_args(ctx, args)
        own = self.get_params(ctx)
        name = _command_name(args, own)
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


def _command_name(args: list[str], own: list[click.Parameter]) -> str | None:
    first = next((a.words for a in respell(args, own) if a.option is None), None)
    if first is None or _is_plain(first):
        return first[0] if first else None
    # Only a flag's option can tell the command from the value of that flag before it.
    known = [param for c in map(commands.find, commands.CAFFE_COMMANDS) if c for param in c.params]
    return next((a.words[0] for a in respell(args, own + known) if _is_plain(a.words)), None)


def _is_plain(words: list[str]) -> bool:
    return bool(words) and not words[0].startswith("-")


def _fail(ctx: click.Context, message: str, status: int = 1) -> NoReturn:
    parallel.report_failure(message)
    click.echo(f"{click.style('error', fg='red', bold=True)}: {message}", err=True)
    ctx.exit(status)


@click.group(
    cls=_Group,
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
      netrun summary configs/resnet.prototxt
      caffe train --solver=solver.prototxt 2> train.log
    """
    level = GLOG_LEVELS[min(max(minloglevel, 0), 3)]
    ctx.obj = StderrHandler(level, wants_lines)
    ctx.with_resource(logging_to(ctx.obj))
    if log_dir is not None:
        ctx.with_resource(logging_to(open_log_file(log_dir, level)))
