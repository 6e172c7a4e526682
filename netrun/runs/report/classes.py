"""The parts of the report on a classifier: its confusion matrix and its worst mistakes."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from xml.etree.ElementTree import Element

import numpy as np

from netrun.runs.report.answers import Answers, Mistake
from netrun.runs.report.markup import shorten, tag

_CLASSES_SHOWN, _THUMBNAIL = 20, 96


def confusion_matrix(answers: Answers, names: Sequence[str]) -> Element:
    """Of many classes, show those that are most often part of a mistake."""
    pairs = np.concatenate(answers.pairs)
    present = np.flatnonzero(np.bincount(pairs.ravel()))
    errors = np.bincount(pairs[pairs[:, 0] != pairs[:, 1]].ravel(), minlength=pairs.max() + 1)
    shown = np.sort(present[np.argsort(-errors[present], kind="stable")[:_CLASSES_SHOWN]]).tolist()
    labels = [_name(number, names) for number in shown]
    heads = (tag("th", tag("span", shorten(label, 20)), title=label) for label in labels)
    rows = [tag("tr", tag("th"), *heads, tag("th", tag("span", "right")))]
    for truth, label in zip(shown, labels, strict=True):
        given = pairs[pairs[:, 0] == truth, 1]
        cells = (_cell(int((given == n).sum()), len(given), n == truth) for n in shown)
        right = tag("th", f"{(given == truth).mean():.1%}" if len(given) else "")
        rows.append(tag("tr", tag("th", shorten(label, 20), title=label), *cells, right))
    note = "Rows are the true classes, and columns the answers."
    if len(shown) < len(present):
        note += f" These are the {len(shown)} of {len(present):,} with the most mistakes."
    style = "matrix" if max(map(len, labels)) <= 3 else "matrix upright"
    table = tag("div", tag("table", *rows, class_=style), class_="wide")
    return tag("figure", tag("figcaption", tag("b", "Confusion matrix"), note), table)


def worst_mistakes(answers: Answers, names: Sequence[str]) -> Element:
    wrong = sum(int((pairs[:, 0] != pairs[:, 1]).sum()) for pairs in answers.pairs)
    note = f"{wrong:,} of {sum(map(len, answers.pairs)):,} answers were wrong."
    gallery = tag("ul", *(_mistake(mistake, names) for mistake in answers.worst), class_="gallery")
    return tag("figure", tag("figcaption", tag("b", "Worst mistakes"), note), gallery)


def _name(number: int, names: Sequence[str]) -> str:
    return names[number] if number < len(names) else str(number)


def _cell(count: int, total: int, is_right: bool) -> Element:
    if not count:
        return tag("td")
    # The root lets a few mistakes show.
    colour, strength = "37 99 235" if is_right else "225 29 72", (count / total) ** 0.5
    style = f"background: rgb({colour} / {strength:.2f}){'; color: white' * (strength > 0.6)}"
    return tag("td", str(count), style=style)


def _mistake(mistake: Mistake, names: Sequence[str]) -> Element:
    truth, answer = _name(mistake.truth, names), _name(mistake.answer, names)
    sure = "" if mistake.confidence is None else f" {mistake.confidence:.0%}"
    if mistake.image is None:
        subject = tag("small", shorten(mistake.origin, 40))
    else:
        subject = tag("img", src=_thumbnail(mistake.image), alt=mistake.origin)
    return tag(
        "li",
        subject,
        tag("div", shorten(truth, 24)),
        tag("div", f"→ {shorten(answer, 24)}{sure}", class_="wrong"),
        title=f"{mistake.origin}: {truth}, taken for {answer}",
    )


def _thumbnail(planes: np.ndarray) -> str:
    """Show what the net saw, in BGR or grey, stretched to the whole range of brightness."""
    from PIL import Image

    planes = np.nan_to_num(planes, posinf=0, neginf=0)
    pixels = ((planes - planes.min()) * (255 / (np.ptp(planes) or 1))).round().astype(np.uint8)
    image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels[::-1].transpose(1, 2, 0))
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
