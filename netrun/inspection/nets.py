"""Builds and draws the net that somebody asks about, even if it came without its data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from xml.etree.ElementTree import tostring

from google.protobuf.message import Message

from netrun.blob import describe_shape
from netrun.cell import Shape
from netrun.errors import NetrunError
from netrun.layers.inputs import FeedLayer
from netrun.layers.registry import layer_class
from netrun.logs import NOTICE, log
from netrun.net.assembly import Assembly
from netrun.net.wiring import is_active
from netrun.proto.caffe_pb2 import TRAIN, InputParameter, LayerParameter, NetParameter, Phase
from netrun.runs.report.cards import shaped_layers
from netrun.runs.report.drawing import draw
from netrun.solver.recipe import NetRecipe, Recipe


def is_for_training(recipe: Recipe) -> bool:
    """Whether the file has a solver, a data layer or a layer for TRAIN, unlike a deploy net."""
    return recipe.kind != "bare net" or any(
        (layer.type.endswith("Data") and not layer.include)
        or any(rule.HasField("phase") and rule.phase == TRAIN for rule in layer.include)
        for layer in recipe.train.spec.layer
    )


def choose_net(recipe: Recipe, phase: Phase | None = None) -> NetRecipe:
    """Return the net of a phase. The default is TRAIN, except for a deploy net."""
    is_train = is_for_training(recipe) if phase is None else phase == TRAIN
    return recipe.train if is_train else recipe.nets_to_score()[0]


def assemble(net: NetRecipe, shapes: Sequence[Shape] = ()) -> Assembly:
    """Build a net. `shapes` are those of its first inputs, and stand in for their data."""
    spec = NetParameter()
    spec.CopyFrom(net.spec)
    net, given = replace(net, spec=spec), list(shapes)
    sources = [number for number in _active(net) if not spec.layer[number].bottom]
    for layer in (spec.layer[number] for number in sources):
        if stated := given[: len(layer.top)]:
            _make_input(layer, stated)
            del given[: len(stated)]
    if given:
        raise NetrunError(f"got {len(shapes)} shapes for {len(shapes) - len(given)} inputs")
    try:
        return net.build().assembly
    except NetrunError:
        if not [number for number in sources if _replace_lost_data(net, number)]:
            raise
    return net.build().assembly


def draw_svg(net: NetRecipe, shapes: Sequence[Shape] = ()) -> str:
    """Draw a net with its shapes or, with a warning, without them if it cannot be built."""
    layers = [net.spec.layer[number] for number in _active(net)]
    if not layers:
        raise net.place.error(f"the net has no layers in the {Phase.Name(net.state.phase)} phase")
    try:
        built = shaped_layers(assemble(net, shapes))
    except NetrunError as error:
        log.warning("The net is drawn without shapes: %s", error)
        return tostring(draw((layer, ()) for layer in layers), "unicode")
    sources = {layer.name: layer for layer in layers if not layer.bottom}
    as_written = ((x if x.bottom else sources.get(x.name, x), tops) for x, tops in built)
    return tostring(draw(as_written), "unicode")


def _active(net: NetRecipe) -> list[int]:
    layers = enumerate(net.spec.layer)
    return [n for n, layer in layers if is_active(layer, net.place.at("layer", n), net.state)]


def _replace_lost_data(net: NetRecipe, number: int) -> bool:
    """Make an Input layer of a data layer that cannot read its data. Return whether it was one."""
    layer, place = net.spec.layer[number], net.place.at("layer", number)
    if not issubclass(layer_class(layer, place), FeedLayer):
        return False
    try:
        replace(net, spec=NetParameter(layer=[layer])).build()
    except NetrunError as error:
        if (shape := _stated_shape(layer)) is None:
            hint = "to do without the data, give the input's shape, as `--shape 1x3x224x224`"
            raise place.error(error.message, help=hint) from None
        note = "The data of layer `%s` cannot be read, so its top is taken to be %s."
        log.log(NOTICE, note, layer.name, describe_shape(shape))
        _make_input(layer, [shape])
        return True
    return False


def _stated_shape(layer: LayerParameter) -> Shape | None:
    """Return the shape of a batch of images, if a data layer's settings tell it."""
    listed, transform = layer.image_data_param, layer.transform_param
    blocks = (block for _, block in layer.ListFields() if isinstance(block, Message))
    batch_size = max((getattr(block, "batch_size", 0) for block in blocks), default=0)
    is_grey = transform.force_gray or not listed.is_color
    size = (transform.crop_size or listed.new_height, transform.crop_size or listed.new_width)
    shape = (batch_size, 1 if is_grey else 3, *size)
    return shape if all(shape) else None


def _make_input(layer: LayerParameter, shapes: list[Shape]) -> None:
    """Tops beyond `shapes` keep an Input layer's own shape, or else are taken for labels."""
    own = [tuple(shape.dim) for shape in layer.input_param.shape] * len(layer.top)
    shapes = shapes + (own or [shapes[0][:1]] * len(layer.top))[len(shapes) : len(layer.top)]
    param = InputParameter(shape=[{"dim": shape} for shape in shapes])
    layer.CopyFrom(LayerParameter(name=layer.name, type="Input", top=layer.top, input_param=param))
