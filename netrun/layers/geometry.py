"""The kernel, stride, padding and dilation of a sliding window, in all of Caffe's spellings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from netrun.blob import Blob, describe_shape, shape_problem
from netrun.cell import Shape
from netrun.compiler import Affine, Value, axes, reduce_sum, view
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
        """Read the settings in `block` of the layer, for `rank` spatial axes.

        `kernel` is the size to take if the block gives none.
        """
        return Geometry(
            _sizes(layer, block, rank, "kernel_size", default=kernel),
            _sizes(layer, block, rank, "stride", default=(1,)),
            _sizes(layer, block, rank, "pad", default=(0,)),
            _sizes(layer, block, rank, "dilation", default=(1,)),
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

    def whole_windows(self, layer: BaseLayer, block: str, sizes: Shape) -> Shape:
        """Return `counts`, or refuse an input in which no window fits."""
        return self.checked(layer, block, sizes, self.counts(sizes))

    def checked(self, layer: BaseLayer, block: str, sizes: Shape, counts: Shape) -> Shape:
        """Return `counts`, unless that is no window at all, or the windows cover too much."""
        if min(counts, default=1) < 1:
            raise layer.error(
                f"has a window of {describe_shape(self.reach)}, which is larger than its input",
                block,
                "kernel_size",
                label=f"slides over {describe_shape(sizes)} of `{layer.spec.bottom[0]}`",
                help="use a smaller kernel or a larger input",
            )
        if (problem := shape_problem(self.extent(counts))) is not None:
            raise layer.error(f"has windows that cover too much: {problem}", block)
        return counts

    def extent(self, counts: Shape) -> Shape:
        """How many positions, padding included, lie between the ends of `counts` windows."""
        settings = zip(counts, self.stride, self.reach, strict=True)
        return tuple((count - 1) * stride + reach for count, stride, reach in settings)

    def slide(self, x: Value, counts: Shape, fill: float = 0, first: int | None = None) -> Value:
        """Return the windows over the axes of x from `first` on, by default over its last ones.

        Those axes get the sizes `counts`, and the kernel's axes come after all others.
        """
        first = x.ndim - len(counts) if first is None else first
        end = first + len(counts)
        shape = (*x.shape[:first], *counts, *x.shape[end:], *self.kernel)
        loops = axes(*shape)
        pixel = self.position(loops[first:end], loops[x.ndim :])
        return view(x, (*loops[:first], *pixel, *loops[end : x.ndim]), shape, fill)

    def sums(self, x: Value, counts: Shape, first: int | None = None) -> Value:
        """Return the sum of each window that `slide` gives."""
        return reduce_sum(self.slide(x, counts, first=first), range(-len(counts), 0))


def image_size(layer: BaseLayer, x: Value | Blob, bottom: int = 0) -> Shape:
    """Return the height and width of one of the layer's bottoms, which must hold images."""
    if len(x.shape) != 4 or 0 in x.shape[2:]:
        needs = "images with four axes: batch, planes, rows, columns"
        raise layer.bad_bottom(bottom, x.shape, needs)
    return x.shape[2:]


def _sizes(layer: BaseLayer, block: str, rank: int, name: str, default: Shape | None) -> Shape:
    """Read `name` given once, once for each axis, or as the pair `*_h` and `*_w`."""
    param, may_be_zero = getattr(layer.spec, block), name == "pad"
    present = {field.name: value for field, value in param.ListFields()}
    given = present.get(name, ())
    sizes = (given,) if isinstance(given, int) else tuple(given)
    pair = [name.removesuffix("_size") + suffix for suffix in ("_h", "_w")]
    if spelled := [field for field in pair if field in present]:
        if sizes:
            raise layer.error(f"sets both `{name}` and `{spelled[0]}`", block, spelled[0])
        if rank != 2:
            raise layer.error(
                f"does not slide over two axes, so it needs `{name}`", block, spelled[0]
            )
        # Half a pair leaves the other at 0, which only padding can be.
        if len(spelled) == 1 and not may_be_zero:
            raise layer.error(f"needs both `{pair[0]}` and `{pair[1]}`", block, spelled[0])
        sizes = tuple(present.get(field, 0) for field in pair)
        name = pair[sizes.index(min(sizes))]
    elif not sizes:
        if (field := param.DESCRIPTOR.fields_by_name.get(name)) and field.has_default_value:
            default = (field.default_value,)
        if default is None:
            raise layer.error(f"needs `{name}` in its `{block}`", block)
        sizes = default
    if len(sizes) not in (1, rank):
        raise layer.error(f"gives `{name}` {len(sizes)} times for {rank} spatial axes", block, name)
    if 0 in sizes and not may_be_zero:
        raise layer.error(f"has a `{name}` of 0", block, name, label="must be at least 1")
    return sizes * rank if len(sizes) == 1 else sizes
