"""Says where a blob's shape came from, for errors that only show far from their cause."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from netrun.blob import describe_shape
from netrun.formats.source import SourceError
from netrun.net.node import Node


def trace_shape(earlier: Sequence[Node], name: str) -> str:
    """Name the last of the `earlier` layers that set a blob's shape, and the input above it."""
    chain = []
    for node in reversed(earlier):
        if name in node.top_names:
            chain.append((node, name, node.tops[node.top_names.index(name)].shape))
            if not node.bottoms:
                break
            name = node.layer.spec.bottom[0]
    shape = chain[0][2]
    cause = next(x for x, _, _ in chain if not x.bottoms or x.bottoms[0].shape != shape).layer
    source, name, start = chain[-1]
    if cause is source.layer:
        return f"{describe_shape(shape)} is the shape of `{name}`"
    return (
        f"{describe_shape(shape)} comes from the {cause.type} layer `{cause.name}`, "
        f"given that `{name}` is {describe_shape(start)}"
    )


@contextmanager
def noting_shapes(earlier: Sequence[Node], node: Node) -> Iterator[None]:
    """If a layer refuses bottoms of different shapes, add to its error where each came from."""
    try:
        yield
    except SourceError as error:
        if len({blob.shape for blob in node.bottoms}) > 1:
            for name in node.layer.spec.bottom:
                error.note(trace_shape(earlier, name))
        raise
