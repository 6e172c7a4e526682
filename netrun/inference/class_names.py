"""Reads the names of a net's classes."""

from __future__ import annotations

from pathlib import Path

from netrun.data.text_lines import numbered_lines
from netrun.errors import NetrunError
from netrun.formats.outline import outline
from netrun.formats.source import Source


def read_class_names(path: Path) -> list[str]:
    """Read a file with a name on each line, or the label map that comes with an SSD."""
    lines = [" ".join(line.split()) for _, line in numbered_lines(path)]
    if not lines:
        raise NetrunError(f"`{path}` names no classes", help="write a name on each line")
    if not any(line.replace(" ", "").startswith("item{") for line in lines):
        return lines
    names = {}
    for item in outline(Source(path.read_text("utf-8-sig", "replace"), str(path))):
        fields = {entry.name.text: entry.value.text.strip("\"'") for entry in item.children or ()}
        if not fields.get("label", "").isdecimal():
            raise item.name.error("an item of a label map needs a `label` of 0 or more")
        names[int(fields["label"])] = fields.get("display_name") or fields.get("name", "")
    if (last := max(names, default=0)) >= 1 << 20:
        raise NetrunError(f"`{path}` has the label {last:,}, which no net has as many classes for")
    return [names.get(label) or str(label) for label in range(last + 1)]
