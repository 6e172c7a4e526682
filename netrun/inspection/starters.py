"""Commented files to start from: copies of the bundled configs."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from netrun.errors import NetrunError, did_you_mean
from netrun.formats.atomic import atomic_write
from netrun.formats.source import printable
from netrun.runs.inputs import BUNDLED, CONFIGS


def templates() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("*.prototxt"))


def write_starter(target: Path, template: str = "starter") -> Path:
    """Copy a config to a new file, or to `net.prototxt` in a folder. Return the file."""
    if template not in (names := templates()):
        hint = did_you_mean(template, names) or f"those are {', '.join(names)}"
        raise NetrunError(f"there is no bundled config `{template}`", help=hint)
    if target.is_dir():
        target /= "net.prototxt"
    elif not target.suffix:
        target = target.with_suffix(".prototxt")
    if os.path.lexists(target):
        raise NetrunError(f"`{target}` already exists", help="remove it, or give another name")
    text = (BUNDLED / f"{template}.prototxt").read_text("utf-8")
    text = text.replace(f"{CONFIGS}/{template}.prototxt", printable(shlex.quote(str(target))))
    with atomic_write(target) as file:
        file.write(text.encode())
    return target
