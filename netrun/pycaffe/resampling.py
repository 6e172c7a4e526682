"""Resizes arrays by spline interpolation, with the conventions of scikit-image and SciPy.

Beyond its edges, an array continues as its mirror image about the outermost samples.
"""

import math

import numpy as np

MAX_ORDER = 5


def resize_smoothly(array: np.ndarray, axis: int, size: int, order: int) -> np.ndarray:
    """Treat samples as pixels that have a width, and blur before shrinking, against aliasing."""
    step = array.shape[axis] / size
    positions = (np.arange(size) + 0.5) * step - 0.5
    return _sample(array, axis, positions, order, _gaussian((step - 1) / 2))


def zoom(array: np.ndarray, axis: int, size: int, order: int) -> np.ndarray:
    """Keep the first and the last sample where they are, and do not blur."""
    return _sample(array, axis, np.linspace(0, array.shape[axis] - 1, size), order, np.ones(1))


def _sample(
    array: np.ndarray, axis: int, positions: np.ndarray, order: int, blur: np.ndarray
) -> np.ndarray:
    rows = np.moveaxis(array, axis, 0)
    coefficients = rows.reshape(len(rows), -1)
    if order > 1:
        coefficients = _spline_coefficients(coefficients, order)
    indices, weights = _taps(positions, len(rows), order, blur)
    result = np.zeros((len(positions), coefficients.shape[1]), array.dtype)
    for index, weight in zip(indices.T, weights.T.astype(array.dtype), strict=True):
        result += weight[:, None] * coefficients[index]
    return np.moveaxis(result.reshape(len(positions), *rows.shape[1:]), 0, axis)


def _taps(
    positions: np.ndarray, count: int, order: int, blur: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each position, the indices that it draws on and their weights."""
    first = np.floor(positions - (order - 1) / 2).astype(int)[:, None]
    spline = _b_spline(positions[:, None] - first - np.arange(order + 1), order)
    weights = np.zeros((len(positions), order + len(blur)))
    for n in range(order + 1):
        weights[:, n : n + len(blur)] += spline[:, n, None] * blur
    period = max(2 * count - 2, 1)
    indices = (first - len(blur) // 2 + np.arange(weights.shape[1])) % period
    return np.minimum(indices, period - indices), weights


def _spline_coefficients(samples: np.ndarray, order: int) -> np.ndarray:
    """Return the coefficients of the spline that passes through the samples."""
    points = np.arange(len(samples))
    indices, weights = _taps(points, len(samples), order, np.ones(1))
    system = np.zeros((len(samples), len(samples)))
    np.add.at(system, (points[:, None], indices), weights)
    return np.linalg.solve(system, samples)


def _b_spline(x: np.ndarray, order: int) -> np.ndarray:
    """Evaluate the centred B-spline, at points where it is not zero."""
    if order == 0:
        return np.ones(x.shape)
    terms = [
        (-1) ** k * math.comb(order + 1, k) * np.maximum(x + (order + 1) / 2 - k, 0) ** order
        for k in range(order + 2)
    ]
    return np.asarray(sum(terms) / math.factorial(order))


def _gaussian(sigma: float) -> np.ndarray:
    if sigma <= 0:
        return np.ones(1)
    radius = int(4 * sigma + 0.5)
    bell = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return np.asarray(bell / bell.sum())
