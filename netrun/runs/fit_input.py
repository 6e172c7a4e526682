"""Chooses the shape in which a net gets the user's records, and keeps their values in range."""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np

from netrun.blob import describe_shape
from netrun.data.sets.base import Examples, Shape, is_flat
from netrun.data.sets.source import part_of
from netrun.data.transform import read_mean
from netrun.errors import NetrunError
from netrun.formats.diagnostics import Place
from netrun.formats.weights import blob_from_array
from netrun.proto.caffe_pb2 import TRAIN, LayerParameter, TransformationParameter
from netrun.runs.fitting import Fitting, auto_layers

STANDARDIZE = "standardize"

_USUAL_SIDE, _LARGEST_SIDE = 64, 256
# ImageNet's nets crop 224 from 256.
_CROP_MARGIN = 256 / 224
_IMAGE_LAYERS = ("Convolution", "Pooling", "SpatialConvolution")


def fit_input(fitting: Fitting, own: Shape, expects_pixels: bool) -> None:
    """Fit the data layers, which were written for records of the shape `own`.

    `expects_pixels` says whether their `transform_param` was written for values from 0 to 255.
    """
    examples, first = fitting.data.train, fitting.data_layers[0].data_param
    found = [examples.shape_of(record) for record in examples.sample(64)]
    if is_flat(found[0]) and not examples.decodes:
        shape = _unflattened(fitting, found[0], own)
    else:
        shape = _image_shape(fitting, found, own)
    shape = (first.channels or shape[0], first.height or shape[1], first.width or shape[2])
    for param in (layer.data_param for layer in fitting.data_layers):
        param.channels, param.height, param.width = shape
    if is_flat(shape):
        _standardize(fitting, shape)
        return
    made = (
        "is" if set(found) == {shape} else "is resized to" if not is_flat(found[0]) else "becomes"
    )
    fitting.say(f"Each image {made} {describe_shape(shape)} (channels, height, width).")
    _fit_transforms(fitting, shape, expects_pixels)


def _image_shape(fitting: Fitting, found: list[Shape], own: Shape) -> Shape:
    layers = [layer for spec in fitting.recipe.specs for layer in spec.layer]
    # Trained weights fix the input's size, and so may a reshape, or an output that mirrors it.
    is_fixed = bool(fitting.weights) or not fitting.heads
    is_fixed |= any(layer.type == "Reshape" or layer.HasField("frame_param") for layer in layers)
    filters = next((fitting.stored_shape(x) for x in layers if x.type == "Convolution"), ())
    channels = filters[1] if len(filters) == 4 else own[0] if is_fixed else 0
    channels = channels or max(shape[0] for shape in found)

    crop = max(layer.transform_param.crop_size for layer in fitting.data_layers)
    size, *others = {shape[1:] for shape in found}
    wanted = own[1:] if min(own[1:]) >= max(crop, 1) else (round(crop * _CROP_MARGIN),) * 2
    if not all(wanted):
        fits = not others and (max(size) <= _LARGEST_SIDE or not fitting.data.train.decodes)
        return (channels, *(size if fits else (_USUAL_SIDE,) * 2))
    if crop:
        is_near = all(crop <= side <= most for side, most in zip(size, wanted, strict=True))
    else:
        is_near = not is_fixed and all(b <= a < 2 * b for a, b in zip(size, wanted, strict=True))
    return (channels, *(size if is_near and not others else wanted))


def _unflattened(fitting: Fitting, shape: Shape, own: Shape) -> Shape:
    """Return the image that a row of pixels stands for, or for other rows their own shape."""
    count, side = shape[0], math.isqrt(shape[0])
    if count == math.prod(own):
        return own
    param = fitting.data_layers[0].data_param
    if count == param.channels * param.height * param.width:
        return shape
    if not any(layer.type in _IMAGE_LAYERS for layer in fitting.recipe.train.spec.layer):
        return shape
    if side * side == count and side >= max(own[1], 8):
        return (1, side, side)
    raise NetrunError(
        f"the net is for images, but `{fitting.path}` has rows of {count:,} numbers",
        help="train a net of InnerProduct layers, such as configs/mlp.prototxt; "
        "or if the rows are pixels, add their shape, as in `channels=3 height=32 width=32`",
    )


def _fit_transforms(fitting: Fitting, shape: Shape, expects_pixels: bool) -> None:
    examples = fitting.data.train
    sample = examples.read(examples.sample(1 if examples.decodes else 64), shape)
    are_pixels = sample[0].dtype == np.uint8 or np.max(sample) > 32
    notes = []
    for transform in (layer.transform_param for layer in fitting.data_layers):
        if not are_pixels and (transform.scale < 1 or _has_mean(transform)):
            for name in ("scale", "mean_value", "mean_file"):
                transform.ClearField(name)
            notes.append("The values are small already, so the net's `scale` and mean are off.")
        elif are_pixels and not expects_pixels and not transform.ListFields():
            transform.scale = 1 / 256
            notes.append("The pixels are divided by 256.")
        elif _has_mean(transform) and not _mean_fits(transform, shape, fitting.recipe.train.place):
            means = _channel_means(examples, shape)
            transform.ClearField("mean_file")
            transform.mean_value[:] = means
            notes.append(f"The net's mean does not fit, so the data's own is used: {means}.")
    for note in dict.fromkeys(notes):
        fitting.say(note)


def _has_mean(transform: TransformationParameter) -> bool:
    return bool(transform.mean_file or transform.mean_value)


def _mean_fits(transform: TransformationParameter, shape: Shape, place: Place) -> bool:
    with suppress(NetrunError):
        mean = read_mean(transform, place)
        fitting = [shape] if transform.mean_file else [(1, 1, 1), (shape[0], 1, 1)]
        return mean is not None and mean.shape in fitting
    return False


def _channel_means(examples: Examples, shape: Shape) -> list[float]:
    means = np.mean(examples.read(examples.sample(64), shape), (0, 2, 3))
    return [round(float(mean), 1) for mean in means]


def _standardize(fitting: Fitting, shape: Shape) -> None:
    """Bring each column to mean 0 and deviation 1, by a layer, which goes wherever the net goes."""
    layers = fitting.data_layers
    fitting.say(f"Each record has {shape[0]:,} numbers.")
    if fitting.weights and STANDARDIZE not in fitting.weights:
        return
    examples, records = part_of(fitting.data, layers[0].data_param.holdout, TRAIN, Place.nowhere())
    step = math.ceil(len(records) * shape[0] / 10**7)
    rows = np.asarray(examples.read(records[::step], shape), float).reshape(-1, shape[0])
    factors = 1 / np.where(np.ptp(rows, axis=0) > 0, rows.std(0), 1)
    blobs = [blob_from_array(factors), blob_from_array(-rows.mean(0) * factors)]
    for layer in layers:
        layer.ClearField("transform_param")
    for spec in fitting.recipe.specs:
        own = auto_layers([spec])
        if old := [layer for layer in spec.layer if layer.name == STANDARDIZE]:
            del old[0].blobs[:]
            old[0].blobs.extend(blobs)
        elif own:
            scale = LayerParameter(
                name=STANDARDIZE,
                type="Scale",
                bottom=own[0].top[:1],
                top=own[0].top[:1],
                param=[{"lr_mult": 0, "decay_mult": 0}] * 2,
                scale_param={"bias_term": True},
                blobs=blobs,
            )
            fitting.recipe.insert_layer(spec, list(spec.layer).index(own[-1]) + 1, scale)
    fitting.say(f"The new layer `{STANDARDIZE}` gives each column mean 0 and deviation 1.")
