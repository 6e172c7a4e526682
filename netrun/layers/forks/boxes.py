"""From an SSD detector's offsets and scores to its boxes, as rows of x1, y1, x2 and y2."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

# Boxes that are compared in one go. Larger blocks compare more pairs than greed would reach.
BLOCK = 96

Decoder = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Detection:
    """The settings of a DetectionOutput. None is no limit, or no background."""

    classes: int
    background: int | None
    share_location: bool
    code_type: Literal["CORNER", "CENTER_SIZE", "CORNER_SIZE"]
    use_variances: bool
    clip: bool
    confidence_threshold: float
    nms_threshold: float
    eta: float
    top_k: int | None
    keep_top_k: int | None

    def detect(self, offsets: np.ndarray, scores: np.ndarray, priors: np.ndarray) -> np.ndarray:
        """Return one image's rows of label, score and box, by label and then best first.

        The shapes are (priors, 1 or classes, 4), (priors, classes) and (2, priors, 4).
        """
        prior, label = np.divmod(self._candidates(scores), self.classes)

        def boxes(chosen: np.ndarray) -> np.ndarray:
            own = offsets[prior[chosen], 0 if self.share_location else label[chosen]]
            return self.decode(own, *priors[:, prior[chosen]])

        # With all classes in one queue, the search can end at the last box that an image keeps.
        if self.keep_top_k is not None and self.eta == 1:
            queues = [np.arange(len(label))]
        else:
            queues = [np.flatnonzero(label == each) for each in np.unique(label)]
        found = [self._suppress(queue, label, boxes) for queue in queues]
        kept = np.sort(np.concatenate([prior[:0], *found]))[: self.keep_top_k]
        kept = kept[np.argsort(label[kept], kind="stable")]
        return np.column_stack([label[kept], scores[prior[kept], label[kept]], boxes(kept)])

    def decode(self, offsets: np.ndarray, priors: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """Return the boxes that `offsets` make of `priors`. All have a row for each box."""
        if self.use_variances:
            offsets = offsets * variances
        size = priors[:, 2:] - priors[:, :2]
        if self.code_type == "CENTER_SIZE":
            centre = offsets[:, :2] * size + (priors[:, :2] + priors[:, 2:]) / 2
            reach = np.exp(offsets[:, 2:]) * size / 2
            boxes = np.concatenate([centre - reach, centre + reach], 1)
        else:
            boxes = priors + (offsets if self.code_type == "CORNER" else offsets * np.tile(size, 2))
        return boxes.clip(0, 1) if self.clip else boxes

    def _candidates(self, scores: np.ndarray) -> np.ndarray:
        """Return the flat positions of the scores that count, best first, and at a tie in order."""
        passed = scores > self.confidence_threshold
        if self.background is not None:
            passed[:, self.background] = False
        found, flat = np.flatnonzero(passed), scores.ravel()
        if self.top_k is not None and len(found) > self.top_k:
            counts = np.bincount(found % self.classes)
            for label in np.flatnonzero(counts > self.top_k):
                rivals = np.flatnonzero(passed[:, label])
                passed[:, label] = False
                passed[rivals[_best(scores[rivals, label], self.top_k)], label] = True
            found = np.flatnonzero(passed)
        return found[np.argsort(-flat[found], kind="stable")]

    def _suppress(self, queue: np.ndarray, labels: np.ndarray, decode: Decoder) -> np.ndarray:
        """Return those in `queue` that overlap no earlier survivor with the same label."""
        kept, kept_boxes = queue[:0], np.empty((0, 4), np.float32)
        threshold = self.nms_threshold
        while len(queue) and (self.keep_top_k is None or len(kept) < self.keep_top_k):
            tightens = self.eta < 1 and threshold > 0.5
            length = 1 if tightens else BLOCK
            block, queue = queue[:length], queue[length:]
            boxes = decode(block)
            if len(kept):
                alike = labels[kept, None] == labels[block]
                free = ~(alike & _overlap(kept_boxes, boxes, threshold)).any(0)
                block, boxes = block[free], boxes[free]
            alike = labels[block, None] == labels[block]
            stay = _greedy(alike & _overlap(boxes, boxes, threshold))
            kept = np.concatenate([kept, block[stay]])
            kept_boxes = np.concatenate([kept_boxes, boxes[stay]])
            if tightens and stay.any():
                threshold *= self.eta
        return kept


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the positions of the `count` best scores. The first wins a tie."""
    near = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return near if len(near) == count else near[np.argsort(-scores[near], kind="stable")[:count]]


def _overlap(first: np.ndarray, second: np.ndarray, threshold: float) -> np.ndarray:
    """Return, for each pair of boxes, whether intersection over union is above `threshold`."""
    a, b = np.ascontiguousarray(first.T)[:, :, None], np.ascontiguousarray(second.T)[:, None]
    sides = np.minimum(a[2:], b[2:])
    sides -= np.maximum(a[:2], b[:2])
    np.maximum(sides, 0, out=sides)
    shared = sides[0] * sides[1]
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    return np.asarray(shared / union > threshold)


def _greedy(rivals: np.ndarray) -> np.ndarray:
    """Return which boxes stay, if each one that stays removes its later rivals."""
    removes = np.triu(rivals, 1)
    stay = ~removes.any(0)
    # Each round settles at least one more box, and most blocks take two or three.
    while ((following := ~removes[stay].any(0)) != stay).any():
        stay = following
    return np.asarray(stay)
