"""`netrun device_query`."""

import click

from netrun.cli import options
from netrun.devices import describe_device


@click.command("device_query", cls=options.CaffeCommand)
def device_query() -> None:
    """Describe the CPU, or a GPU and its libraries.

    \b
    Examples:
      netrun device_query
      netrun device_query --gpu 0
    """
    for name, value in describe_device().items():
        click.echo(f"{name + ':':<20}{value}")
