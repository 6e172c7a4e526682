"""The SequenceData layer's feed: labelled sequences, padded to one length with time first."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from netrun.data.cursor import InOrder, Shuffled
from netrun.data.feed import Batch, Feed, Loader
from netrun.data.holdout import part_for_phase
from netrun.data.sequence_file import LENGTHS, SequenceSet, read_sequences
from netrun.data.settings import check_batch_fits, check_source_and_batch_size, reported_at
from netrun.formats.diagnostics import Place
from netrun.proto import caffe_pb2

DERIVED_TOPS = (LENGTHS, "cont", "mask")


class SequenceLoader(Loader):
    """Pads every batch to the longest of the `chosen` sequences, so that the net compiles once."""

    def __init__(
        self, found: SequenceSet, chosen: np.ndarray, tops: Sequence[str], label_padding: float
    ) -> None:
        self._set, self._chosen, self._tops = found, chosen, tops
        self._paddings = dict.fromkeys(found.per_step, label_padding)
        self._paddings[next(iter(found.per_step))] = 0
        self._starts = found.lengths.cumsum() - found.lengths
        self.steps = int(found.lengths[chosen].max())

    def load(self, records: np.ndarray, position: int) -> Batch:
        numbers, time = self._chosen[records], np.arange(self.steps)[:, None]
        lengths = self._set.lengths[numbers]
        mask = time < lengths
        tops = dict(zip(DERIVED_TOPS, [lengths, mask & (time > 0), mask], strict=True))
        tops |= {name: array[numbers] for name, array in self._set.per_sequence.items()}
        for name, array in self._set.per_step.items():
            tops[name] = array.take(self._starts[numbers] + time, axis=0, mode="clip")
            tops[name][~mask] = self._paddings[name]
        return [tops[name] for name in self._tops]


def open_sequences(layer: caffe_pb2.LayerParameter, place: Place, rng: np.random.Generator) -> Feed:
    """Return the feed of the SequenceData layer at `place`."""
    param, settings = layer.sequence_data_param, place.at("sequence_data_param")
    check_source_and_batch_size(param, settings)
    if layer.top[0] in DERIVED_TOPS:
        raise place.at("top", 0).error("the first top must name the array of the sequences")
    path = settings.at("source").find(param.source, "NumPy file")
    with reported_at(settings.at("source")):
        found = read_sequences(path, [name for name in layer.top if name not in DERIVED_TOPS])

    count = len(found.lengths)
    part = part_for_phase(count, param.holdout, layer.phase, "sequences", settings.at("holdout"))
    # Files are often sorted by class. RandomState's numbers are the same in every NumPy.
    chosen = np.sort(np.random.RandomState(0).permutation(count)[part])
    loader = SequenceLoader(found, chosen, list(layer.top), param.label_padding)
    widest = max(array[0].size for array in found.per_step.values())
    check_batch_fits(param.batch_size, loader.steps * widest, settings)
    shuffled = param.shuffle and layer.phase == caffe_pb2.TRAIN
    cursor = Shuffled([len(chosen)], rng) if shuffled else InOrder(partial(min, len(chosen)))
    return Feed(loader, cursor, param.batch_size)
