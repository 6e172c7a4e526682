"""`--data`: points a recipe's data layers at the user's own data, and fits the nets to it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from netrun.data.idx_source import open_idx
from netrun.data.sets.base import DataSet, Shape
from netrun.data.sets.source import open_for, part_of
from netrun.data.sources import DatabaseSource
from netrun.errors import NetrunError
from netrun.formats.db import open_database
from netrun.formats.diagnostics import Place
from netrun.formats.stored import Weights
from netrun.formats.weights import read_weights
from netrun.logs import NOTICE, log
from netrun.proto.caffe_pb2 import TEST, TRAIN, DataParameter, LayerParameter, NetParameter
from netrun.runs.fit_classes import fit_classes
from netrun.runs.fit_input import fit_input
from netrun.runs.fitting import Fitting, auto_layers
from netrun.runs.overrides import Setting, change_layers
from netrun.solver.recipe import BARE_NET_DEFAULTS, Recipe, is_for_tests

HOLDOUT = 0.1

ONE_FILE_BLOCKS = {"TextData": "text_data_param", "SequenceData": "sequence_data_param"}
_REPLACED_BLOCKS = {
    "Data": "data_param",
    "ImageData": "image_data_param",
    "HDF5Data": "hdf5_data_param",
    "MemoryData": "memory_data_param",
}

PathLike = str | os.PathLike[str]


def class_names(net: NetParameter) -> list[str]:
    """Return the name of each class that the net's data layers know. Plain numbers have none."""
    return next((list(layer.data_param.class_name) for layer in auto_layers([net])), [])


def use_data(recipe: Recipe, path: PathLike, settings: Sequence[Setting] = ()) -> None:
    """Make the recipe train on `path` and test on its test set, or else on a tenth of it.

    The layers' `settings` apply before the nets are fitted, to the new data layers too.
    """
    if _use_one_file(recipe, path):
        change_layers(settings, recipe.specs)
        return
    weights = [recipe.place.at("weights").find(name, "weights file") for name in recipe.weights]
    _fit(recipe, path, settings, weights, scoring=False)
    if not any(setting.key.endswith("test_iter") for setting in settings):
        _test_on_whole_sets(recipe)


def score_on(
    recipe: Recipe, path: PathLike, weights: Sequence[PathLike], settings: Sequence[Setting] = ()
) -> None:
    """Make a trained net read `path`: its test set if it has one, and else all of it.

    Of the very data that the net was trained on, only the held-out part is read.
    """
    layers = auto_layers(recipe.specs)
    if _use_one_file(recipe, path):
        change_layers(settings, recipe.specs)
    elif not layers:
        _fit(recipe, path, settings, weights, scoring=True)
    else:
        for param in (layer.data_param for layer in layers):
            if Path(param.source).resolve() != Path(path).resolve():
                param.source, param.holdout = _as_source(path), 0
        change_layers(settings, recipe.specs)
        _open(recipe, layers[0].data_param, scoring=True)


def _use_one_file(recipe: Recipe, path: PathLike) -> bool:
    """Point the TextData and SequenceData layers at `path`. Return whether there are any."""
    blocks = [
        getattr(layer, ONE_FILE_BLOCKS[layer.type])
        for spec in recipe.specs
        for layer in spec.layer
        if layer.type in ONE_FILE_BLOCKS
    ]
    # One share for all layers, or a test could read what another layer trains on.
    holdout = max((block.holdout for block in blocks), default=0) or HOLDOUT
    for block in blocks:
        block.source = _as_source(Place.nowhere().find(str(path), "data file"))
        block.holdout = holdout
    return bool(blocks)


def _fit(
    recipe: Recipe,
    path: PathLike,
    settings: Sequence[Setting],
    weights: Sequence[PathLike],
    scoring: bool,
) -> None:
    layers = [x for spec in recipe.specs for x in spec.layer if x.type in _REPLACED_BLOCKS]
    if not layers:
        raise NetrunError(
            f"`{recipe.path}` has no Data layer to read `{path}`",
            help="give the net for training, not its deploy version",
        )
    # A test set is the quicker to open.
    shapes = (_shape_of(x, recipe.train.place) for x in sorted(layers, key=is_for_tests)[::-1])
    own_shape = next(filter(any, shapes), (0, 0, 0))
    expects_pixels = layers[0].type in ("Data", "ImageData")
    for layer in layers:
        _read_from(layer, _as_source(path), 0 if scoring else HOLDOUT)
    _serve_both_phases(recipe.train.spec)
    change_layers(settings, recipe.specs)

    data = _open(recipe, layers[0].data_param, scoring)
    for param in (layer.data_param for layer in layers):
        param.column[:], param.holdout = data.columns, layers[0].data_param.holdout
        if data.label_source:
            param.label_source = data.label_source
    stored: Weights = {}
    for file in weights:
        stored |= read_weights(file)
    fitting = Fitting(recipe, data, Path(path), stored, scoring)
    fit_input(fitting, own_shape, expects_pixels)
    fit_classes(fitting)


def _open(recipe: Recipe, param: DataParameter, scoring: bool) -> DataSet:
    """Open the data, and say how it is divided."""
    recipe.data = data = open_for(param, Path(param.source))
    train, test = (len(part_of(data, param.holdout, x, Place.nowhere())[1]) for x in (TRAIN, TEST))
    which = "held out" if param.holdout else "the same"
    if scoring:
        which = "that were held out" if param.holdout else "in all"
        counts = f"{test:,} records {'in its test set' if data.test else which}"
    else:
        counts = f"{train:,} records to train on, and {test:,} to test on"
        counts += "" if data.test else f" ({which})"
    for note in (f"{param.source} has {counts}.", *data.notes):
        log.log(NOTICE, "%s", note)
    return data


def _shape_of(layer: LayerParameter, place: Place) -> Shape:
    """Return the shape of the records that a layer was written for, with 0 for what is unknown."""
    param = getattr(layer, _REPLACED_BLOCKS[layer.type])
    if layer.type == "ImageData":
        return (3 if param.is_color else 1, param.new_height, param.new_width)
    if layer.type == "MemoryData" or (layer.type == "Data" and param.backend == param.AUTO):
        return (param.channels, param.height, param.width)
    with suppress(NetrunError):
        if layer.type == "Data" and param.backend == param.IDX:
            images = LayerParameter(data_param=param, top=layer.top[:1])
            return open_idx(images, place).first.shape
        if layer.type == "Data":
            path, backend = place.find(param.source, "database"), param.DB.Name(param.backend)
            return DatabaseSource(open_database(path, backend.lower()), "stored").first.shape
    return (0, 0, 0)


def _read_from(layer: LayerParameter, source: str, holdout: float) -> None:
    if len(layer.top) not in (1, 2):
        raise NetrunError(
            f"layer `{layer.name}` has {len(layer.top)} tops, and --data gives inputs and labels",
            help="name the files in the net's own data layers instead",
        )
    block = _REPLACED_BLOCKS[layer.type]
    batch_size = getattr(layer, block).batch_size or 32
    layer.ClearField(block)
    layer.type = "Data"
    layer.data_param.MergeFrom(
        DataParameter(
            backend="AUTO", source=source, batch_size=batch_size, shuffle=True, holdout=holdout
        )
    )


def _serve_both_phases(net: NetParameter) -> None:
    layers = auto_layers([net])
    if len(layers) == 1:
        del layers[0].include[:], layers[0].exclude[:]
        layers[0].ClearField("phase")


def _test_on_whole_sets(recipe: Recipe) -> None:
    """The file's `test_iter` was for other data, and it may have had nothing to test on."""
    param = recipe.param
    if not recipe.tests and (param.test_interval or not param.HasField("test_interval")):
        recipe.tests = recipe.nets_to_score()
        if recipe.kind == "bare net" and not param.test_interval:
            param.test_interval = BARE_NET_DEFAULTS.test_interval
    param.ClearField("test_iter")
    for test in recipe.tests:
        test.batches = None


def _as_source(path: PathLike) -> str:
    source = os.fspath(path)
    if source.encode(errors="replace").decode() != source:
        raise NetrunError(f"the name {source!r} is not UTF-8", help="rename the file")
    return source
