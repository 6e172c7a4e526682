"""The flags that several commands share."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from netrun import devices, parallel
from netrun.logs import NOTICE, log
from netrun.runs import Run

PATH = click.Path(path_type=Path)

_CAFFE_FLAGS = (
    "solver model weights snapshot iterations phase level stage sigint_effect sighup_effect"
)


class CaffeCommand(click.Command):
    """One of Caffe's four commands, each of which takes the flags of the others too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        own = {opt.lstrip("-").replace("-", "_") for param in self.params for opt in param.opts}
        self.params += [
            click.Option([f"--{name}"], hidden=True, expose_value=False, callback=_ignore)
            for name in _CAFFE_FLAGS.split()
            if name not in own
        ]
        gpu(self)


def split_at_commas(ctx: click.Context, param: click.Parameter, text: str | None) -> list[str]:
    return [name for name in map(str.strip, (text or "").split(",")) if name]


def check_int32(ctx: click.Context, param: click.Parameter, number: int | None) -> int | None:
    """Hold a number to what Caffe's files can store, without cluttering the help with the range."""
    if number is not None and abs(number) >= 2**31:
        raise click.BadParameter(f"{number} does not fit in 32 bits.")
    return number


def paths_and_settings(words: Sequence[str], most: int) -> tuple[list[Path | None], list[str]]:
    """Divide a command's arguments into `most` paths, filled up with None, and `key=value`s."""
    # A layer's name may hold a slash, but so does a path such as `sweep/lr=0.1/net.prototxt`.
    settings = [x for x in words if re.match(r"[^=]+=", x) and not os.path.exists(x)]  # noqa: PTH110
    paths: list[Path | None] = [Path(word) for word in words if word not in settings]
    if len(paths) > most:
        raise click.UsageError(
            f"Got unexpected extra argument ({paths[most]}). Data goes after --data, "
            "and a setting is written without spaces, as in base_lr=0.1."
        )
    return paths + [None] * (most - len(paths)), settings


def one_file(argument: Path | None, flag: Path | None, what: str) -> Path:
    """Return the file that was given either as an argument or with Caffe's flag."""
    if (file := argument or flag) is None or (argument and flag):
        raise click.UsageError(f"Give one {what}.")
    return file


def run_or_net(source: Path | None, has_weights: bool) -> Run | Path:
    """Return what `[RUN | NET WEIGHTS]` names: a run, by default the latest, or a net's file."""
    if source is None:
        return Run.latest()
    if source.is_dir() or not (has_weights or source.suffix):
        return Run.open(source)
    if not has_weights:
        raise click.UsageError(f"'{source}' is not a run's folder. Give a net with its weights.")
    return source


def _ignore(ctx: click.Context, param: click.Parameter, value: str | None) -> None:
    if value is not None:
        log.log(NOTICE, "As in Caffe, `%s` ignores `-%s`.", ctx.info_name, param.name)


def _choose_gpu(ctx: click.Context, param: click.Parameter, text: str | None) -> None:
    # Early Caffes took -1 for the CPU, and scripts still pass it.
    if text == "-1":
        devices.set_mode_cpu()
    elif text:
        numbers = devices.gpu_numbers(text)
        if ctx.command.name == "train":
            parallel.use_gpus(numbers)
            return
        if len(numbers) > 1:
            log.log(NOTICE, "Only `train` uses several GPUs, so this takes GPU %d.", numbers[0])
        devices.use_gpu(numbers[0])


gpu = click.option(
    "--gpu",
    metavar="N",
    expose_value=False,
    callback=_choose_gpu,
    help="Run on this GPU. `train` also takes a list, or `all`.",
)
level = click.option(
    "--level", type=int, callback=check_int32, metavar="N", help="The level for the layers' rules."
)
stage = click.option(
    "--stage",
    "stages",
    metavar="A,B",
    callback=split_at_commas,
    help="Stages for the layers' rules.",
)
data = click.option(
    "--data",
    type=PATH,
    metavar="PATH",
    help="What the net reads: a folder with a folder of images for each class, a list of images, "
    "IDX files, a NumPy, CSV or HDF5 file, or a database; for TextData a text file.",
)
label = click.option(
    "--label", metavar="NAME", help="The column or the array of --data that holds the labels."
)
settings = click.argument("settings", nargs=-1, metavar="[KEY=VALUE]...")
words = partial(click.argument, "words", nargs=-1)
weights = partial(click.option, "--weights", metavar="A,B", callback=split_at_commas)
iterations = partial(click.option, "--iterations", type=click.IntRange(min=1), metavar="N")
