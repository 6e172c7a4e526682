"""Checks a data layer's settings, and blames the right one when a file is at fault."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from netrun.errors import NetrunError
from netrun.formats.diagnostics import Place
from netrun.proto import caffe_pb2


def check_source_and_batch_size(
    param: caffe_pb2.DataParameter | caffe_pb2.HDF5DataParameter, place: Place
) -> None:
    """Refuse a data layer's settings, at `place`, unless they have the two that all feeds need."""
    if not param.source:
        raise place.at("source").error(
            "a data layer needs a `source`", help='name the file to read: `source: "..."`'
        )
    if param.batch_size == 0:
        raise place.at("batch_size").error(
            f"the `batch_size` for `{param.source}` must be at least 1",
            help="set the number of records in a batch, such as `batch_size: 64`",
        )


def find_either(name: str, alternative: str, what: str, place: Place) -> Path:
    """Return the file `name`, or else `alternative`. If neither exists, complain of `name`."""
    try:
        return place.find(name, what)
    except NetrunError:
        with suppress(NetrunError):
            return place.find(alternative, what)
        raise


@contextmanager
def reported_at(place: Place) -> Iterator[None]:
    """Make a file reader's errors point at the setting that named the file."""
    try:
        yield
    except NetrunError as error:
        raise place.error(error.message, help=error.help) from error
