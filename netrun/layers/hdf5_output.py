"""The layer that writes blobs to a file."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from netrun.blob import Blob, describe_shape
from netrun.data.settings import reported_at
from netrun.formats.atomic import atomic_write
from netrun.layers.base import HostLayer
from netrun.layers.registry import register_layer

_FILE_NAME = ("hdf5_output_param", "file_name")
_DATASETS = ("data", "label")


@register_layer("HDF5Output", bottoms=(2, 2), tops=(0, 0))
class HDF5Output(HostLayer):
    """Writes its bottoms to the datasets `data` and `label` of a new HDF5 file.

    Each forward pass adds its rows. The file is closed, and whole, between passes.
    """

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        if not (name := self.spec.hdf5_output_param.file_name):
            raise self.error("needs a `file_name` in its `hdf5_output_param`", *_FILE_NAME)
        self._path = Path(name).absolute()
        self._row_shapes: list[tuple[int, ...]] = []
        for blob in bottom:
            blob.data_cell.need()

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        if self.rank:
            return
        # Caffe writes four axes, however few the blob has.
        shapes = [blob.shape + (1,) * (4 - len(blob.shape)) for blob in bottom]
        arrays = [b.data_cell.read().reshape(s) for b, s in zip(bottom, shapes, strict=True)]
        if len(arrays[0]) != len(arrays[1]):
            message = f"has {len(arrays[0])} rows of data, but {len(arrays[1])} of labels"
            raise self.error(message, "bottom", 1)
        for number, (old, array) in enumerate(zip(self._row_shapes, arrays, strict=False)):
            if old != array.shape[1:]:
                raise self.error(
                    f"cannot add rows of {describe_shape(array.shape[1:])} "
                    f"to those of {describe_shape(old)}",
                    "bottom",
                    number,
                )
        if self._row_shapes:
            self._append(arrays)
        else:
            self._create(arrays)
        self._row_shapes = [array.shape[1:] for array in arrays]

    def _create(self, arrays: Sequence[np.ndarray]) -> None:
        import h5py

        place = self.place.at(*_FILE_NAME)
        with reported_at(place), atomic_write(self._path) as stream, h5py.File(stream, "w") as file:
            for name, array in zip(_DATASETS, arrays, strict=True):
                file.create_dataset(name, data=array, maxshape=(None, *array.shape[1:]))

    def _append(self, arrays: Sequence[np.ndarray]) -> None:
        import h5py

        try:
            with h5py.File(self._path, "r+") as file:
                for name, array in zip(_DATASETS, arrays, strict=True):
                    end = len(file[name])
                    file[name].resize(end + len(array), axis=0)
                    file[name][end:] = array
        except (OSError, KeyError, RuntimeError) as error:
            raise self.error(f"cannot add to `{self._path}`: {error}", *_FILE_NAME) from None
