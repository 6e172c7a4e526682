"""Test passes: the means of a net's outputs over some batches, or over its whole set."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netrun.data import Feed
from netrun.errors import NetrunError
from netrun.logs import log
from netrun.net.assembly import Assembly
from netrun.parallel import ALONE, Team
from netrun.parallel.shards import feeds as feeds
from netrun.parallel.shards import own_test_batches

DEFAULT_BATCHES = 50
"""The length of `caffe test`, which also serves for data whose size is not known."""


class Score(NamedTuple):
    """One element of one of a net's outputs."""

    name: str
    value: float
    loss_weight: float

    def __str__(self) -> str:
        text = f"{self.name} = {self.value:g}"
        if self.loss_weight:
            text += f" (* {self.loss_weight:g} = {self.loss_weight * self.value:g} loss)"
        return text


@dataclass(frozen=True)
class Evaluation:
    scores: list[Score]
    loss: float


def latest_scores(net: Assembly) -> list[Score]:
    """Return the outputs of the net's last forward pass."""
    return _scores(net, {name: net.blobs[name].data_cell.read() for name in net.outputs})


def evaluate(
    net: Assembly,
    batches: int | None = None,
    after_batch: Callable[[int], None] = lambda n: None,
    team: Team = ALONE,
    after_turn: Callable[[], None] = lambda: None,
) -> Evaluation:
    """Run `batches` forward passes, or else as many as show each record exactly once.

    The team's ranks divide them. `after_batch` gets the number of each that this rank runs, and
    may read the net's outputs. `after_turn` is called equally often on all ranks.
    """
    means, loss = {name: _Mean() for name in net.outputs}, _Mean()
    sources = feeds(net) if batches is None else []
    with (
        _batch_sizes(sources, DEFAULT_BATCHES if batches is None else batches) as sizes,
        own_test_batches(net, team, len(sizes)) as turns,
    ):
        last = max(filter(None, turns), default=0)
        for number in turns:
            if number is not None:
                size = sizes[number]
                for feed in sources:
                    feed.batch_size = size
                _forward(net, number == last, short_size=size if size != sizes[0] else None)
                for name, mean in means.items():
                    mean.add(net.blobs[name].data_cell.read(), size)
                loss.add(np.array(net.loss()), size)
                after_batch(number)
            after_turn()
    outputs = {name: mean.over(team) for name, mean in means.items()}
    return Evaluation(_scores(net, outputs), float(loss.over(team).sum()))


def warn_of_coverage(net: Assembly, batches: int | None) -> None:
    """Warn unless a test of this length shows each record equally often."""
    sources = feeds(net)
    if batches is None and not sources:
        log.warning("The test data has no known size, so a test takes %d batches.", DEFAULT_BATCHES)
    if batches is None or not sources:
        return
    taken, size = batches * sources[0].batch_size, sources[0].size
    if taken % size:
        log.warning(
            "A test of %d batches takes %d records from a set of %d, not each exactly once.",
            *(batches, taken, size),
        )


def _forward(net: Assembly, observable: bool, short_size: int | None) -> None:
    try:
        net.pipeline(f"forward 0 {len(net.nodes) - 1}", net.forward_steps).run(observable)
    except NetrunError as error:
        if short_size is not None:
            error.help = (
                f"the test set ends with a batch of {short_size}. If the net needs whole "
                "batches, choose a `batch_size` that divides the set, or set `test_iter`"
            )
        raise


@contextmanager
def _batch_sizes(sources: list[Feed], otherwise: int) -> Iterator[list[int]]:
    """Give the sizes of the batches in one pass over the feeds, which start it afresh."""
    if not sources:
        yield [1] * otherwise
        return
    (size, batch_size), *others = {(feed.size, feed.batch_size) for feed in sources}
    if others:
        sets = " and ".join(f"{feed.size} in batches of {feed.batch_size}" for feed in sources)
        raise NetrunError(
            f"the test net's data layers do not make one set: they hold {sets}",
            help="give the number of batches, with `test_iter` or `--iterations`",
        )
    for feed in sources:
        feed.rewind()
    try:
        yield [min(batch_size, size - start) for start in range(0, size, batch_size)]
    finally:
        for feed in sources:
            feed.batch_size = batch_size


class _Mean:
    """The weighted mean of each element. An output may be shorter in some batches."""

    def __init__(self) -> None:
        self._sums = np.zeros((2, 0))

    def add(self, array: np.ndarray, weight: int) -> None:
        self._merge(weight * np.stack([array.ravel(), np.ones(array.size)]))

    def over(self, team: Team) -> np.ndarray:
        """Return the means of what all ranks have added."""
        for sums in team.gather(self._sums)[1:]:
            self._merge(sums)
        means: np.ndarray = team.broadcast(self._sums[0] / self._sums[1])
        return means

    def _merge(self, sums: np.ndarray) -> None:
        if (growth := sums.shape[1] - self._sums.shape[1]) > 0:
            self._sums = np.pad(self._sums, [(0, 0), (0, growth)])
        self._sums[:, : sums.shape[1]] += sums


def _scores(net: Assembly, outputs: dict[str, np.ndarray]) -> list[Score]:
    weights = dict(net.losses())
    return [
        Score(name, value, weights.get(net.blobs[name], 0))
        for name, array in outputs.items()
        for value in array.ravel().tolist()
    ]
