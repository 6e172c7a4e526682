"""The three passes of a convolution in plain NumPy, one filter tap at a time."""

import numpy as np


def output_shape(x_shape, w_shape, padding, stride, dilation):
    rows = zip(x_shape[2:], w_shape[2:], padding, stride, dilation, strict=True)
    return [
        x_shape[0],
        w_shape[0],
        *((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, p, s, d in rows),
    ]


def convolve(wanted, x, w, y, padding, stride, dilation):
    """Return "y", or the gradient of "x" or "w", from the other two. Its own numbers are unread."""
    groups, shape = x.shape[1] // w.shape[1], {"x": x, "w": w, "y": y}[wanted].shape
    x, w, y = (
        np.zeros(shape, np.float32) if name == wanted else np.ascontiguousarray(array)
        for name, array in zip("xwy", (x, w, y), strict=True)
    )
    padded = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)])
    y_matrices = y.reshape(len(y), groups, y.shape[1] // groups, -1)
    for tap in np.ndindex(w.shape[2:]):
        steps = zip(tap, dilation, stride, y.shape[2:], strict=True)
        window = padded[(..., *(slice(t * d, t * d + s * (n - 1) + 1, s) for t, d, s, n in steps))]
        weights = w[(..., *tap)]
        x_matrices = window.reshape(len(x), groups, w.shape[1], -1)
        w_matrices = weights.reshape(groups, -1, w.shape[1])
        if wanted == "y":
            y_matrices += w_matrices @ x_matrices
        elif wanted == "x":
            window += (w_matrices.swapaxes(1, 2) @ y_matrices).reshape(window.shape)
        else:
            weights += (y_matrices @ x_matrices.swapaxes(2, 3)).sum(0).reshape(weights.shape)
    inside = (slice(p, p + n) for p, n in zip(padding, x.shape[2:], strict=True))
    return {"x": padded[(..., *inside)], "w": w, "y": y}[wanted]
