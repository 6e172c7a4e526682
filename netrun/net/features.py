"""Stores what a net computes, as Caffe's `extract_features` does."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from netrun.errors import NetrunError
from netrun.formats.datum import encode_datum
from netrun.formats.db import create_database
from netrun.net.net import Net

log = logging.getLogger("netrun")


def extract_features(
    net: Net, blobs: Sequence[str], databases: Sequence[Path], batches: int, backend: str
) -> None:
    """Run `batches` forward passes, and write each blob's rows to its own new database."""
    if not len(blobs) == len(databases) == len({path.resolve() for path in databases}):
        raise NetrunError(
            f"each blob needs a database of its own, but {', '.join(blobs)} "
            f"would go to {', '.join(map(str, databases))}"
        )
    with ExitStack() as stack:
        writers = [stack.enter_context(create_database(path, backend)) for path in databases]
        for _ in range(batches):
            results = net.forward(blobs=blobs)
            for name, writer in zip(blobs, writers, strict=True):
                for row in _as_images(results[name]):
                    writer.put(b"%010d" % writer.count, encode_datum(row))
    for name, writer in zip(blobs, writers, strict=True):
        log.info("Extracted features of %d query images for feature blob %s", writer.count, name)


def _as_images(array: np.ndarray) -> np.ndarray:
    """A Datum has three axes: missing ones are 1, and further ones join the last."""
    shape = array.shape + (1,) * (4 - array.ndim)
    return array.reshape(*shape[:3], math.prod(shape[3:]))
