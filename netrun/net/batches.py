"""Cuts arrays into a net's batches, and joins what the net makes of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from netrun.errors import NetrunError


def split(arrays: Mapping[str, ArrayLike], size: int) -> Iterator[dict[str, np.ndarray]]:
    """Yield `size` rows of each array at a time. The last batch is filled up with zeros."""
    whole = {name: np.asarray(array) for name, array in arrays.items()}
    for start in range(0, _count_rows(whole), size):
        yield {name: _padded(array[start : start + size], size) for name, array in whole.items()}


class Results:
    """Copies of what a net returns for the batches of `arrays`."""

    def __init__(self, arrays: Mapping[str, ArrayLike], size: int) -> None:
        self._rows_left, self._size = _count_rows(arrays), size
        self._pieces: dict[str, list[np.ndarray]] = defaultdict(list)

    def add(self, results: Mapping[str, np.ndarray]) -> None:
        for name, array in results.items():
            # A blob without a batch axis, such as a loss, has no rows that padding made.
            rows = array[: self._rows_left] if array.shape[:1] == (self._size,) else array
            self._pieces[name].append(np.array(rows, ndmin=1))
        self._rows_left -= self._size

    def joined(self) -> dict[str, np.ndarray]:
        return {name: _join(pieces) for name, pieces in self._pieces.items()}


def _count_rows(arrays: Mapping[str, ArrayLike]) -> int:
    counts = {name: (*np.shape(array), 0)[0] for name, array in arrays.items()}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"`{name}` has {count}" for name, count in counts.items())
        raise NetrunError(f"the arrays need the same number of rows, but {listed}")
    if not any(counts.values()):
        raise NetrunError("got no rows to run", help="pass arrays by name, as in `data=images`")
    return max(counts.values())


def _padded(rows: np.ndarray, size: int) -> np.ndarray:
    if len(rows) == size:
        return rows
    return np.concatenate([rows, np.zeros((size - len(rows), *rows.shape[1:]), rows.dtype)])


def _join(pieces: list[np.ndarray]) -> np.ndarray:
    if len({piece.shape[1:] for piece in pieces}) == 1:
        return np.concatenate(pieces)
    # Shapes that depend on the data, such as a detector's, give an array of arrays.
    return np.fromiter((row for piece in pieces for row in piece), object)
