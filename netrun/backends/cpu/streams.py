"""Shares out the streams of a recurrence, so that threads need not meet at every step.

Each thread then takes some rows of the batch through all steps. No sum is split by this, so the
results do not depend on how many threads there are.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from netrun.backends.cpu.kernel import Share
from netrun.compiler.nest import Nest, Recurrence
from netrun.compiler.streams import stream_axes, weight_count
from netrun.memory import round_up

FEWEST_ROWS = 4
"""With fewer, a product is limited by loading its weights."""
# Every thread reads all the weights. They must fit its cache, or else each serve many rows.
MOST_WEIGHTS = 200 * 1024
MANY_ROWS = 16


def share_streams(nests: Sequence[Nest], lanes: int, threads: int) -> dict[Nest, Share]:
    shares: dict[Nest, Share] = {}
    for stage, group in itertools.groupby(nests, lambda nest: nest.stage):
        body = list(group)
        if isinstance(stage, Recurrence) and (batch := stream_axes(body)) is not None:
            streams = batch[body[0]].extent
            unit = lanes if any(nest.lane == axis for nest, axis in batch.items()) else 1
            rows = round_up(max(FEWEST_ROWS, math.ceil(streams / threads)), unit)
            if rows < streams and (weight_count(body) <= MOST_WEIGHTS or rows >= MANY_ROWS):
                shares.update((nest, Share(axis, rows)) for nest, axis in batch.items())
    return shares
