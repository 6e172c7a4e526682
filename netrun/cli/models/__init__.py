"""The commands that put a trained model to use."""

import click

COMMANDS: dict[str, click.Command] = {}
