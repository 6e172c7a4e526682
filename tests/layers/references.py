"""The layers' formulas in plain NumPy and loops."""

import math

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def per_plane(vector, x):
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def _pairs(counts, kernel, stride, pad, dilation, sizes):
    """Yield (place, tap, pixel) for each tap of each window that lies inside `sizes`."""
    for place in np.ndindex(*counts):
        for tap in np.ndindex(*kernel):
            pixel = np.multiply(place, stride) + np.multiply(tap, dilation) - pad
            if (pixel >= 0).all() and (pixel < sizes).all():
                yield place, tap, tuple(pixel)


def _dense(w, groups):
    """Return grouped filters as full ones, with zeros between the groups."""
    rows, columns = len(w) // groups, w.shape[1]
    full = np.zeros((len(w), columns * groups, *w.shape[2:]))
    for row in range(len(w)):
        full[row, row // rows * columns :][:columns] = w[row]
    return full


def convolution(x, w, b=None, stride=1, pad=0, dilation=1, groups=1):
    w, kernel, sizes = _dense(w, groups), np.array(w.shape[2:]), np.array(x.shape[2:])
    counts = (sizes + np.multiply(2, pad) - dilation * (kernel - 1) - 1) // stride + 1
    y = np.zeros((len(x), len(w), *counts))
    for place, tap, pixel in _pairs(counts, kernel, stride, pad, dilation, sizes):
        y[(..., *place)] += x[(..., *pixel)] @ w[(..., *tap)].T
    return y if b is None else y + per_plane(b, y)


def deconvolution(x, w, b=None, stride=1, pad=0, dilation=1, groups=1):
    w, kernel, counts = _dense(w, groups), np.array(w.shape[2:]), np.array(x.shape[2:])
    sizes = stride * (counts - 1) + dilation * (kernel - 1) + 1 - np.multiply(2, pad)
    y = np.zeros((len(x), w.shape[1], *sizes))
    for place, tap, pixel in _pairs(counts, kernel, stride, pad, dilation, sizes):
        y[(..., *pixel)] += x[(..., *place)] @ w[(..., *tap)]
    return y if b is None else y + per_plane(b, y)


def im2col(x, kernel, **geometry):
    """Each output channel is the convolution with a filter that holds a single 1."""
    taps = x.shape[1] * math.prod(kernel)
    return convolution(x, np.eye(taps).reshape(taps, -1, *kernel), **geometry)


def pool(x, method, counts, kernel, stride, pad=0):
    """Apply `method(values inside the image, size of the window inside the padded image)`."""
    y = np.zeros((*x.shape[:-2], *counts))
    for place in np.ndindex(*counts):
        start = np.multiply(place, stride) - pad
        end = np.minimum(start + kernel, np.add(x.shape[-2:], pad))
        inside = x[(..., *map(slice, np.maximum(start, 0), end))]
        y[(..., *place)] = method(inside.reshape(*x.shape[:-2], -1), np.prod(end - start))
    return y


def largest(values, size):
    return values.max(-1)


def average(values, size):
    return values.sum(-1) / size


def total(values, size):
    return values.sum(-1)


def expected_pick(values, size):
    return (values**2).sum(-1) / values.sum(-1)


def maxima_and_positions(x, *geometry):
    y = pool(x, largest, *geometry)
    planes = x.reshape(*x.shape[:2], 1, 1, -1)
    return y, (planes == y[..., None]).argmax(-1)


def pyramid(x, method, *levels):
    """Each level is (bins, kernel, pad)."""
    pooled = [pool(x, method, (bins, bins), kernel, kernel, pad) for bins, kernel, pad in levels]
    return np.hstack([y.reshape(len(x), -1) for y in pooled])


def standardize(x, axes, inside=0.0, outside=0.0):
    deviation = np.sqrt(x.var(axes, keepdims=True) + inside)
    return (x - x.mean(axes, keepdims=True)) / (deviation + outside)


def stored_batch_norm(x, means, variances, weight):
    return (x - per_plane(means / weight, x)) / np.sqrt(per_plane(variances / weight, x) + 1e-5)


def lrn(x, axes, size=5, alpha=1, beta=0.75, k=1):
    y = np.zeros_like(x)
    for index in np.ndindex(*x.shape):
        near = tuple(
            slice(max(i - size // 2, 0), i + size // 2 + 1) if axis in axes else i
            for axis, i in enumerate(index)
        )
        y[index] = x[index] / (k + alpha * (x[near] ** 2).sum() / size ** len(axes)) ** beta
    return y


def temporal(x, lengths, size, stride, frame):
    """Apply `frame(window)` to each window of each sequence. Return that and the new lengths."""
    outputs = len(frame(x[:size, 0]))
    y, new_lengths = np.zeros(((len(x) - size) // stride + 1, x.shape[1], outputs)), []
    for n, length in enumerate(np.ravel(lengths).astype(int)):
        starts = range(0, length - size + 1, stride)
        y[: len(starts), n] = [frame(x[start : start + size, n]) for start in starts]
        new_lengths.append(len(starts))
    return y, np.reshape(new_lengths, np.shape(lengths))


def temporal_convolution(x, lengths, w, b=0, stride=1):
    return temporal(x, lengths, w.shape[1], stride, lambda window: b + (w * window).sum((1, 2)))


def temporal_subsampling(x, lengths, c, b, size=2, stride=2):
    return temporal(x, lengths, size, stride, lambda window: b + c * window.sum(0))


def spatial_subsampling(x, c, b, counts, size=2, stride=2):
    return b[:, None, None] + c[:, None, None] * pool(x, total, counts, size, stride)


def one_hot(labels, scores, axis=1):
    """Return 1 at each label's class. A label that is no class, as an ignored one, has none."""
    shape = np.delete(scores.shape, axis)
    rows = labels.reshape(*shape, 1) == np.arange(scores.shape[axis])
    return np.moveaxis(rows, -1, axis).astype(float)


def surprise(scores, labels, axis=1):
    return -(one_hot(labels, scores, axis) * np.log(softmax(scores, axis))).sum()


def infogain(scores, labels, matrix, axis=1):
    gains = np.moveaxis(one_hot(labels, scores, axis), axis, -1) @ matrix
    return -(gains * np.moveaxis(np.log(softmax(scores, axis)), axis, -1)).sum()


def cross_entropy(scores, targets):
    return -targets * np.log(sigmoid(scores)) - (1 - targets) * np.log(sigmoid(-scores))


def hinge(scores, labels):
    return np.maximum(0, 1 - (2 * one_hot(labels, scores) - 1) * scores)


def contrastive(a, b, alike, repulsion):
    distance = np.linalg.norm(a - b, axis=1)
    return np.where(alike, distance**2, repulsion(distance)).mean() / 2


def accuracy(scores, labels, top_k=1):
    """Return the accuracy over the labels that are classes, and that of each class."""
    truth = one_hot(labels, scores)
    hits = truth * ((-scores).argsort(1).argsort(1) < top_k)
    others = (0, *range(2, scores.ndim))
    return hits.sum() / truth.sum(), hits.sum(others) / np.maximum(truth.sum(others), 1)


def ranking(x, count, axis):
    """Return the indices and the values of the `count` largest entries."""
    indices = (-x).argsort(axis).take(range(count), axis)
    return indices, np.take_along_axis(x, indices, axis)


def lstm_unit(c, gates, cont):
    i, f, o, g = np.split(gates, 4, -1)
    c = cont[..., None] * sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return c, sigmoid(o) * np.tanh(c)


# A cell takes a step's transformed input, the params after those of the input, and the states.
# It returns the output and the new states.


def lstm(a, params, h, c=0):
    c, h = lstm_unit(c, a + h @ params[0].T, np.ones(1))
    return h, h, c


def rnn(a, params, h):
    w_hh, w_ho, b_o = params
    h = np.tanh(a + h @ w_hh.T)
    return np.tanh(h @ w_ho.T + b_o), h


def gru(a, params, h):
    (a_r, a_z, a_n), (b_r, b_z, b_n) = np.split(a, 3, -1), np.split(h @ params[0].T, 3, -1)
    z, n = sigmoid(a_z + b_z), np.tanh(a_n + sigmoid(a_r + b_r) * b_n)
    return ((1 - z) * n + z * h,) * 2


def recurrent(cell, x, cont, *rest, static=False, exposed=0):
    """`rest` is the layer's other bottoms and then its params."""
    steps, streams = cont.shape
    states, (w, b, *params) = rest[static : static + exposed], rest[static + exposed :]
    inputs = x.reshape(steps, streams, -1) @ w.T + b
    if static:
        inputs += rest[0].reshape(streams, -1) @ params.pop(0).T
    states = states or [np.zeros((1, streams, params[0].shape[1]))]
    outputs = []
    for a, keep in zip(inputs, cont, strict=True):
        output, *states = cell(a, params, *(keep[:, None] * state for state in states))
        outputs.append(output)
    return (np.concatenate(outputs), *states) if exposed else np.concatenate(outputs)
