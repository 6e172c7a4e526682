"""The commands that put a trained model to use."""

import click

from netrun.cli.models import deploy, export, predict

COMMANDS: dict[str, click.Command] = {
    str(command.name): command for command in (predict.predict, deploy.deploy, export.export)
}
