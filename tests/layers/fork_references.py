"""The formulas of the forks' layers, in plain NumPy and loops."""

import itertools
import math

import numpy as np

F = np.float32


def prior_boxes(
    cells, image, smaller, larger=(), ratios=(), variances=(0.1,) * 4, steps=None, **more
):
    (height, width), offset = image, more.get("offset", 0.5)
    down, across = steps or (height / cells[0], width / cells[1])
    boxes = []
    for row, column, (n, side) in itertools.product(*map(range, cells), enumerate(smaller)):
        x, y = (column + offset) * across, (row + offset) * down
        sizes = [(side, side)] + [(math.sqrt(side * big),) * 2 for big in larger[n : n + 1]]
        for w, h in sizes + [(side * r**0.5, side / r**0.5) for r in ratios]:
            boxes.append(
                np.divide([x - w / 2, y - h / 2, x + w / 2, y + h / 2], [width, height] * 2)
            )
    corners = np.clip(boxes, 0, 1) if more.get("clip") else np.array(boxes)
    return np.array([[corners.ravel(), np.tile(variances, len(boxes))]])


def _decode(offset, prior, code):
    x1, y1, x2, y2 = prior
    w, h = x2 - x1, y2 - y1
    if code != "CENTER_SIZE":
        return prior + offset * (1 if code == "CORNER" else np.array([w, h, w, h]))
    x, y = (x1 + x2) / 2 + offset[0] * w, (y1 + y2) / 2 + offset[1] * h
    w, h = w * math.exp(offset[2]), h * math.exp(offset[3])
    return np.array([x - w / 2, y - h / 2, x + w / 2, y + h / 2])


def _overlap(a, b):
    w, h = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    if w <= 0 or h <= 0:
        return 0
    return w * h / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - w * h)


def _suppress(scored, threshold, eta):
    kept = []
    for score, box in scored:
        if all(_overlap(box, other) <= threshold for _, other in kept):
            kept.append((score, box))
            threshold *= eta if threshold > 0.5 else 1
    return kept


def detections(offsets, scores, priors, classes, code="CORNER", **settings):
    get = settings.get
    corners, variances = priors.reshape(2, -1, 4)
    offsets = offsets.reshape(len(offsets), len(corners), -1, 4)
    offsets = offsets if get("encoded") else offsets * variances[:, None]
    rows = []
    for image, table in enumerate(scores.reshape(len(scores), -1, classes)):
        found = []
        for label in set(range(classes)) - {get("background", 0)}:
            column, scored = table[:, label], []
            for n in sorted(range(len(column)), key=lambda n: -column[n])[: get("top_k")]:
                box = _decode(offsets[image, n, label % offsets.shape[2]], corners[n], code)
                if column[n] > get("floor", -math.inf):
                    scored.append((column[n], list(box.clip(0, 1) if get("clip") else box)))
            kept = _suppress(scored, get("threshold", 0.3), get("eta", 1))
            found += [[image, label, score, *box] for score, box in kept]
        best = sorted(found, key=lambda row: -row[2])[: get("keep_top_k")]
        rows += sorted(best, key=lambda row: row[1])
    return np.array([[rows or [[image, *[-1] * 6] for image in range(len(scores))]]])


def bn(x, scale, shift, mean=None, variance=None, *, eps, over=(0, 2, 3)):
    if mean is None:
        mean, variance = x.mean(over, keepdims=True), x.var(over, keepdims=True)
    return scale * (x - mean) / np.sqrt(variance + eps) + shift


def smooth_l1(x, targets, inside=1, outside=1, sigma=1):
    d = inside * (x - targets)
    costs = np.where(abs(d) < sigma**-2, (sigma * d) ** 2 / 2, abs(d) - 0.5 / sigma**2)
    return (outside * costs).sum() / len(x)


def unpool(x, mask, size):
    y = np.zeros((*x.shape[:2], *size))
    for n, c, row, column in np.ndindex(x.shape):
        y[n, c].flat[int(mask[n, c, row, column])] = x[n, c, row, column]
    return y


def bilinear(x, size):
    def stretch(line, count):
        return np.interp(np.linspace(0, len(line) - 1, count), range(len(line)), line)

    return np.apply_along_axis(stretch, 3, np.apply_along_axis(stretch, 2, x, size[0]), size[1])


def _round(number):
    return int(math.copysign(math.floor(abs(number) + 0.5), number))


def _span(start, end):
    return slice(max(math.floor(start), 0), max(math.ceil(end), 0))


def roi_bins(box, bins, scale):
    """Yield each bin's position, and its cells as a pair of slices."""
    x1, y1, x2, y2 = (_round(F(corner) * F(scale)) for corner in box[1:])
    h, w = F(max(y2 - y1 + 1, 1)) / F(bins[0]), F(max(x2 - x1 + 1, 1)) / F(bins[1])
    for i, j in np.ndindex(bins):
        rows = _span(y1 + float(F(i) * h), y1 + float(F(i + 1) * h))
        yield (i, j), (rows, _span(x1 + float(F(j) * w), x1 + float(F(j + 1) * w)))


def roi_pooling(x, boxes, bins, scale):
    y = np.zeros((len(boxes), x.shape[1], *bins))
    for n, box in enumerate(boxes):
        for (i, j), (rows, columns) in roi_bins(box, bins, scale):
            if (cells := x[int(box[0]), :, rows, columns]).size:
                y[n, :, i, j] = cells.max((1, 2))
    return y


def psroi_pooling(x, boxes, side, scale):
    y = np.zeros((len(boxes), x.shape[1] // side**2, side, side))
    for n, c, i, j in np.ndindex(y.shape):
        image, *corners = boxes[n]
        x1, y1, x2, y2 = (F(_round(corner) + k // 2) * F(scale) for k, corner in enumerate(corners))
        h, w = max(y2 - y1, F(0.1)) / F(side), max(x2 - x1, F(0.1)) / F(side)
        rows = _span(F(i) * h + y1, F(i + 1) * h + y1)
        columns = _span(F(j) * w + x1, F(j + 1) * w + x1)
        if (cells := x[int(image), (c * side + i) * side + j, rows, columns]).size:
            y[n, c, i, j] = cells.mean()
    return y
