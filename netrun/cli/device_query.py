"""`netrun device_query`."""

import click

from netrun.cli import options
from netrun.devices import describe_cpu


@click.command("device_query", cls=options.CaffeCommand)
def device_query() -> None:
    """Describe the device that nets run on.

    \b
    Example:
      netrun device_query
    """
    for name, value in describe_cpu().items():
        click.echo(f"{name + ':':<20}{value}")
