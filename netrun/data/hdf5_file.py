"""Reads rows from the datasets of one HDF5 file."""

from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np

from netrun.errors import NetrunError, did_you_mean

# Consecutive batches share compressed chunks, which HDF5's small default cache would drop.
_CHUNK_CACHE = {"rdcc_nbytes": 128 << 20, "rdcc_nslots": 10_007}


class Hdf5File:
    """Numeric datasets with the same number of rows.

    The first `read` loads them if they fit in `budget` bytes, and else keeps the file open.
    """

    def __init__(self, path: Path, names: Sequence[str], budget: int) -> None:
        self.path, self._absolute = path, path.absolute()
        self._names = names
        self._sources: list[np.ndarray | h5py.Dataset] = []
        datasets = self._open_datasets()
        self.rows: int = datasets[0].shape[0]
        self.row_shapes: list[tuple[int, ...]] = [dataset.shape[1:] for dataset in datasets]
        self.nbytes: int = sum(dataset.nbytes for dataset in datasets)
        self.fits = self.nbytes <= budget
        for name, dataset in zip(names, datasets, strict=True):
            if dataset.shape[0] != self.rows:
                raise NetrunError(
                    f"in `{path}`, `{names[0]}` has {self.rows:,} rows "
                    f"but `{name}` has {dataset.shape[0]:,}",
                    help="the first axis of every dataset counts the records",
                )

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return these rows of each dataset."""
        try:
            if not self._sources:
                self._sources = [data[()] if self.fits else data for data in self._open_datasets()]
            if self.fits:
                return [source.take(rows, axis=0) for source in self._sources]
            return [_read_from_disk(source, rows) for source in self._sources]
        except OSError as error:
            raise NetrunError(f"cannot read the data in `{self.path}`: {error}") from error

    def release(self) -> None:
        """Free the memory or the open file until the next `read`."""
        self._sources = []

    def _open_datasets(self) -> list[h5py.Dataset]:
        """Return the datasets; h5py closes the file when the last of them is dropped."""
        try:
            file = h5py.File(self._absolute, "r", **_CHUNK_CACHE)
        except OSError as error:
            raise NetrunError(f"cannot open `{self.path}` as an HDF5 file: {error}") from error
        return [self._dataset(file, name) for name in self._names]

    def _dataset(self, file: h5py.File, name: str) -> h5py.Dataset:
        dataset = file.get(name)
        if not isinstance(dataset, h5py.Dataset):
            held = [key for key in file if isinstance(file.get(key), h5py.Dataset)]
            raise NetrunError(
                f"`{self.path}` has no dataset for the top `{name}`",
                help=did_you_mean(name, held) or f"name each top after a dataset; it has {held}",
            )
        if dataset.dtype.kind not in "biuf":
            raise NetrunError(
                f"`{name}` in `{self.path}` must hold real numbers, but its type is {dataset.dtype}"
            )
        if not dataset.shape:
            raise NetrunError(f"`{name}` in `{self.path}` has no axes, so it has no rows")
        return dataset


def _read_from_disk(dataset: h5py.Dataset, rows: np.ndarray) -> np.ndarray:
    # HDF5 selects rows only in increasing order, and is much quicker with a slice.
    distinct, places = np.unique(rows, return_inverse=True)
    first, last = distinct[0], distinct[-1]
    consecutive = last - first + 1 == len(distinct)
    values: np.ndarray = dataset[slice(first, last + 1) if consecutive else distinct]
    return values.take(places, axis=0)
