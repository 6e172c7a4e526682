"""A trained model, ready for use: its deploy net, its weights and its preprocessing."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf import text_format

from netrun.cell import Shape
from netrun.data.transform import read_mean
from netrun.errors import NetrunError
from netrun.inference import deploy
from netrun.inference.deploy import Placed
from netrun.inference.preprocessing import Preprocessing
from netrun.net import Net
from netrun.proto.caffe_pb2 import LayerParameter, NetState
from netrun.runs import Run, class_names, read_recipe
from netrun.solver.recipe import NetRecipe

PathLike = str | os.PathLike[str]

_TIME_FIRST = ("TextData", "SequenceData", "AdditionData")


@dataclass
class Model:
    net: NetRecipe
    """The deploy net. Its `spec` has Input layers for data, and neither losses nor phase rules."""
    weights: list[Path]
    preprocessing: Preprocessing | None = None
    """That of the first input's test data. None if the net does not state it."""
    classes: list[str] = field(default_factory=list)
    batch_axis: int = 0
    """1 where the data are sequences, which have time first."""

    def build(self) -> Net:
        """Return the deploy net with its weights."""
        net = self.net.build()
        for path in self.weights:
            net.copy_from(path)
        return net

    def use_single_records(self) -> Shape | None:
        """Set the batch size to 1, and return a record's shape. None means whole blobs only."""
        inputs = [layer for layer in self.net.spec.layer if layer.type == "Input"]
        shapes = [shape for layer in inputs for shape in layer.input_param.shape]
        if self.batch_axis or sum(len(x.top) for x in inputs) != 1 or not shapes:
            return None
        shapes[0].dim[:1] = [1]
        return tuple(shapes[0].dim[1:]) or None

    def prototxt(self) -> str:
        return text_format.MessageToString(self.net.spec, as_utf8=True)


def load_model(
    source: Run | PathLike | None = None,
    weights: Sequence[PathLike] = (),
    shapes: Sequence[Shape] = (),
    selection: NetState | None = None,
) -> Model:
    """Read a run, by default the latest, or any net or solver file.

    `shapes` are those of the first inputs. The others keep what the file states or else get the
    shape of their test data, with a batch of 1. `selection` adds stages and a level.
    """
    if source is None:
        source = Run.latest()
    elif not isinstance(source, Run) and Path(source).is_dir():
        source = Run.open(source)
    if not isinstance(source, Run):
        return _read(Path(source), [*map(Path, weights)], shapes, selection)
    files = [Path(path).absolute() for path in weights or [source.find_weights()]]
    net_file = source.net_file.absolute()
    with source.in_working_directory():
        return _read(net_file, files, shapes, selection)


def _read(
    file: Path, weights: list[Path], shapes: Sequence[Shape], selection: NetState | None
) -> Model:
    test = read_recipe(file).nets_to_score()[0]
    test.state.MergeFrom(selection or NetState())
    active = deploy.active_layers(test)
    layers = deploy.without_training(active)
    sources = [source for source in deploy.data_layers(active) if source in layers]
    if not sources:
        raise test.place.error(
            "the net has neither an Input layer nor a data layer in the TEST phase",
            help="if its rules name stages, choose one with `--stage`",
        )
    read = {name for layer in layers for name in layer.spec.bottom}
    given, preprocessing = list(shapes), None
    for source in sources:
        names = [name for name in source.spec.top if name in read] or source.spec.top[:1]
        stated = dict(zip(names, given, strict=False))
        del given[: len(names)]
        found, steps = _shapes_and_steps(source, stated, names)
        preprocessing = steps if source is sources[0] else preprocessing
        spec = LayerParameter(name=source.spec.name, type="Input", top=names)
        for name in names if found else ():
            spec.input_param.shape.add(dim=found[name])
        layers[layers.index(source)] = Placed(spec, source.place)
    if given:
        raise NetrunError(f"got {len(shapes)} shapes for {len(shapes) - len(given)} inputs")
    batch_axis = int(sources[0].spec.type in _TIME_FIRST)
    classes = class_names(test.spec)
    return Model(deploy.as_net(layers, test.spec.name), weights, preprocessing, classes, batch_axis)


def _shapes_and_steps(
    source: Placed, stated: dict[str, Shape], names: Sequence[str]
) -> tuple[dict[str, Shape], Preprocessing | None]:
    """Return the shapes of a data layer's tops, and what it does to the first."""
    spec, place = source
    if spec.type in ("Input", "DummyData", "MemoryData"):
        shapeless = spec.type == "Input" and not spec.input_param.shape
        return stated if shapeless else _sample_shapes(source) | stated, None
    transform = spec.transform_param
    crop, mean, lost_mean = transform.crop_size, None, None
    try:
        mean = read_mean(transform, place.at("transform_param"))
    except NetrunError as error:
        lost_mean = error
    fitted = spec.data_param
    is_fitted = fitted.backend == fitted.AUTO
    record = (1, fitted.channels, fitted.height, fitted.width)
    try:
        # A run that states its records' shape predicts without its data.
        is_stated = is_fitted and all(record) and names == spec.top[:1]
        shapes = {spec.top[0]: record} if is_stated else _sample_shapes(source)
    except NetrunError as error:
        # A net that was downloaded comes without its data.
        shapes = _shapes_from_settings(spec, None if mean is None else mean.shape) or stated
        if not shapes.keys() >= set(names):
            error.help = "the data only give the input's shape: state it, as `--shape 1x3x224x224`"
            raise
    if spec.type in ("HDF5Data", "Python"):
        # Whatever was done to their records was done outside the prototxt.
        return shapes | stated, None
    first = shapes.get(spec.top[0], ())
    size = (first[2], first[3]) if len(first) == 4 else None
    if crop and size:
        shapes = shapes | {spec.top[0]: (*first[:2], crop, crop)}
        if spec.type == "ImageData" and not spec.image_data_param.new_height:
            size = None
    return shapes | stated, Preprocessing(
        size,
        smooth=is_fitted,
        crop=(crop, crop) if crop else None,
        mean=mean,
        scale=(transform.scale,),
        lost_mean=lost_mean,
        columns=tuple(fitted.column),
    )


def _sample_shapes(source: Placed) -> dict[str, Shape]:
    """Open the data, and return the shapes of one record before any crop."""
    spec = LayerParameter()
    spec.CopyFrom(source.spec)
    for name in ("crop_size", "mean_file", "mean_value") if spec.type != "WindowData" else ():
        spec.transform_param.ClearField(name)
    if not spec.transform_param.ListFields():
        spec.ClearField("transform_param")
    for _, block in spec.ListFields():
        if hasattr(block, "batch_size"):
            block.batch_size = 1
    net = deploy.as_net([Placed(spec, source.place)]).build()
    return {name: blob.shape for name, blob in net.blobs.items()}


def _shapes_from_settings(spec: LayerParameter, mean: Shape | None) -> dict[str, Shape]:
    """Return the images' shape before any crop, if the layer's settings tell it."""
    listed, transform = spec.image_data_param, spec.transform_param
    size = (listed.new_height, listed.new_width)
    if mean and transform.HasField("mean_file"):
        size = (mean[1], mean[2])
    elif not all(size):
        size = (transform.crop_size, transform.crop_size)
    is_grey = transform.force_gray or not listed.is_color
    channels = mean[0] if mean and (mean[0] > 1 or transform.mean_file) else 1 if is_grey else 3
    return {spec.top[0]: (1, channels, *size)} if all(size) else {}
