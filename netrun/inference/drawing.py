"""Draws predictions on their pictures."""

from __future__ import annotations

import colorsys
import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from netrun.errors import NetrunError
from netrun.formats.atomic import atomic_write
from netrun.formats.image import ENCODINGS, decode_image, encode_image
from netrun.inference.records import Record
from netrun.inference.results import Box, Part, Prediction, as_bytes

_SMALLEST_SIDE = 224
"""Smaller pictures are enlarged, to leave room for text."""
_GOLDEN_RATIO = 0.618034


def annotate(prediction: Prediction) -> Image.Image:
    if prediction.picture is not None:
        return _as_image(prediction.picture)
    pixels = _pixels(prediction.record)
    zoom = -(-_SMALLEST_SIDE // max(pixels.shape[1:]))
    image = _as_image(pixels).convert("RGB")
    image = image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
    if prediction.label_map is not None:
        _tint(image, prediction.label_map, prediction.seen_part(*pixels.shape[1:]), zoom)
    pen = _Pen(image)
    for box in reversed(prediction.boxes or ()):
        pen.box(box, zoom)
    for row, guess in enumerate(prediction.classes):
        pen.tag(f"{guess.name}: {guess.score:.0%}", 0, row * pen.line_height, guess.label)
    return image


def save(image: Image.Image, path: str | os.PathLike[str]) -> None:
    extension = Path(path).suffix[1:].lower()
    if extension not in ENCODINGS:
        raise NetrunError(f"`{path}` names no format of pictures", help="end it in .png or .jpg")
    content = encode_image(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)[::-1], extension)
    with atomic_write(path) as file:
        file.write(content)


class _Pen:
    """Draws lines and text in proportion to the picture."""

    def __init__(self, image: Image.Image) -> None:
        size = max(12, max(image.size) // 40)
        self._width, self._draw = image.width, ImageDraw.Draw(image)
        self._font, self._margin = ImageFont.load_default(size), size // 6
        self.line_height = size + 3 * self._margin

    def box(self, box: Box, zoom: int) -> None:
        left, right = sorted((box.left * zoom, box.right * zoom))
        top, bottom = sorted((box.top * zoom, box.bottom * zoom))
        colour = _colour(box.label)
        self._draw.rectangle((left, top, right, bottom), outline=colour, width=self._margin)
        self.tag(f"{box.name}: {box.score:.0%}", left, max(top - self.line_height, 0), box.label)

    def tag(self, text: str, left: float, top: float, label: int) -> None:
        text = " ".join(text.split())
        width = self._font.getlength(text) + 2 * self._margin
        left = max(min(left, self._width - width), 0)
        self._draw.rectangle((left, top, left + width, top + self.line_height), _colour(label))
        self._draw.text((left + self._margin, top + self._margin), text, "black", self._font)


def _pixels(record: Record) -> np.ndarray:
    content = record.content
    if isinstance(content, dict) or not record.is_picture:
        raise NetrunError(f"`{record.name}` is not a picture, so nothing can be drawn on it")
    if isinstance(content, Path):
        return decode_image(content.read_bytes(), "color")
    if content.dtype == np.uint8:
        return content
    values = np.nan_to_num(content.astype(np.float64), posinf=0, neginf=0)
    return as_bytes(255 * (values - values.min()) / (np.ptp(values) or 1))


def _as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels[::-1].transpose(1, 2, 0))


def _tint(image: Image.Image, labels: np.ndarray, part: Part, zoom: int) -> None:
    left, top, width, height = (round(edge * zoom) for edge in part)
    present, positions = np.unique(labels, return_inverse=True)
    palette = np.array([(*_colour(label), 140) for label in present], np.uint8)
    tints = Image.fromarray(palette[positions.reshape(labels.shape)])
    tints = tints.resize((max(width, 1), max(height, 1)), Image.Resampling.NEAREST)
    image.paste(tints, (left, top), tints)


def _colour(label: int) -> tuple[int, int, int]:
    """Return a light colour, whose hue is far from those of the labels near this one."""
    hue = (0.7 + label * _GOLDEN_RATIO) % 1
    red, green, blue = (round(255 * x) for x in colorsys.hsv_to_rgb(hue, 0.6, 1))
    return red, green, blue
