"""The forks' layers that change the size of an image."""

from __future__ import annotations

from netrun import compiler as ops
from netrun.blob import describe_shape, shape_problem
from netrun.cell import Shape
from netrun.compiler import Value
from netrun.compiler.primitives import Scatter
from netrun.compiler.value import node
from netrun.errors import NetrunError
from netrun.layers.compiled import CompiledLayer
from netrun.layers.geometry import image_size
from netrun.layers.labels import checked_indices
from netrun.layers.registry import register_layer

UPSAMPLE, INTERP = "upsample_param", "interp_param"
UNPOOLED_SIZE = "the top must have the size that was pooled: set `upsample_h` and `upsample_w`"


@register_layer("Upsample")
def upsample(layer: CompiledLayer, x: Value, mask: Value | None = None) -> Value:
    """With one bottom, YOLO's: repeats each pixel `scale` times each way.

    With two, SegNet's: writes each value at the position that a Pooling's second top holds for
    it, and zeros elsewhere. Of overlapping windows with the same maximum, the last one wins.
    """
    param, (rows, columns) = layer.spec.upsample_param, image_size(layer, x)
    factors = [layer.positive(UPSAMPLE, name) for name in layer.pair(UPSAMPLE, "scale", "scale")]
    if mask is not None:
        down, across = factors or (2, 2)
        size = [layer.positive(UPSAMPLE, name) for name in layer.pair(UPSAMPLE, None, "upsample")]
        size = size or [rows * down - param.pad_out_h, columns * across - param.pad_out_w]
        return _unpool(layer, x, mask, *size)
    for field, _ in param.ListFields():
        if not field.name.startswith("scale"):
            message = f"needs a Pooling's mask as its second bottom for `{field.name}`"
            raise layer.error(message, UPSAMPLE, field.name)
    down, across = factors or (1, 1)
    pixels = x.reshape(*x.shape[:2], rows, 1, columns, 1)
    _check_top(layer, shape := (*x.shape[:2], rows * down, columns * across))
    return ops.broadcast(pixels, (*x.shape[:2], rows, down, columns, across)).reshape(*shape)


@register_layer("Interp")
def interp(layer: CompiledLayer, x: Value, like: Value | None = None) -> Value:
    """Resizes bilinearly, with the corner pixels aligned. From DeepLab and PSPNet.

    A second bottom gives the top its size, in place of the settings.
    """
    param = layer.spec.interp_param
    sizes = tuple(size + param.pad_beg + param.pad_end for size in image_size(layer, x))
    if max(param.pad_beg, param.pad_end) > 0 or min(sizes) < 1:
        label = f"must be 0 or negative, and leave some of {describe_shape(x.shape[2:])}"
        at = "pad_beg" if param.pad_beg else "pad_end"
        raise layer.error("cannot crop by `pad_beg` and `pad_end`", INTERP, at, label=label)
    wanted = _interpolated_size(layer, sizes, like)
    _check_top(layer, (*x.shape[:2], *wanted))
    # Whole rows are cheaper to fetch than single pixels, so they go last, when there are more.
    for axis in (3, 2):
        x = _stretch(ops.narrow(x, axis, -param.pad_beg, sizes[axis - 2]), axis, wanted[axis - 2])
    return x


def _interpolated_size(layer: CompiledLayer, sizes: Shape, like: Value | None) -> Shape:
    given = layer.spec.interp_param.HasField
    if like is not None:
        return image_size(layer, like, bottom=1)
    # As in the fork, one factor overrides a size, and a size overrides two factors.
    if given("shrink_factor") == given("zoom_factor") and (given("height") or given("width")):
        return layer.positive(INTERP, "height"), layer.positive(INTERP, "width")
    if not (given("shrink_factor") or given("zoom_factor")):
        raise layer.error("needs `height` and `width`, `zoom_factor` or `shrink_factor`", INTERP)
    shrink, zoom = (layer.positive(INTERP, name) for name in ("shrink_factor", "zoom_factor"))
    return tuple((size - 1) // shrink * zoom + 1 for size in sizes)


def _stretch(x: Value, axis: int, size: int) -> Value:
    """Sample `axis` at `size` evenly spaced positions, from its first entry to its last."""
    if size == x.shape[axis]:
        return x
    spacing = (x.shape[axis] - 1) / (size - 1) if size > 1 else 0
    shape = tuple(size if n == axis else 1 for n in range(x.ndim))
    position = ops.to_float(ops.iota(shape, axis)) * spacing
    before = ops.to_int(position)
    share = position - ops.to_float(before)
    return ops.gather(x, before, axis) * (1 - share) + ops.gather(x, before + 1, axis) * share


def _unpool(layer: CompiledLayer, x: Value, mask: Value, rows: int, columns: int) -> Value:
    layer.check_same_shapes([x.shape, mask.shape])
    _check_top(layer, shape := (*x.shape[:2], rows, columns))
    targets = checked_indices(layer, 1, mask, rows * columns, help=UNPOOLED_SIZE)
    wins = ops.full(x.shape, True, ops.DType.BOOL)
    for down, across in ((0, 1), (1, -1), (1, 0), (1, 1)):
        # Counted from 1, since a neighbour beyond the edge reads as 0.
        later = ops.narrow(ops.narrow(targets + 1, 2, down, x.shape[2]), 3, across, x.shape[3])
        wins &= ~ops.equal(later, targets + 1)

    def scatter(values: Value) -> Value:
        # The check stops a pass with positions out of range only after they are used.
        inside = ops.minimum(ops.maximum(targets, 0), rows * columns - 1)
        flat = (part.reshape(*x.shape[:2], x.shape[2] * x.shape[3]) for part in (values, inside))
        return node(Scatter(2), tuple(flat), (*x.shape[:2], rows * columns)).reshape(*shape)

    def contested(position: float) -> NetrunError:
        message = f"got the position {position:.0f} from windows that are not neighbours"
        help = "a Pooling's kernel can be at most twice its stride here"
        return layer.error(message, "bottom", 1, help=help)

    positions = ops.to_float(ops.iota((rows, columns)))
    layer.require(scatter(ops.to_float(wins)) <= 1, of=positions, otherwise=contested)
    return scatter(ops.where(wins, x, 0))


def _check_top(layer: CompiledLayer, shape: Shape) -> None:
    if (problem := shape_problem(shape)) is not None:
        raise layer.error(f"cannot make its top: {problem}", "top", 0)
