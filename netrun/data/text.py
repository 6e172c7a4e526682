"""The TextData layer's feed: a text as streams of bytes.

With bytes for symbols there is no vocabulary to store, and one net fits every text.
"""

import codecs
import unicodedata
from functools import partial
from pathlib import Path

import numpy as np

from netrun.data.cursor import InOrder
from netrun.data.feed import Batch, Feed, Loader
from netrun.data.holdout import part_for_phase
from netrun.data.settings import check_batch_fits, check_source_and_batch_size, reported_at
from netrun.errors import NetrunError
from netrun.formats.diagnostics import Place
from netrun.proto import caffe_pb2

SYMBOLS = 256
START = b"\n"
"""What a net is shown before the first byte of a text."""
NO_LABEL = -1
PYTHON_REFERENCE = "python:reference"

_ENCODING_HELP = 'save it as UTF-8, or give the layer its `encoding`, such as "cp1252" or "utf-16"'


class TextLoader(Loader):
    """Reads the text as a circle, from evenly spaced places.

    A record is one byte to predict, so that a test weighs all bytes alike. A short batch keeps its
    shape, and thereby the net its state, and has no labels where it has no records.
    """

    def __init__(self, text: bytes, steps: int, streams: int) -> None:
        self._text, self._steps = np.frombuffer(text, np.uint8), steps
        # The longer parts come first, where the records of a short batch are.
        length, spare = divmod(len(text), streams)
        self._starts = length * np.arange(streams) + np.minimum(np.arange(streams), spare)

    def load(self, records: np.ndarray, position: int) -> Batch:
        batches_before = -(-position // (self._steps * len(self._starts)))
        time = batches_before * self._steps + np.arange(self._steps)[:, None]
        places = (self._starts + time) % len(self._text)
        data = np.where(places == 0, ord(START), self._text[places - 1])
        labels = self._text[places].astype(np.float32)
        labels.flat[len(records) :] = NO_LABEL
        return [data, labels, (time > 0) & (places > 0)]


def open_text(layer: caffe_pb2.LayerParameter, place: Place) -> Feed:
    """Return the feed of the TextData layer at `place`."""
    param, place = layer.text_data_param, place.at("text_data_param")
    check_source_and_batch_size(param, place)
    if param.steps == 0:
        raise place.at("steps").error("`steps` must be at least 1")
    check_batch_fits(param.batch_size, param.steps, place)
    text = read_source(param, place)
    text = text[part_for_phase(len(text), param.holdout, layer.phase, "bytes", place.at("holdout"))]
    loader = TextLoader(text, param.steps, param.batch_size)
    return Feed(loader, InOrder(partial(min, len(text))), param.steps * param.batch_size)


def read_source(param: caffe_pb2.TextDataParameter, place: Place) -> bytes:
    """Return the whole text as composed UTF-8, with `\\n` for line ends and no byte order mark."""
    if param.source == PYTHON_REFERENCE:
        return _python_reference().encode()
    path = place.at("source").find(param.source, "text file")
    try:
        with reported_at(place.at("source")):
            return _read_file(path, param.encoding)
    except LookupError:
        message = f"`{param.encoding}` is not a text encoding"
        raise place.at("encoding").error(message, help=_ENCODING_HELP) from None


def _read_file(path: Path, encoding: str) -> bytes:
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding)).encode()
        text = text.removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise NetrunError(f"cannot read `{path}`: {error.strerror}") from error
    except UnicodeError as error:
        raise NetrunError(
            f"`{path}` is not text in {encoding}: {error}", help=_ENCODING_HELP
        ) from error
    if b"\0" in text:
        raise NetrunError(f"`{path}` is binary data, or text in UTF-16", help=_ENCODING_HELP)
    if not text:
        raise NetrunError(f"`{path}` is empty")
    return text


def _python_reference() -> str:
    from pydoc_data.topics import topics

    # Topics contain one another, and a paragraph that is held out must not also be trained on.
    paragraphs = (part.strip("\n") for topic in topics.values() for part in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(filter(None, paragraphs))) + "\n"
