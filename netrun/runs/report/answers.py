"""What a classifier answers in a test. The batches are only watched, so no feed is moved."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from netrun.data.images import ImageLoader
from netrun.net.assembly import Assembly
from netrun.net.node import Node
from netrun.solver.scores import feeds

MISTAKES_KEPT = 24


class Mistake(NamedTuple):
    margin: float
    """By how much the answer's score beat that of the true class."""
    truth: int
    answer: int
    confidence: float | None
    image: np.ndarray | None
    origin: str


@dataclass
class Answers:
    """The result of one test."""

    pairs: list[np.ndarray] = field(default_factory=list)
    """For each batch, a row for each example: its label, and the answer."""
    worst: list[Mistake] = field(default_factory=list)


class Examiner:
    """Collects the Answers of a test net."""

    def __init__(self, net: Assembly, judge: Node) -> None:
        self._scores, self._labels = (blob.data_cell for blob in judge.bottoms[:2])
        self._are_logits = judge.layer.type == "SoftmaxWithLoss"
        param = judge.layer.spec.loss_param if self._are_logits else judge.layer.spec.accuracy_param
        self._ignored = param.ignore_label if param.HasField("ignore_label") else -1
        self._images = next(blob.data_cell for node in net.nodes for blob in node.tops)
        self._feed = next(iter(feeds(net)), None)
        for cell in (self._scores, self._labels, self._images):
            cell.need()
        self.answers = Answers()

    @staticmethod
    def of(net: Assembly) -> Examiner | None:
        """Return None unless the net gives each example one class."""
        for kind in ("SoftmaxWithLoss", "Accuracy"):
            for node in reversed(net.nodes):
                if node.layer.type == kind:
                    scores, labels = node.bottoms[:2]
                    if scores.shape[:1] == (labels.count,) and scores.count > labels.count:
                        return Examiner(net, node)
        return None

    def watch(self, batch: int) -> None:
        """Take in the batch that has just run. Number 0 starts a new test."""
        if batch == 0:
            self.answers = Answers()
        labels = self._labels.read().ravel().astype(int)
        scores = self._scores.read().reshape(len(labels), -1)
        rows = np.flatnonzero(labels != self._ignored)
        truths, answers = labels[rows], scores[rows].argmax(axis=1)
        self.answers.pairs.append(np.column_stack([truths, answers]))

        worst = self.answers.worst
        margins = scores[rows, answers] - scores[rows, truths]
        bar = worst[-1].margin if len(worst) == MISTAKES_KEPT else -np.inf
        wrong = np.flatnonzero((answers != truths) & (margins > bar))
        for row in rows[wrong[np.argsort(-margins[wrong], kind="stable")[:MISTAKES_KEPT]]]:
            worst.append(self._mistake(int(row), scores, int(labels[row])))
        worst.sort(key=lambda mistake: -mistake.margin)
        del worst[MISTAKES_KEPT:]

    def _mistake(self, row: int, batch: np.ndarray, truth: int) -> Mistake:
        scores, shape = batch[row], self._images.shape
        answer = int(scores.argmax())
        confidence = float(1 / np.exp(scores - scores[answer]).sum()) if self._are_logits else None
        is_image = len(shape) == 4 and shape[0] == len(batch) and shape[1] in (1, 3)
        image = self._images.read()[row].copy() if is_image and min(shape[2:]) > 1 else None
        margin = float(scores[answer] - scores[truth])
        return Mistake(margin, truth, answer, confidence, image, self._origin(row, len(batch)))

    def _origin(self, row: int, count: int) -> str:
        feed = self._feed
        if feed is None or feed.batch_size != count:
            return ""
        record = int(feed.cursor.records(feed.cursor.position - count + row, 1)[0])
        if isinstance(feed.loader, ImageLoader):
            return feed.loader.source.describe(record)
        return f"record {record}"
