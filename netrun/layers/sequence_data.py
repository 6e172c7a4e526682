"""Data layers whose tops have time as their first axis, and the batch as their second."""

from __future__ import annotations

from collections.abc import Sequence

from netrun import seeds
from netrun.blob import Blob
from netrun.data.addition import open_addition
from netrun.data.sequences import open_sequences
from netrun.data.text import open_text
from netrun.layers.base import MANY
from netrun.layers.inputs import FeedLayer
from netrun.layers.registry import register_layer


@register_layer("TextData", tops=(3, 3))
class TextData(FeedLayer):
    """The bytes of a text (0 to 255), the byte that follows each, and `cont`.

    Each stream goes on where it stopped in the batch before. Where a test's last batch passes the
    end of the text the labels are -1, so the loss needs `ignore_label: -1`.
    """

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.feed = open_text(self.spec, self.place)


@register_layer("SequenceData", tops=(1, MANY))
class SequenceData(FeedLayer):
    """Sequences of different lengths and their labels, from the arrays that the tops name.

    The first top is the sequences, padded with 0. Tops named `lengths`, `cont` and `mask` are made
    from the lengths. Any other is a label, for each sequence or for each step.
    """

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.feed = open_sequences(self.spec, self.place, seeds.new_generator())


@register_layer("AdditionData", tops=(3, 3))
class AdditionData(FeedLayer):
    """Sums such as `123+456====`, their answers such as `9750` under the `=`, and `cont`.

    The symbols are 0 to 9, 10 for `+` and 11 for `=`. An answer starts with its lowest digit, and
    the labels before it are -1. TEST has up to 10,000 sums that TRAIN has in neither order.
    """

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.feed = open_addition(self.spec, self.place, seeds.new_generator())
