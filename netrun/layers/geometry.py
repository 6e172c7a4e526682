"""The kernel, stride, padding and dilation of a sliding window, in all of Caffe's spellings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from netrun.blob import describe_shape
from netrun.cell import Shape
from netrun.compiler import Affine, Value, axes, view
from netrun.errors import NetrunError
from netrun.layers.base import BaseLayer


@dataclass(frozen=True)
class Geometry:
    """One entry for each spatial axis."""

    kernel: Shape
    stride: Shape
    pad: Shape
    dilation: Shape

    @staticmethod
    def read(layer: BaseLayer, block: str, rank: int, kernel: Shape | None = None) -> Geometry:
        """Read the settings in `block` of the layer, for `rank` spatial axes."""
        return Geometry(
            kernel or _sizes(layer, block, rank, "kernel_size", default=None),
            _sizes(layer, block, rank, "stride", default=1),
            _sizes(layer, block, rank, "pad", default=0),
            _sizes(layer, block, rank, "dilation", default=1),
        )

    @property
    def reach(self) -> Shape:
        """How many input positions a window spans."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def slack(self, sizes: Shape) -> Shape:
        """How far a window can move inside the padded input. It is negative if none fits."""
        return tuple(n + 2 * p - r for n, p, r in zip(sizes, self.pad, self.reach, strict=True))

    def counts(self, sizes: Shape) -> Shape:
        """How many whole windows fit."""
        return tuple(n // s + 1 for n, s in zip(self.slack(sizes), self.stride, strict=True))

    def position(self, places: Sequence[Affine], taps: Sequence[Affine]) -> list[Affine]:
        """Return where in the input a tap of a window lies."""
        settings = zip(places, taps, self.stride, self.dilation, self.pad, strict=True)
        return [place * stride + tap * gap - pad for place, tap, stride, gap, pad in settings]

    def slide(self, x: Value, counts: Shape, fill: float = 0) -> Value:
        """Return the windows over the last axes of x, shaped (leading axes, counts, kernel)."""
        lead = x.ndim - len(counts)
        shape = (*x.shape[:lead], *counts, *self.kernel)
        loops = axes(*shape)
        pixel = self.position(loops[lead : x.ndim], loops[x.ndim :])
        return view(x, (*loops[:lead], *pixel), shape, fill)

    def too_large(self, layer: BaseLayer, block: str, sizes: Shape) -> NetrunError:
        return layer.error(
            f"has a {describe_shape(self.reach)} window that is larger than its input",
            block,
            "kernel_size",
            label=f"`{layer.spec.bottom[0]}` is {describe_shape(sizes)}",
            help="use a smaller kernel, more padding or a larger input",
        )


def _sizes(layer: BaseLayer, block: str, rank: int, name: str, default: int | None) -> Shape:
    """Read `name` given once, once for each axis, or as the pair `*_h` and `*_w`."""
    present = {field.name: value for field, value in getattr(layer.spec, block).ListFields()}
    given = present.get(name, ())
    sizes = (given,) if isinstance(given, int) else tuple(given)
    pair = [name.removesuffix("_size") + suffix for suffix in ("_h", "_w")]
    if spelled := [field for field in pair if field in present]:
        if sizes:
            raise layer.error(f"sets both `{name}` and `{spelled[0]}`", block, spelled[0])
        if rank != 2:
            raise layer.error(f"has {rank} spatial axes, so it needs `{name}`", block, spelled[0])
        # Half a pair leaves the other at 0, which only padding can be.
        if len(spelled) == 1 and default != 0:
            raise layer.error(f"needs both `{pair[0]}` and `{pair[1]}`", block, spelled[0])
        sizes = tuple(present.get(field, 0) for field in pair)
        name = pair[sizes.index(min(sizes))]
    elif not sizes:
        if default is None:
            raise layer.error(f"needs `{name}` in its `{block}`", block)
        sizes = (default,)
    if len(sizes) not in (1, rank):
        raise layer.error(f"gives `{name}` {len(sizes)} times for {rank} spatial axes", block, name)
    if 0 in sizes and default != 0:
        raise layer.error(f"has a `{name}` of 0", block, name, label="must be at least 1")
    return sizes * rank if len(sizes) == 1 else sizes
