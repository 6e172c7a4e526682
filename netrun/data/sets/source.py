"""The records of a Data layer with `backend: AUTO`: one phase's part of a set, with its labels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from netrun.data.holdout import part_for_phase
from netrun.data.sets.arrays import Rows
from netrun.data.sets.base import DataSet, Examples, Shape, few
from netrun.data.sets.find import open_set
from netrun.data.settings import check_batch_fits, reported_at
from netrun.data.sources import Images, ImageSource, Labels, cached_if_small
from netrun.errors import NetrunError
from netrun.formats.diagnostics import Place
from netrun.logs import log
from netrun.proto import caffe_pb2

_MOST_UNREADABLE = 10
"""So many in a row are no accident of single files."""


class _Part(ImageSource):
    def __init__(
        self,
        data: DataSet,
        examples: Examples,
        records: np.ndarray,
        labels: np.ndarray,
        shape: Shape,
    ) -> None:
        # While this holds the set, the net of the other phase need not read it again.
        self._data = data
        self._examples, self._records, self._labels, self._shape = examples, records, labels, shape
        self.decodes, self._unreadable = examples.decodes, set[int]()
        self.first = self._first_readable(0)[1]

    def count(self, limit: int) -> int:
        return min(len(self._records), limit)

    def read(self, records: np.ndarray) -> tuple[Images, Labels]:
        chosen = self._records[records]
        try:
            images = self._examples.read(chosen, self._shape)
        except NetrunError:
            found = [self._first_readable(record) for record in records]
            chosen, images = np.array([x for x, _ in found]), [x for _, x in found]
        if isinstance(images, list):
            images = self.stacked_if_small(images)
        return images, self._labels[chosen]

    def describe(self, record: int) -> str:
        return self._examples.describe(self._records[record])

    def _first_readable(self, start: int) -> tuple[int, np.ndarray]:
        """Return this record or the next, so that a damaged image does not end a long run."""
        errors: dict[int, NetrunError] = {}
        for record in self._records.take(range(start, start + _MOST_UNREADABLE), mode="wrap"):
            try:
                (image,) = self._examples.read(np.array([record]), self._shape)
            except NetrunError as error:
                if not self.decodes:
                    raise
                errors[record] = error
                continue
            for damaged in errors.keys() - self._unreadable:
                self._unreadable.add(damaged)
                log.warning("%s. The next record stands in for it.", errors[damaged].message)
            return record, image
        raise errors[self._records[start]]


def open_source(layer: caffe_pb2.LayerParameter, place: Place, phase: int) -> ImageSource:
    """Return what the Data layer at `place` reads in this phase."""
    param, at = layer.data_param, place.at("data_param")
    path = at.at("source").find(param.source, "data")
    with reported_at(at.at("source")):
        data = open_for(param, path)
    examples, records = part_of(data, param.holdout, phase, at.at("holdout"))
    with reported_at(at.at("source")):
        own = examples.shape_of(0)
        labels = np.zeros(examples.size)
        if len(layer.top) > 1:
            labels = label_numbers(labels_of(examples, path), param.class_name, path)
    shape = (param.channels or own[0], param.height or own[1], param.width or own[2])
    check_batch_fits(param.batch_size, math.prod(shape), at)
    part = _Part(data, examples, records, labels, shape)
    is_at_hand = isinstance(examples, Rows) and own == shape
    return part if is_at_hand or labels.ndim > 1 else cached_if_small(part)


def open_for(param: caffe_pb2.DataParameter, path: Path) -> DataSet:
    return open_set(path, param.label_source, param.column, pairs=param.holdout > 0)


def part_of(data: DataSet, holdout: float, phase: int, place: Place) -> tuple[Examples, np.ndarray]:
    """Return a phase's records. Without a test set, that share of each class is held out."""
    examples = data.test if data.test is not None and phase == caffe_pb2.TEST else data.train
    if data.test is not None or not holdout:
        return examples, np.arange(examples.size)
    order = np.argsort(examples.lots(), kind="stable")
    labels = examples.labels
    if labels is not None and labels.ndim == 1 and 2 * len(np.unique(labels)) <= len(labels):
        # Spread each class evenly along the order, so that its end has the same mixture.
        _, classes, sizes = np.unique(labels[order], return_inverse=True, return_counts=True)
        ranks = np.argsort(np.argsort(classes, kind="stable")) - (sizes.cumsum() - sizes)[classes]
        order = order[np.argsort((ranks + 0.5) / sizes[classes], kind="stable")]
    # Even a handful of records gets a test.
    share = max(holdout, 1 / examples.size) if holdout > 0 and examples.size > 1 else holdout
    return examples, np.sort(
        order[::-1][part_for_phase(len(order), share, phase, "records", place)]
    )


def labels_of(examples: Examples, path: Path) -> np.ndarray:
    if examples.labels is None:
        raise NetrunError(
            f"`{path}` has no labels, and the net needs them",
            help="put the images in a folder for each class, or list them with their labels"
            if examples.decodes
            else "add an array named `y` or `labels`",
        )
    return examples.labels


def as_names(labels: np.ndarray) -> list[str]:
    return labels.tolist() if labels.dtype.kind == "U" else [f"{x:.15g}" for x in labels.tolist()]


def label_numbers(labels: np.ndarray, class_names: Sequence[str], path: Path) -> np.ndarray:
    """Return what the net gets for each label: its place among the class names, if there are any.

    A number is that place already, unless the names are numbers too. So is the 1 of a one-hot row.
    """
    is_text = labels.dtype.kind == "U"
    if not class_names:
        return np.unique(labels, return_inverse=True)[1] if is_text else labels
    if labels.ndim > 1:
        labels = labels.reshape(len(labels), -1).argmax(1)
    distinct, places = np.unique(labels, return_inverse=True)
    found = as_names(distinct)
    numbers = {name: number for number, name in enumerate(class_names)}
    are_numbers = all(name.lstrip("-").isdecimal() for name in class_names)
    if not (is_text or are_numbers or set(found) <= set(numbers)):
        numbers = {str(number): number for number in range(len(class_names))}
    if unknown := [name for name in found if name not in numbers]:
        raise NetrunError(
            f"`{path}` has classes that the net does not know: {few(unknown)}",
            help=f"the net's classes are {few(class_names, 12)}",
        )
    return np.array([numbers[name] for name in found])[places]
