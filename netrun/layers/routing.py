"""Layers that move elements about without changing them."""

from __future__ import annotations

import itertools
import math

from netrun import compiler as ops
from netrun.blob import describe_shape
from netrun.cell import Shape
from netrun.compiler import Value
from netrun.layers.base import MANY
from netrun.layers.compiled import CompiledLayer
from netrun.layers.registry import register_layer


@register_layer("Split", tops=(1, MANY))
class Split(CompiledLayer):
    """Gives its bottom to several readers and adds up their gradients."""

    shares_data = True

    def forward(self, x: Value) -> list[Value]:
        return [x] * len(self.spec.top)


@register_layer("Silence", bottoms=(1, MANY), tops=(0, 0))
def silence(layer: CompiledLayer, *bottoms: Value) -> list[Value]:
    """Reads its bottoms and does nothing, so that they are not among the net's outputs."""
    return []


@register_layer("Slice", tops=(1, MANY))
def slice_layer(layer: CompiledLayer, x: Value) -> list[Value]:
    """Cuts the bottom along `axis` into one piece for each top."""
    at, pieces = "slice_param", len(layer.spec.top)
    axis = _axis_or_legacy(layer, x.shape, at, "slice_dim")
    size, points = x.shape[axis], list(layer.spec.slice_param.slice_point)
    if not points:
        if size % pieces:
            needs = f"a size on axis {axis} that its {pieces} tops can share equally"
            raise layer.bad_bottom(0, x.shape, needs, "say where to cut with `slice_point`")
        return [ops.narrow(x, axis, n * (size // pieces), size // pieces) for n in range(pieces)]
    if len(points) != pieces - 1:
        message = f"has {len(points)} of `slice_point`, but its {pieces} tops need {pieces - 1}"
        raise layer.error(message, at, "slice_point", 0)
    for number, (before, point) in enumerate(itertools.pairwise([0, *points])):
        if not before < point <= size:
            label = f"must be above {before}, and axis {axis} of the bottom ends at {size}"
            raise layer.error(f"cannot cut at {point}", at, "slice_point", number, label=label)
    spans = itertools.pairwise([0, *points, size])
    return [ops.narrow(x, axis, start, end - start) for start, end in spans]


@register_layer("Concat")
def concat(layer: CompiledLayer, x: Value, *others: Value) -> Value:
    """Joins the bottoms end to end along `axis`."""
    axis = _axis_or_legacy(layer, x.shape, "concat_param", "concat_dim")
    for number, other in enumerate(others, 1):
        if other.ndim != x.ndim or _resized(other.shape, axis, 0) != _resized(x.shape, axis, 0):
            first = describe_shape(x.shape)
            needs = f"bottoms that differ only on axis {axis}, and the first is {first}"
            raise layer.bad_bottom(number, other.shape, needs)
    return ops.concat([x, *others], axis)


@register_layer("Tile")
def tile(layer: CompiledLayer, x: Value) -> Value:
    """Joins `tiles` copies of the bottom end to end along `axis`."""
    axis = layer.axis(layer.spec.tile_param.axis, x.shape, "tile_param", "axis")
    tiles = layer.positive("tile_param", "tiles")
    shape = (*x.shape[:axis], tiles, *x.shape[axis:])
    position = ops.axes(*shape)
    copies = ops.view(x, (*position[:axis], *position[axis + 1 :]), shape)
    return copies.reshape(*_resized(x.shape, axis, tiles * x.shape[axis]))


@register_layer("Crop")
def crop(layer: CompiledLayer, x: Value, reference: Value) -> Value:
    """Cuts the first bottom down to the size of the second, from `axis` on."""
    param, at = layer.spec.crop_param, "crop_param"
    first = layer.axis(param.axis, x.shape, at, "axis")
    cut = range(first, x.ndim)
    if reference.ndim < x.ndim:
        raise layer.bad_bottom(1, reference.shape, f"a second bottom with {x.ndim} axes")
    if len(param.offset) not in (0, 1, len(cut)):
        message = f"gives `offset` {len(param.offset)} times for the {len(cut)} axes that it cuts"
        raise layer.error(message, at, "offset", 0)
    for axis, offset in zip(cut, itertools.cycle(param.offset or [0])):
        size = reference.shape[axis]
        if offset + size > x.shape[axis]:
            needs = f"at least {offset + size} entries on axis {axis}, to keep {size} from {offset}"
            raise layer.bad_bottom(0, x.shape, needs, "the blob to cut is the first bottom")
        x = ops.narrow(x, axis, offset, size)
    return x


@register_layer("Flatten")
class Flatten(CompiledLayer):
    """Merges the axes from `axis` to `end_axis` into one."""

    only_reshapes = True

    def forward(self, x: Value) -> Value:
        param, at = self.spec.flatten_param, "flatten_param"
        first = self.axis(param.axis, x.shape, at, "axis")
        end = self.axis(param.end_axis, x.shape, at, "end_axis") + 1
        if end < first:
            raise self.error("has an `end_axis` that comes before its `axis`", at, "end_axis")
        return x.reshape(*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:])


@register_layer("Reshape")
class Reshape(CompiledLayer):
    """Gives the same elements, in the same order, another shape."""

    only_reshapes = True

    def forward(self, x: Value) -> Value:
        param, at = self.spec.reshape_param, "reshape_param"
        # These positions lie between the axes, so there is one more of them.
        first = param.axis if param.axis >= 0 else param.axis + x.ndim + 1
        if not 0 <= first <= x.ndim:
            raise self.no_axis(param.axis, x.shape, at, "axis")
        end = first + self.span(first, x.shape, at)
        sizes = (*x.shape[:first], *_new_sizes(self, x.shape[first:]), *x.shape[end:])

        known = math.prod(size for size in sizes if size != -1)
        shape = tuple(x.size // max(known, 1) if size == -1 else size for size in sizes)
        if math.prod(shape) != x.size:
            raise self.error(
                f"cannot give {x.size} elements the shape {describe_shape(sizes)}",
                at,
                "shape",
                label=f"`{self.spec.bottom[0]}` is {describe_shape(x.shape)}",
                help="`dim: 0` copies a size of the bottom, and one `dim: -1` takes what is left",
            )
        return x.reshape(*shape)


def _new_sizes(layer: CompiledLayer, old: Shape) -> list[int]:
    """Return the sizes in `reshape_param`, with each 0 replaced by the `old` size at its place."""
    sizes = list(layer.spec.reshape_param.shape.dim)
    for number, size in enumerate(sizes):
        at = ("reshape_param", "shape", "dim", number)
        if size < -1:
            raise layer.error(f"has a `dim` of {size}", *at, label="must be -1 or more")
        if size == -1 and number != sizes.index(-1):
            raise layer.error("can work out only one `dim` of -1", *at, label="a second one")
        if size == 0 and number >= len(old):
            raise layer.error("has a `dim` of 0, but its bottom has no size to copy there", *at)
    return [size or old[number] for number, size in enumerate(sizes)]


def _axis_or_legacy(layer: CompiledLayer, shape: Shape, block: str, legacy: str) -> int:
    param = getattr(layer.spec, block)
    if param.HasField(legacy) and param.HasField("axis"):
        raise layer.error(f"sets both `axis` and `{legacy}`", block, legacy, help="keep `axis`")
    name = legacy if param.HasField(legacy) else "axis"
    return layer.axis(getattr(param, name), shape, block, name)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
