"""Results for programs to read."""

from __future__ import annotations

import json

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def print_json(result: object) -> None:
    """Print strict JSON, in which a number that is not finite is `null`."""
    strict = json.loads(json.dumps(result, default=str), parse_constant=lambda name: None)
    click.echo(json.dumps(strict, indent=2))
