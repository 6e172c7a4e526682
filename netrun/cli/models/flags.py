"""The flags that the commands for trained models share."""

from __future__ import annotations

import re

import click

from netrun.cell import Shape


def parse_shape(text: str) -> Shape:
    if not re.fullmatch(r"[1-9][0-9]{0,8}([xX,][1-9][0-9]{0,8})*", text):
        raise click.BadParameter(f"{text!r} is not a list of sizes such as 1x3x240x320.")
    return tuple(map(int, re.findall(r"[0-9]+", text)))


shapes = click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="NxCxHxW",
    callback=lambda ctx, param, texts: [parse_shape(text) for text in texts],
    help="The shape of the net's input. Repeat it for a net with several.",
)
