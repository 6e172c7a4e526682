"""The AdditionData layer's feed: the addition task of Zaremba and Sutskever (2014)."""

from functools import partial

import numpy as np

from netrun.data.cursor import InOrder, Shuffled
from netrun.data.feed import Batch, Feed, Loader
from netrun.data.settings import check_batch_fits
from netrun.data.text import NO_LABEL
from netrun.formats.diagnostics import Place
from netrun.proto import caffe_pb2

PLUS, EQUALS = 10, 11
MAX_DIGITS = 9

_DRAWS = 1_000_000
_TEST_SIZE = 10_000
# 2^64 over the golden ratio: multiplying by it scatters neighbouring numbers.
_SCATTER = np.uint64(0x9E3779B97F4A7C15)


class AdditionLoader(Loader):
    """Spells out `pairs`, an array with the two numbers of each sum in a row."""

    def __init__(self, pairs: np.ndarray, digits: int) -> None:
        self._pairs, self._digits = pairs, digits

    def load(self, records: np.ndarray, position: int) -> Batch:
        (a, b), digits = self._pairs[records].T, self._digits
        data = np.full((3 * digits + 2, len(records)), EQUALS)
        data[:digits], data[digits] = _lowest_first(a, digits)[::-1], PLUS
        data[digits + 1 : 2 * digits + 1] = _lowest_first(b, digits)[::-1]
        labels = np.full_like(data, NO_LABEL)
        labels[2 * digits + 1 :] = _lowest_first(a + b, digits + 1)
        cont = np.ones_like(data)
        cont[0] = 0
        return [data, labels, cont]


def open_addition(layer: caffe_pb2.LayerParameter, place: Place, rng: np.random.Generator) -> Feed:
    """Return the feed of the AdditionData layer at `place`."""
    param, place = layer.addition_data_param, place.at("addition_data_param")
    if not 2 <= param.digits <= MAX_DIGITS:
        raise place.at("digits").error(f"`digits` must be from 2 to {MAX_DIGITS}")
    if param.batch_size == 0:
        raise place.at("batch_size").error("`batch_size` must be at least 1")
    check_batch_fits(param.batch_size, 3 * param.digits + 2, place)
    pairs = _pairs(param.digits, for_tests=layer.phase == caffe_pb2.TEST)
    in_order = InOrder(partial(min, len(pairs)))
    cursor = in_order if layer.phase == caffe_pb2.TEST else Shuffled([len(pairs)], rng)
    return Feed(AdditionLoader(pairs, param.digits), cursor, param.batch_size)


def _pairs(digits: int, for_tests: bool) -> np.ndarray:
    """Return distinct pairs. A tenth of all are for tests alone, in both orders of the numbers."""
    lowest = 10 ** (digits - 1)
    span = 9 * lowest
    codes = np.random.default_rng(0).choice(span**2, min(span**2, _DRAWS), replace=False)
    a, b = np.divmod(codes, span)
    unordered = (np.minimum(a, b) * span + np.maximum(a, b)).astype(np.uint64)
    is_held_out = (unordered * _SCATTER >> np.uint64(32)) % np.uint64(10) == 0
    pairs: np.ndarray = lowest + np.stack([a, b], axis=1)[is_held_out == for_tests]
    return pairs[:_TEST_SIZE] if for_tests else pairs


def _lowest_first(numbers: np.ndarray, digits: int) -> np.ndarray:
    places: np.ndarray = numbers // 10 ** np.arange(digits, dtype=np.int64)[:, None] % 10
    return places
