"""What a net makes of one record."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from netrun.inference.records import Record

if TYPE_CHECKING:
    from PIL.Image import Image

Part = tuple[float, float, float, float]
"""Of a picture: left, top, width and height, in its pixels."""


class Guess(NamedTuple):
    label: int
    name: str
    score: float


class Box(NamedTuple):
    """Something that a detector has found. The edges are in the pixels of the picture as given."""

    label: int
    name: str
    score: float
    left: float
    top: float
    right: float
    bottom: float


@dataclass
class Prediction:
    record: Record = field(repr=False)
    seen_part: Callable[[int, int], Part] = field(repr=False)
    outputs: dict[str, np.ndarray] = field(repr=False)
    """Every output of the net, as the net shapes it for a batch of one."""
    classes: list[Guess] = field(default_factory=list)
    """The likeliest classes or, with `label_map`, the commonest, scored by their share of it."""
    boxes: list[Box] | None = None
    label_map: np.ndarray | None = field(default=None, repr=False)
    """For a net that segments, the class at each position."""
    picture: np.ndarray | None = field(default=None, repr=False)
    """For a net that makes pictures, its result: (channels, height, width) bytes, grey or BGR."""
    values: dict[str, np.ndarray] = field(default_factory=dict)
    """The outputs that were read neither as classes nor as boxes."""

    @property
    def source(self) -> str:
        return self.record.name

    def as_dict(self) -> dict[str, Any]:
        """Return the result in the types that JSON has."""
        result: dict[str, Any] = {"source": self.source}
        if self.classes:
            result["classes"] = [guess._asdict() for guess in self.classes]
        if self.boxes is not None:
            result["boxes"] = [box._asdict() for box in self.boxes]
        if self.label_map is not None:
            result["label_map"] = self.label_map.tolist()
        if self.values:
            result["values"] = {name: array.tolist() for name, array in self.values.items()}
        return result

    def annotated(self) -> Image:
        """Return the picture with its boxes, classes or map drawn on it, or the net's picture."""
        from netrun.inference.drawing import annotate

        return annotate(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the annotated picture, in the format that the path's suffix names."""
        from netrun.inference.drawing import save

        save(self.annotated(), path)


def as_bytes(levels: np.ndarray) -> np.ndarray:
    return np.asarray(np.nan_to_num(levels).clip(0, 255).round(), np.uint8)
