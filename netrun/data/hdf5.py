"""The HDF5Data layer's feed: a list of HDF5 files, each with a dataset for every top."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from netrun.data.cursor import InOrder, Shuffled
from netrun.data.feed import LARGE_BATCH, Batch, Feed, Loader
from netrun.data.file_list import read_file_list
from netrun.data.settings import check_batch_fits, check_source_and_batch_size, reported_at
from netrun.errors import NetrunError
from netrun.formats.diagnostics import Place
from netrun.proto import caffe_pb2

if TYPE_CHECKING:
    from netrun.data.hdf5_file import Hdf5File

# The most bytes of records that one feed keeps in memory.
MEMORY_BUDGET = 1 << 30


class Hdf5Loader(Loader):
    """Serves the rows of several files as one set.

    A set that fits the budget stays in memory. Otherwise only the current file does, and a file
    that exceeds the budget by itself is read from disk batch by batch. The order is the same.
    """

    def __init__(self, files: Sequence[Hdf5File]) -> None:
        self._files = files
        self._first_records = np.cumsum([0, *(file.rows for file in files[:-1])])
        self._all_fit = sum(file.nbytes for file in files) <= MEMORY_BUDGET
        self._current = files[0]
        self._streams = not all(file.fits for file in files)
        self.record_size = max(map(math.prod, files[0].row_shapes))

    def batches_ahead(self, batch_size: int) -> int:
        # One at most, because the loads take turns with the files.
        large = batch_size * self.record_size >= LARGE_BATCH
        return int(self._streams or (large and not self._all_fit))

    def load(self, records: np.ndarray, position: int) -> Batch:
        owners = self._first_records.searchsorted(records, side="right") - 1
        rows = records - self._first_records[owners]
        file_changes = np.flatnonzero(owners[1:] != owners[:-1]) + 1
        runs = []
        for start, stop in pairwise([0, *file_changes, len(records)]):
            file = self._files[owners[start]]
            if file is not self._current and not self._all_fit:
                self._current.release()
            self._current = file
            runs.append(file.read(rows[start:stop]))
        return runs[0] if len(runs) == 1 else list(map(np.concatenate, zip(*runs, strict=True)))


def open_hdf5(layer: caffe_pb2.LayerParameter, place: Place, rng: np.random.Generator) -> Feed:
    """Return the feed of the HDF5Data layer at `place`, having checked every file in its list."""
    # Importing h5py is slow, and most nets never need it.
    from netrun.data.hdf5_file import Hdf5File

    if layer.HasField("transform_param"):
        raise place.at("transform_param").error(
            "an HDF5Data layer does not transform its data",
            help="store the data already transformed, or follow this layer with Scale or Power",
        )
    if not layer.top:
        raise place.error("an HDF5Data layer needs a `top`", help="name one after each dataset")
    param = layer.hdf5_data_param
    check_source_and_batch_size(param, place.at("hdf5_data_param"))
    source = place.at("hdf5_data_param", "source")
    paths = read_file_list(param.source, source)
    with reported_at(source):
        files = [Hdf5File(path, list(layer.top), MEMORY_BUDGET) for path in paths]
        check_files_agree(files, layer.top)
    if not any(file.rows for file in files):
        raise source.error(f"the files listed in `{param.source}` have no rows")
    loader, sizes = Hdf5Loader(files), [file.rows for file in files]
    check_batch_fits(param.batch_size, loader.record_size, place.at("hdf5_data_param"))
    cursor = Shuffled(sizes, rng) if param.shuffle else InOrder(partial(min, sum(sizes)))
    return Feed(loader, cursor, param.batch_size)


def check_files_agree(files: Sequence[Hdf5File], tops: Sequence[str]) -> None:
    first, *others = files
    for file in others:
        for top, expected, shape in zip(tops, first.row_shapes, file.row_shapes, strict=True):
            if shape != expected:
                raise NetrunError(
                    f"a row of `{top}` has the shape {expected} in `{first.path}`, "
                    f"but {shape} in `{file.path}`"
                )
