"""Checks a data layer's settings, and blames the right one when a file is at fault."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from netrun.blob import MAX_COUNT
from netrun.errors import NetrunError
from netrun.formats.diagnostics import Place
from netrun.proto import caffe_pb2

PREFETCH = 4
"""How many batches load ahead of the net, unless a Data layer's `prefetch` says otherwise."""

ImageSettings = (
    caffe_pb2.DataParameter | caffe_pb2.ImageDataParameter | caffe_pb2.WindowDataParameter
)
FileSettings = (
    ImageSettings
    | caffe_pb2.HDF5DataParameter
    | caffe_pb2.SequenceDataParameter
    | caffe_pb2.TextDataParameter
)


def check_source_and_batch_size(param: FileSettings, place: Place) -> None:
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


def check_batch_fits(batch_size: int, record_size: int, place: Place) -> None:
    """Refuse, before anything is loaded, a batch that no blob can hold."""
    if batch_size * record_size > MAX_COUNT:
        raise place.at("batch_size").error(
            f"a batch of {batch_size:,} records with {record_size:,} values each "
            f"is more than a blob's limit of {MAX_COUNT:,}"
        )


def warn_of_old_transforms(param: ImageSettings, place: Place, names: Sequence[str]) -> None:
    """Caffe obeys these fields only in the old `layers`, from which the upgrade moves them."""
    for field, _ in param.ListFields():
        if field.name in names:
            place.at(field.name).warn(
                f"`{field.name}` has no effect here", help="move it to `transform_param { }`"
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
