"""Records in an LMDB or a LevelDB."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from netrun.data.sets.base import Examples, Shape
from netrun.data.sources import DatabaseSource, Images, blaming
from netrun.errors import NetrunError
from netrun.formats.datum import parse_datum
from netrun.formats.db import open_database
from netrun.formats.image import decode_fitted, stored_shape


class Records(Examples):
    """Opening reads the database through, for its labels."""

    def __init__(self, path: Path, backend: str) -> None:
        self._database = open_database(path, backend)
        self._source = DatabaseSource(self._database, "stored")
        self.size, self.decodes = self._database.size, self._source.decodes
        self.labels = np.empty(self.size)
        for record, value in enumerate(self.contents()):
            try:
                self.labels[record] = parse_datum(value).label
            except NetrunError:
                with blaming(self.describe(record)):
                    raise

    def contents(self) -> Iterator[bytes]:
        return (value for records in self._in_pieces() for value in self._database.values(records))

    def shape_of(self, record: int) -> Shape:
        records = np.array([record])
        if not self.decodes:
            return self._source.read(records)[0][0].shape
        with blaming(self.describe(record)):
            return stored_shape(parse_datum(self._database.values(records)[0]).data)

    def read(self, records: np.ndarray, shape: Shape) -> Images:
        if not self.decodes:
            return self._fitted(self._source.read(records)[0], records, shape)
        images = []
        for record, value in zip(records, self._database.values(records), strict=True):
            with blaming(self.describe(record)):
                images.append(decode_fitted(parse_datum(value).data, shape))
        return images

    def describe(self, record: int) -> str:
        return self._source.describe(record)
