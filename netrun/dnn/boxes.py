"""Non-maximum suppression of boxes given as (left, top, width, height)."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from netrun.errors import NetrunError

Kept = np.ndarray | tuple[()]
"""Numbers of boxes, the best first. OpenCV gives an empty tuple for none."""


def NMSBoxes(
    bboxes: ArrayLike,
    scores: ArrayLike,
    score_threshold: float,
    nms_threshold: float,
    eta: float = 1.0,
    top_k: int = 0,
) -> Kept:
    """Keep those of the `top_k` boxes above `score_threshold` that overlap no better one by more
    than `nms_threshold`. While that is above 0.5, each box kept multiplies it by `eta`.
    """
    classes = np.zeros(np.size(scores))
    return NMSBoxesBatched(bboxes, scores, classes, score_threshold, nms_threshold, eta, top_k)


def NMSBoxesBatched(
    bboxes: ArrayLike,
    scores: ArrayLike,
    class_ids: ArrayLike,
    score_threshold: float,
    nms_threshold: float,
    eta: float = 1.0,
    top_k: int = 0,
) -> Kept:
    """Like `NMSBoxes`, but a box suppresses only those of its own class."""
    boxes, classes = np.asarray(bboxes, np.float64), np.ravel(class_ids)
    scores = np.ravel(scores).astype(np.float32)
    if boxes.size != 4 * len(scores) or len(classes) != len(scores):
        raise NetrunError("each box needs four numbers, one score and, if any, one class")
    order = np.argsort(-scores, kind="stable")
    order = order[scores[order] > np.float32(score_threshold)][: top_k if top_k > 0 else None]
    boxes, classes = boxes.reshape(-1, 4)[order], classes[order]
    kept, limit, worst = [], np.float32(nms_threshold), np.zeros(len(order), np.float32)
    for n, number in enumerate(order):
        if worst[n] <= limit:
            kept.append(number)
            np.maximum(worst, _overlaps(boxes[n], boxes) * (classes == classes[n]), out=worst)
            limit *= np.float32(eta if eta < 1 and limit > 0.5 else 1)
    return np.array(kept, np.int32) if kept else ()


def _overlaps(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the intersections over the unions. To OpenCV, two empty boxes are the same."""
    far = np.minimum(box[:2] + box[2:], boxes[:, :2] + boxes[:, 2:])
    common = (far - np.maximum(box[:2], boxes[:, :2])).clip(min=0).prod(axis=1)
    union = box[2:].prod() + boxes[:, 2:].prod(axis=1) - common
    shares = np.divide(common, union, out=np.ones(len(boxes)), where=union > 0)
    # OpenCV goes by way of the distance in single precision, which decides ties with the limit.
    return np.asarray(1 - (1 - shares).astype(np.float32))
