"""Datum, the record of Caffe's databases: an image, raw or encoded, and a label."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from google.protobuf.message import DecodeError

from netrun.errors import NetrunError
from netrun.formats import wire
from netrun.formats.image import Channels, decode_image
from netrun.proto.caffe_pb2 import Datum


def encode_datum(image: np.ndarray | bytes, label: int | None = None) -> bytes:
    """Return the record of a (channels, height, width) array, or of an image file's content."""
    if isinstance(image, bytes):
        return Datum(data=image, label=label, encoded=True).SerializeToString()
    channels, height, width = image.shape
    datum = Datum(channels=channels, height=height, width=width, label=label)
    if image.dtype == np.uint8:
        datum.data = image.tobytes()
    else:
        datum.float_data.extend(image.ravel().tolist())
    return datum.SerializeToString()


def parse_datum(record: bytes) -> Datum:
    try:
        return Datum.FromString(record)
    except DecodeError:
        raise NetrunError("it is not a Datum") from None


def datum_image(datum: Datum, channels: Channels) -> np.ndarray:
    """Return a Datum's bytes or floats, in their shape. `channels` applies if it is encoded."""
    if datum.encoded:
        return decode_image(datum.data, channels)
    shape = (datum.channels, datum.height, datum.width)
    data = datum.data
    values = np.frombuffer(data, np.uint8) if data else np.array(datum.float_data, np.float32)
    if min(shape) < 1 or values.size != math.prod(shape):
        raise NetrunError(
            f"it holds {values.size:,} values for the shape {'x'.join(map(str, shape))}",
            help="a Datum has a byte in `data` for each value, or else a float in `float_data`",
        )
    return values.reshape(shape)


def decode_plain_records(
    records: Sequence[bytes], shape: tuple[int, ...]
) -> tuple[np.ndarray, list[int]] | None:
    """Return the images and labels of records that are all plain bytes of `shape`, or else None.

    This is for small images, where making a message of each record would take most of the time.
    """
    head = _plain_head(shape)
    start, end = len(head), len(head) + math.prod(shape)
    pixels = b"".join([record[start:end] for record in records if record.startswith(head)])
    if len(pixels) != len(records) * (end - start):
        return None
    tails = [record[end:] for record in records]
    if max(map(len, tails)) > 16:
        return None
    try:
        labels = list(map(_label_of_tail, tails))
    except DecodeError:
        return None
    return np.frombuffer(pixels, np.uint8).reshape(len(records), *shape), labels


@lru_cache(maxsize=16)
def _plain_head(shape: tuple[int, ...]) -> bytes:
    channels, height, width = shape
    sizes = Datum(channels=channels, height=height, width=width).SerializeToString()
    tag = wire.varint(Datum.DATA_FIELD_NUMBER * 8 + wire.DELIMITED)
    return sizes + tag + wire.varint(math.prod(shape))


@lru_cache(maxsize=4096)
def _label_of_tail(tail: bytes) -> int:
    datum = Datum.FromString(tail)
    if datum.encoded or {field.name for field, _ in datum.ListFields()} - {"label", "encoded"}:
        raise DecodeError("more than a label follows the pixels")
    return datum.label
