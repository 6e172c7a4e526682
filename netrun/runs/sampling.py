"""Writes text with a net that was trained to predict the next byte."""

from __future__ import annotations

import itertools
import math
import unicodedata
from collections.abc import Iterator
from functools import cache

import numpy as np

from netrun.data.text import START, SYMBOLS
from netrun.errors import NetrunError
from netrun.net.wiring import wire
from netrun.proto.caffe_pb2 import InputParameter, NetParameter
from netrun.runs.scoring import Weights
from netrun.solver.recipe import NetRecipe, Recipe


class TextModel:
    """A recipe's test net, fed one byte at a time in place of its TextData layer."""

    def __init__(self, recipe: Recipe, weights: Weights) -> None:
        test = recipe.nets_to_score()[0]
        self._data, self._cont, self._scores = _find_blobs(test)
        self._net = _without_text(test).build()
        for path in weights:
            self._net.copy_from(path)

    def sample(
        self, length: int, prime: str = "", temperature: float = 1, seed: int | None = None
    ) -> Iterator[str]:
        """Return `length` characters that go on from `prime`, each made as it is asked for.

        The scores are divided by `temperature`, and with 0 the likeliest byte is always taken.
        """
        if not 0 <= temperature < math.inf:
            raise NetrunError(f"the temperature must be finite and at least 0, not {temperature:g}")
        start = START + prime.encode(errors="surrogateescape")
        characters = self._characters(start, temperature, np.random.default_rng(seed))
        return itertools.islice(characters, length)

    def _characters(
        self, start: bytes, temperature: float, random: np.random.Generator
    ) -> Iterator[str]:
        for number, byte in enumerate(start):
            scores = self._read(byte, cont=number > 0)
        begun = b""
        while True:
            # The largest of the scores with Gumbel noise is a draw from their softmax.
            noisy = scores + temperature * random.gumbel(size=SYMBOLS)
            allowed = _may_follow(begun)
            byte = int(allowed[noisy[allowed].argmax()])
            begun += bytes([byte])
            if character := begun.decode(errors="ignore"):
                yield character
                begun = b""
            scores = self._read(byte, cont=True)

    def _read(self, byte: int, cont: bool) -> np.ndarray:
        """Show the net a byte, and return its scores for the next."""
        self._net.blobs[self._data].data[...] = byte
        self._net.blobs[self._cont].data[...] = cont
        scores = self._net.forward(blobs=[self._scores])[self._scores].flatten()[:SYMBOLS]
        # A net for plain ASCII may have only 128 classes.
        return np.concatenate([scores, np.full(SYMBOLS - len(scores), -np.inf)])


def _without_text(net: NetRecipe) -> NetRecipe:
    spec = NetParameter()
    spec.CopyFrom(net.spec)
    for layer in spec.layer:
        if layer.type == "TextData":
            layer.type = "Input"
            layer.input_param.CopyFrom(InputParameter(shape=[{"dim": [1, 1]}]))
    return NetRecipe(spec, net.place, net.state)


def _find_blobs(net: NetRecipe) -> tuple[str, str, str]:
    """Name the text's bytes, its `cont`, and the scores that the loss holds against its labels."""
    layers = [entry.spec for entry in wire(net.spec, net.place, net.state)]
    text = next((layer for layer in layers if layer.type == "TextData"), None)
    if text is None:
        raise net.place.error(
            "the net has no TextData layer, so it cannot write text",
            help="train one that has, such as configs/char-lstm.prototxt",
        )
    data, label, cont = text.top
    labels = {label}
    for layer in layers:
        if layer.type == "SoftmaxWithLoss" and layer.bottom[1] in labels:
            return data, cont, layer.bottom[0]
        if labels.intersection(layer.bottom):
            labels.update(layer.top)
    raise net.place.error(f"the net has no SoftmaxWithLoss on `{label}` to take the scores from")


@cache
def _may_follow(begun: bytes) -> np.ndarray:
    """Return the bytes with which an unfinished UTF-8 character can go on.

    Control characters, which would steer a terminal, are left out.
    """

    def is_text(start: bytes) -> bool:
        # Whatever can be finished at all can be with the lowest or the highest continuation byte.
        endings = (byte * count for byte in (b"\x80", b"\xbf") for count in range(4))
        return any(_is_one_character(start + ending) for ending in endings)

    return np.flatnonzero([is_text(begun + bytes([byte])) for byte in range(SYMBOLS)])


def _is_one_character(code: bytes) -> bool:
    try:
        text = code.decode()
    except UnicodeDecodeError:
        return False
    return len(text) == 1 and (text in "\n\t" or unicodedata.category(text) != "Cc")
