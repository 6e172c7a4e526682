"""Runs a trained model on pictures, tables and arrays."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from netrun.blob import describe_shape
from netrun.data.sources import blaming
from netrun.data.transform import read_mean
from netrun.errors import NetrunError, did_you_mean
from netrun.formats.diagnostics import Place
from netrun.formats.image import decode_image, fit_pixels
from netrun.inference.class_names import read_class_names
from netrun.inference.meaning import Reader, makers
from netrun.inference.model import PathLike, load_model
from netrun.inference.preprocessing import Preprocessing, Size
from netrun.inference.records import Inputs, Record, find_records, read_arrays
from netrun.inference.results import Prediction
from netrun.proto.caffe_pb2 import NetState, TransformationParameter
from netrun.runs import Run


class _Unreadable(NetrunError):
    """The fault lies with one file, and not with the net or the settings."""


class Predictor:
    """A model that is loaded once: a run, by default the latest, or a net with its `weights`.

    Records get the preprocessing of the net's test data, which a deploy net does not state.
    These settings replace its steps:

    - `shape`: the input's. With `keep_size`, its height and width are those of each picture.
    - `resize`: the (height, width) from whose middle the input is cut.
    - `rgb`: whether the net takes red first.
    - `mean`: a number, one for each channel, a mean image, or its .binaryproto or .npy file.
    - `scale`: what multiplies the rest. A number, or one for each channel.

    `classes` are names, or a file of them. A prediction has the `top` classes, or the boxes that
    score `threshold` or more. `blobs` are taken in place of the net's outputs.
    """

    def __init__(
        self,
        model: Run | PathLike | None = None,
        weights: PathLike | None = None,
        *,
        shape: Sequence[int] | None = None,
        keep_size: bool = False,
        resize: Size | None = None,
        rgb: bool = False,
        mean: ArrayLike | PathLike | None = None,
        scale: float | Sequence[float] | None = None,
        classes: Sequence[str] | PathLike | None = None,
        top: int = 5,
        threshold: float = 0.5,
        blobs: Sequence[str] = (),
        stages: Sequence[str] = (),
    ) -> None:
        files, shapes = [weights] if weights else [], [tuple(shape)] if shape else []
        self.model = load_model(model, files, shapes, NetState(stage=stages))
        if not self.model.weights:
            raise NetrunError(f"`{model}` is a net alone", help="give its .caffemodel too")
        self._shape = self.model.use_single_records()
        self._net = self.model.build()
        self.channels = self._shape[0] if self._shape and len(self._shape) == 3 else 0
        """Those of a record that is an image, or else 0."""
        self.preprocessing = self._steps(keep_size, resize, rgb, mean, scale)
        if isinstance(classes, str | os.PathLike):
            classes = read_class_names(Path(classes))
        names = self.model.classes if classes is None else classes
        found = makers(self.model.net.spec.layer)
        self._reader = Reader(found, self.preprocessing, names, top, threshold)
        self._blobs = [blobs] if isinstance(blobs, str) else list(blobs)
        self._outputs = self._blobs or [name for name in found if name in self._net.outputs]

    def __call__(self, inputs: Inputs) -> list[Prediction]:
        return list(self.stream(inputs))

    def stream(
        self, inputs: Inputs, on_unreadable: Callable[[NetrunError], object] | None = None
    ) -> Iterator[Prediction]:
        """Yield a prediction for each record, as soon as it is made.

        A picture that cannot be read is an error, unless `on_unreadable` takes that.
        """
        for record in find_records(inputs, self._shape, self.preprocessing.columns):
            try:
                yield self._predict(record)
            except _Unreadable as error:
                if on_unreadable is None:
                    raise
                on_unreadable(error)

    def _predict(self, record: Record) -> Prediction:
        if isinstance(record.content, dict):
            arrays, size = self._whole_blobs(record.content, record.name), None
        else:
            arrays, size = self._one_record(record.content, record.name)
        for name, array in arrays.items():
            self._net.blobs[name].reshape(*array.shape)
        results = self._net.forward(self._blobs or None, None, None, **arrays)
        outputs = {name: results[name].copy() for name in self._outputs}
        prediction = Prediction(record, self.preprocessing.seen_part, outputs)
        if self._blobs or isinstance(record.content, dict):
            prediction.values = outputs
        else:
            self._reader.read(prediction, self.channels, size)
        return prediction

    def _one_record(
        self, content: Path | np.ndarray, name: str
    ) -> tuple[dict[str, np.ndarray], Size]:
        """Return the net's input, and the size of the record as it was given."""
        steps = self.preprocessing
        if isinstance(content, np.ndarray):
            pixels = original = content
            if len(content) != (self.channels or 1):
                with blaming(f"`{name}`"):
                    pixels = fit_pixels(content, (self.channels, *content.shape[1:]))
        elif self.channels in (1, 3) and not steps.columns:
            pixels, original = self._read_picture(content)
        else:
            inputs = (f"`{x}` ({describe_shape(self._net.blobs[x].shape)})" for x in self._inputs)
            raise NetrunError(
                f"cannot read `{name}`: the net takes {' and '.join(inputs)}, not a picture",
                help="give a .csv file" if steps.columns else "give arrays, in a .npy or .npz file",
            )
        with blaming(f"`{name}`"):
            values = steps.apply(pixels)
        shape = values.shape if self.channels else self._shape or ()
        size = (original.shape[1], original.shape[2])
        return {self._inputs[0]: values.reshape(1, *shape)}, size

    def _read_picture(self, path: Path) -> tuple[np.ndarray, np.ndarray]:
        """Return a picture as the preprocessing takes it, and in the size that results refer to."""
        steps = self.preprocessing
        try:
            data = path.read_bytes()
            pixels = steps.decode(data, self.channels)
            if steps.smooth and any(x.type == "DetectionOutput" for x in self._net.layers):
                return pixels, decode_image(data, "color")
        except OSError as error:
            raise _Unreadable(f"cannot read `{path}`: {error.strerror}") from None
        except NetrunError as error:
            raise _Unreadable(f"cannot read `{path}`: {error.message}", help=error.help) from None
        return pixels, pixels

    def _whole_blobs(self, arrays: dict[str, np.ndarray], name: str) -> dict[str, np.ndarray]:
        if list(arrays) == [""] and len(self._inputs) == 1:
            return {self._inputs[0]: arrays[""]}
        for missing in (x for x in self._inputs if x not in arrays):
            raise NetrunError(
                f"`{name}` has no array for the net's input `{missing}`",
                help=did_you_mean(missing, arrays)
                or f"give a .npz file or a dict with {', '.join(self._inputs)}",
            )
        return {x: arrays[x] for x in self._inputs}

    @property
    def _inputs(self) -> list[str]:
        return self._net.inputs

    def _steps(
        self,
        keep_size: bool,
        resize: Size | None,
        rgb: bool,
        mean: ArrayLike | PathLike | None,
        scale: float | Sequence[float] | None,
    ) -> Preprocessing:
        steps = replace(self.model.preprocessing or Preprocessing(), rgb=rgb)
        if mean is not None:
            steps = replace(steps, mean=_read_mean(mean), lost_mean=None)
        if steps.lost_mean:
            steps.lost_mean.help = "give the file, or a value for each channel, with `--mean`"
            raise steps.lost_mean
        if scale is not None:
            steps = replace(steps, scale=tuple(np.ravel(scale).tolist()))
        for what, values in (("mean", steps.mean), ("scale", steps.scale)):
            if values is not None and len(values) not in (1, self.channels):
                message = f"the {what} has {len(values)} channels, but the net's input has"
                raise NetrunError(f"{message} {self.channels or 1}")
        if keep_size or not self._shape or not self.channels or math.prod(self._shape[1:]) == 1:
            return replace(steps, size=None, crop=None)
        size = (self._shape[1], self._shape[2])
        if steps.mean is not None and steps.mean[0].size > 1:
            resize = resize or (steps.mean.shape[1], steps.mean.shape[2])
        if resize or steps.crop != size:
            steps = replace(steps, size=resize or size, crop=size)
        return steps


def predict(
    inputs: Inputs,
    model: Run | PathLike | None = None,
    weights: PathLike | None = None,
    **settings: Any,
) -> list[Prediction]:
    """Return a prediction for each record of `inputs`. The other arguments are `Predictor`'s.

    An input is a picture's file, a folder of them, a .csv, .npy or .npz file, an array, an image of
    Pillow's, a dict of whole input blobs, or a list of these. Pictures in arrays are RGB if their
    channels come last, as in Pillow, and BGR if they come first, as in Caffe.
    """
    return Predictor(model, weights, **settings)(inputs)


def _read_mean(mean: ArrayLike | PathLike) -> np.ndarray | None:
    if isinstance(mean, str | os.PathLike):
        path = Path(os.fsdecode(mean))
        if path.suffix.lower() != ".npy":
            return read_mean(TransformationParameter(mean_file=str(path)), Place.nowhere())
        mean = read_arrays(path)  # type: ignore[assignment]
    values = np.asarray(mean, np.float32)
    return values.reshape(-1, 1, 1) if values.ndim < 2 else values.reshape(-1, *values.shape[-2:])
