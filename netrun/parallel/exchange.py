"""Keeps the ranks' nets equal: the same start, and then the mean of all their gradients."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial

from netrun.cell import Cell
from netrun.compiler import concat, full, narrow
from netrun.errors import NetrunError
from netrun.layers.compiled import CompiledLayer
from netrun.net.assembly import Assembly, Param
from netrun.net.node import Node
from netrun.net.pipeline import Step, Traced
from netrun.net.tracer import Tracer
from netrun.parallel.shards import feeds
from netrun.parallel.team import Team

BUCKET_BYTES = 16 << 20
"""Fewer gradients than this are not worth cutting the backward pass for."""
MOST_BUCKETS = 4
BLOB_BYTES_PER_BUCKET_BYTE = 4
"""A cut makes the pass store the blobs below it. It may store this many bytes to send one early."""


def copy_from_leader(nets: Sequence[Assembly], team: Team, iteration: int) -> None:
    """Give every rank the weights of rank 0, and its order of the data."""
    cells = list(dict.fromkeys(param.blob.data_cell for net in nets for param in net.params))
    sources = [feed for net in nets for feed in feeds(net)]
    _require_same(
        team,
        (iteration, [cell.shape for cell in cells], [feed.batch_size for feed in sources]),
        "its params, batch sizes or iteration",
        help="give every rank the same files, and the same snapshot",
    )
    # Each rank works out the update for itself, and must round it as the others do.
    _require_same(
        team,
        "GPU" if nets[0].device else _vector_lanes(),
        "its kind of processor",
        help="run all ranks on GPUs, or set NETRUN_ISA to an instruction set that all hosts have",
    )
    for cell in cells:
        weights = team.broadcast(cell.read() if team.leads else None)
        if not team.leads:
            cell.overwrite()[...] = weights
    for feed in sources:
        feed.go_to(team.broadcast(feed.bookmark))


def _require_same(team: Team, value: object, what: str, help: str) -> None:
    if team.broadcast(value) != value:
        raise NetrunError(f"this rank differs from rank 0 in {what}", help=help)


def _vector_lanes() -> int:
    from netrun.backends.cpu.target import host_target

    return host_target().lanes


class _Bucket:
    """Gradients and running statistics that travel as one array."""

    def __init__(self, learned: Sequence[Param], statistics: Sequence[Param] = ()) -> None:
        self._learned, self._statistics = learned, statistics
        self.cell = Cell((0,), "internal")
        self.cell.need()

    def trace_packing(self, tracer: Tracer) -> None:
        parts = [tracer.read(cell) for cell in self._cells()]
        tracer.write(self.cell, concat([full((0,), 0), *(x.reshape(x.size) for x in parts)], 0))
        # Unpacking writes these diffs, so this stretch need not even owe them.
        for param in self._learned:
            tracer.results.pop(param.blob.diff_cell, None)

    def trace_unpacking(self, ranks: int, tracer: Tracer) -> None:
        sums, start = tracer.read(self.cell), 0
        for cell in self._cells():
            size = math.prod(cell.shape)
            tracer.write(cell, narrow(sums, 0, start, size).reshape(*cell.shape) * (1 / ranks))
            start += size
        for param in self._statistics:
            param.blob.data_cell.need()

    def _cells(self) -> list[Cell]:
        diffs = [param.blob.diff_cell for param in self._learned]
        return diffs + [param.blob.data_cell for param in self._statistics]


class Exchange:
    """The steps that average a train net's gradients and running statistics over the ranks."""

    def __init__(self, net: Assembly, team: Team, overlap: bool) -> None:
        self._net, self._team = net, team
        # The ranks' blobs may differ in size, but their buckets must not.
        cuts = team.broadcast(_choose_cuts(net) if overlap else [])
        self._spans = list(zip([*cuts, 0], [len(net.nodes), *cuts], strict=True))
        statistics = _running_statistics(net)
        self._buckets = [
            _Bucket(_learned(net, net.nodes[start:end]), () if start else statistics)
            for start, end in self._spans
        ]
        self._statistics = _Bucket((), statistics) if statistics else None

    def backward_steps(self) -> list[Step]:
        """Return a backward pass from cleared diffs, which sends all buckets but the last."""
        steps: list[Step] = []
        uncleared = {param.blob.diff_cell for param in _learned(self._net, self._net.nodes)}
        for (start, end), bucket in zip(self._spans, self._buckets, strict=True):
            diffs = [b.diff_cell for node in self._net.nodes[start:end] for b in node.layer.blobs]
            steps.append(Traced(partial(_clear, [cell for cell in diffs if cell in uncleared])))
            steps += [*self._net.backward_steps(start, end - 1), Traced(bucket.trace_packing)]
            if start:
                steps.append(partial(self._team.start_sum, bucket.cell, overlapped=True))
            uncleared.difference_update(diffs)
        return steps

    def finish_backward(self) -> None:
        """Follow `backward_steps`. `trace_unpacking` can then run."""
        self._sum(self._buckets[-1:])

    def trace_unpacking(self, tracer: Tracer) -> None:
        # Whatever a rank has left in the diff of a frozen param would change its clipping.
        _clear([param.blob.diff_cell for param in self._net.params], tracer)
        for bucket in self._buckets:
            bucket.trace_unpacking(self._team.size, tracer)

    def average_gradients(self) -> None:
        """Average the diffs as they are, and the statistics."""
        self._average("gradients", self._buckets, Traced(self.trace_unpacking))

    def average_statistics(self) -> None:
        if bucket := self._statistics:
            unpack = Traced(partial(bucket.trace_unpacking, self._team.size))
            self._average("statistics", [bucket], unpack)

    def _average(self, name: str, buckets: Sequence[_Bucket], unpack: Traced) -> None:
        packing = [Traced(bucket.trace_packing) for bucket in buckets]
        steps: list[Step] = [*packing, partial(self._sum, buckets), unpack]
        self._net.pipeline((self, name), lambda: steps).run()

    def _sum(self, buckets: Sequence[_Bucket]) -> None:
        for bucket in buckets:
            self._team.start_sum(bucket.cell)
        self._team.finish_sums()


def _choose_cuts(net: Assembly) -> list[int]:
    """Return the layers after whose backward steps a bucket leaves, in the order of that pass."""
    gradients = [4 * sum(p.blob.count for p in _learned(net, [node])) for node in net.nodes]
    enough = max(BUCKET_BYTES, sum(gradients) / MOST_BUCKETS)
    cuts, waiting = [], 0
    for number in reversed(range(1, len(net.nodes))):
        waiting += gradients[number]
        if waiting >= enough and any(gradients[:number]):
            below = {blob.data_cell for node in net.nodes[:number] for blob in node.tops}
            stored = 4 * sum(math.prod(cell.shape) for cell in below)
            if stored <= waiting * BLOB_BYTES_PER_BUCKET_BYTE:
                cuts.append(number)
                waiting = 0
    return cuts


def _learned(net: Assembly, nodes: Sequence[Node]) -> list[Param]:
    """A shared param belongs to its first layer, which is the last to add to its gradient."""
    layers = {node.layer for node in nodes}
    return [param for param in net.params if param.layer in layers and param.spec.lr_mult]


def _running_statistics(net: Assembly) -> list[Param]:
    """Return the params that a forward pass changes. The mean of frozen ones would only round."""
    changed = set()
    for node in net.nodes:
        if isinstance(layer := node.layer, CompiledLayer) and layer.statistics:
            graph = layer.trace([blob.shape for blob in node.bottoms])
            pairs = zip(layer.blobs, graph.weights, strict=False)
            changed |= {blob.data_cell for blob, symbol in pairs if symbol in graph.updates}
    return [param for param in net.params if param.blob.data_cell in changed]


def _clear(cells: Iterable[Cell], tracer: Tracer) -> None:
    for cell in cells:
        tracer.write(cell, full(cell.shape, 0))
