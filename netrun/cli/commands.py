"""The table of commands. A command's module is imported only when the command is asked for."""

from __future__ import annotations

from importlib import import_module

import click

CAFFE_COMMANDS = ("train", "test", "time", "device_query")

SECTIONS = {
    "Train": ("init", "data", "train", "test"),
    "Use a model": ("models", "sample"),
    "Inspect": ("check", "summary", "draw", "time", "device_query"),
    "Caffe's tools": ("tools",),
    "Set up": ("completion",),
}
"""Modules of this package, by their heading in the help. Each holds the command of its name."""

_COLLECTIONS = ("models", "tools")
"""The exceptions, which have a dict `COMMANDS`."""


def find(name: str) -> click.Command | None:
    """Return the command of this name, in which `-` may stand for `_`."""
    name = name.replace("-", "_")
    has_module = any(name in modules for modules in SECTIONS.values())
    for module in [name] if has_module else _COLLECTIONS:
        if command := _commands_in(module).get(name):
            return command
    return None


def by_section() -> dict[str, dict[str, click.Command]]:
    return {
        heading: dict(entry for module in modules for entry in _commands_in(module).items())
        for heading, modules in SECTIONS.items()
    }


def _commands_in(name: str) -> dict[str, click.Command]:
    module = import_module(f"netrun.cli.{name}")
    return module.COMMANDS if name in _COLLECTIONS else {name: getattr(module, name)}
