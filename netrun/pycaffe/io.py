"""`caffe.io`: images, their preprocessing, and arrays to and from Caffe's messages."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from netrun.blob import describe_shape
from netrun.formats.weights import blob_from_array
from netrun.proto import caffe_pb2
from netrun.pycaffe.images import BadArray, load_image, oversample, resize_image
from netrun.pycaffe.transformer import Transformer

__all__ = [
    "Transformer",
    "array_to_blobproto",
    "array_to_datum",
    "arraylist_to_blobprotovector_str",
    "blobproto_to_array",
    "blobprotovector_str_to_arraylist",
    "caffe_pb2",
    "datum_to_array",
    "load_image",
    "oversample",
    "resize_image",
]

_LEGACY_AXES = ("num", "channels", "height", "width")


def blobproto_to_array(blob: caffe_pb2.BlobProto, return_diff: bool = False) -> np.ndarray:
    """Return a blob's data or diff as float64. One with num, channels, height, width is 4-D."""
    values = (blob.double_diff or blob.diff) if return_diff else (blob.double_data or blob.data)
    legacy = {field.name for field, _ in blob.ListFields()}.intersection(_LEGACY_AXES)
    shape = [getattr(blob, axis) for axis in _LEGACY_AXES] if legacy else blob.shape.dim
    return _shaped(np.array(values, np.float64), shape, "blob")


def array_to_blobproto(arr: ArrayLike, diff: ArrayLike | None = None) -> caffe_pb2.BlobProto:
    return blob_from_array(arr, diff)


def arraylist_to_blobprotovector_str(arraylist: Iterable[ArrayLike]) -> bytes:
    return caffe_pb2.BlobProtoVector(blobs=map(blob_from_array, arraylist)).SerializeToString()


def blobprotovector_str_to_arraylist(encoded: bytes) -> list[np.ndarray]:
    return list(map(blobproto_to_array, caffe_pb2.BlobProtoVector.FromString(encoded).blobs))


def array_to_datum(arr: ArrayLike, label: ArrayLike | None = None) -> caffe_pb2.Datum:
    """Return a C x H x W array as a Datum: uint8 as bytes, and anything else as floats."""
    array = np.asarray(arr)
    if array.ndim != 3:
        raise BadArray(f"a Datum is channels x height x width, not {describe_shape(array.shape)}")
    datum = caffe_pb2.Datum()
    datum.channels, datum.height, datum.width = array.shape
    if array.dtype == np.uint8:
        datum.data = array.tobytes()
    else:
        datum.float_data.extend(array.astype(float).ravel().tolist())
    if label is not None:
        numbers = np.asarray(label, float)
        if numbers.size != 1 or not numbers.item().is_integer():
            raise BadArray(
                f"a Datum's label is a whole number, not {label}",
                help="HDF5Data takes any array as labels",
            )
        datum.label = int(numbers.item())
    return datum


def datum_to_array(datum: caffe_pb2.Datum) -> np.ndarray:
    """Return a Datum's pixels as C x H x W: uint8 if it holds bytes, or else float64."""
    if datum.encoded:
        raise BadArray(
            "the Datum holds an image file, not pixels",
            help="decode it with `load_image(io.BytesIO(datum.data))`",
        )
    values = np.array(bytearray(datum.data)) if datum.data else np.array(datum.float_data, float)
    return _shaped(values, (datum.channels, datum.height, datum.width), "Datum")


def _shaped(values: np.ndarray, shape: Sequence[int], what: str) -> np.ndarray:
    if values.size != math.prod(shape) or min(shape, default=0) < 0:
        raise BadArray(f"a {what} of shape {tuple(shape)} holds {values.size} values")
    return values.reshape(tuple(shape))
