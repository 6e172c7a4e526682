"""Which data each rank takes, in training and in tests."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from netrun.data.feed import Feed, Shard
from netrun.errors import NetrunError
from netrun.layers.inputs import FeedLayer
from netrun.layers.recurrent import RecurrentLayer
from netrun.net.assembly import Assembly
from netrun.parallel.team import Team

_ONE_SEQUENCE_A_RECORD = {"SequenceData", "AdditionData"}
# These keep a place or a tally of their own, which another rank could not take over.
_SEE_WHOLE_TESTS = {"Python", "MemoryData", "HDF5Output"}


def feeds(net: Assembly) -> list[Feed]:
    return [node.layer.feed for node in net.nodes if isinstance(node.layer, FeedLayer)]


def shard_training_data(net: Assembly, team: Team) -> None:
    if not 0 <= team.rank < team.size:
        raise NetrunError(f"there is no solver of rank {team.rank} among {team.size}")
    for node in net.nodes:
        node.layer.rank, node.layer.ranks = team.rank, team.size
    for feed in feeds(net):
        feed.shard = Shard(team.rank, team.size, consecutive=_reads_streams(net))


@contextmanager
def own_test_batches(net: Assembly, team: Team, count: int) -> Iterator[Sequence[int | None]]:
    """Give the numbers of this rank's batches out of `count`, with its feeds at the first.

    They are the very batches of a test on one rank. All ranks get as many turns, the idle as None.
    """
    sources = feeds(net)
    types = {node.layer.type for node in net.nodes}
    if team.size == 1 or not sources or _reads_streams(net) or types & _SEE_WHOLE_TESTS:
        yield range(count) if team.leads else [None] * count
        return
    turns = -(-count // team.size)
    first = team.rank * turns
    # A script may have run the net on rank 0 alone.
    starts = team.broadcast([feed.cursor.position for feed in sources])
    for feed, start in zip(sources, starts, strict=True):
        feed.cursor.position = start + first * feed.batch_size
    try:
        yield [number if number < count else None for number in range(first, first + turns)]
    finally:
        for feed, start in zip(sources, starts, strict=True):
            feed.cursor.position = start + count * feed.batch_size


def _reads_streams(net: Assembly) -> bool:
    """Whether neighbouring records may be steps in time, which must stay together."""
    layers = [node.layer for node in net.nodes]
    sources = {layer.type for layer in layers if isinstance(layer, FeedLayer)}
    has_time = any(
        isinstance(layer, RecurrentLayer) or layer.type.startswith(("Temporal", "LSTMUnit"))
        for layer in layers
    )
    return "TextData" in sources or (has_time and not sources <= _ONE_SEQUENCE_A_RECORD)
