"""The `netrun` command, which is also installed as `caffe`."""

from netrun.cli.group import main

__all__ = ["main"]
