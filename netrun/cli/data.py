"""`netrun data`."""

from __future__ import annotations

import shlex
from pathlib import Path

import click

from netrun.cli import options
from netrun.cli.output import json_option, print_json
from netrun.data import downloads


@click.group()
def data() -> None:
    """Fetch well-known data sets.

    \b
    Example:
      netrun data get fashion-mnist
    """


@data.command()
@click.argument("name", type=click.Choice(list(downloads.DATA_SETS), case_sensitive=False))
@click.argument("folder", type=options.PATH, required=False)
@click.option(
    "--mirror",
    metavar="URL",
    envvar="NETRUN_DATA_MIRROR",
    show_envvar=True,
    help="Another folder with the original files. Their checksums must still match.",
)
@json_option
def get(name: str, folder: Path | None, mirror: str | None, as_json: bool) -> None:
    """Download a data set, and check it.

    It goes to FOLDER, by default one of its own name, in the form that `--data` takes.

    \b
    Examples:
      netrun data get fashion-mnist && netrun train configs/lenet.prototxt --data fashion-mnist
      netrun data get cifar10 && netrun train configs/cifar10.prototxt
    """
    from netrun.cli.progress import download_bar

    data_set, folder = downloads.DATA_SETS[name], folder or Path(name)
    with download_bar(name, sum(file.size for file in data_set.files)) as advance:
        is_new = downloads.download(data_set, folder, mirror, advance)
    if as_json:
        print_json({"name": name, "folder": folder, "downloaded": is_new})
    else:
        use = f"Train on it with `--data {shlex.quote(str(folder))}`."
        click.echo(f"{name} is {'now' if is_new else 'already'} in {folder}. {use}")
