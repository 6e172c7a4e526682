"""Tells from the layers that make a net's outputs whether they are classes, boxes or maps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from netrun.errors import NetrunError
from netrun.inference.preprocessing import Preprocessing
from netrun.inference.results import Box, Guess, Part, Prediction, as_bytes
from netrun.proto.caffe_pb2 import LayerParameter

_SAME_VALUES = ("Reshape", "Flatten", "Split", "Dropout")


def makers(layers: Sequence[LayerParameter]) -> dict[str, LayerParameter]:
    """Return the layer that computes each blob's values, in the order in which they run."""
    found: dict[str, LayerParameter] = {}
    for layer in layers:
        maker = found.get(layer.bottom[0], layer) if layer.type in _SAME_VALUES else layer
        for name in layer.top:
            found.pop(name, None)
            found[name] = maker
    return found


@dataclass
class Reader:
    """Fills in a prediction from its outputs."""

    makers: dict[str, LayerParameter]
    steps: Preprocessing
    names: Sequence[str]
    top: int
    threshold: float

    def read(self, prediction: Prediction, channels: int, size: tuple[int, int] | None) -> None:
        """`size` is that of the picture as given, which is known wherever there are boxes."""
        outputs = prediction.outputs
        # A net's last output is its main one.
        for rank, (name, array) in enumerate(reversed(outputs.items())):
            maker = self.makers[name]
            is_free = not prediction.classes and prediction.boxes is None
            is_map = array.ndim == 4 and len(array) == 1 and min(array.shape[2:]) > 1
            if is_free and maker.type == "DetectionOutput" and size:
                prediction.boxes = self._boxes(array[0, 0], maker, prediction.seen_part(*size))
            elif is_free and self._is_scores(array, maker, is_only=len(outputs) == 1):
                self._check_names(array.size, maker)
                prediction.classes = self._best(array.ravel())
            elif rank == 0 and is_map and maker.type != "DetectionOutput":
                self._read_map(prediction, name, channels)
            else:
                prediction.values = {name: array} | prediction.values

    def _is_scores(self, array: np.ndarray, maker: LayerParameter, is_only: bool) -> bool:
        is_named = bool(self.names) and is_only and maker.type != "ArgMax"
        return array.squeeze().ndim == 1 and (maker.type == "Softmax" or is_named)

    def _read_map(self, prediction: Prediction, name: str, channels: int) -> None:
        planes, maker = prediction.outputs[name][0], self.makers[name]
        is_named = len(self.names) == len(planes) > 1
        if maker.type == "ArgMax":
            prediction.label_map = planes[0].astype(np.int64).clip(min=0)
        elif maker.type == "Softmax" or is_named:
            self._check_names(len(planes), maker)
            prediction.label_map = planes.argmax(axis=0)
        else:
            prediction.values[name] = prediction.outputs[name]
            if len(planes) in (1, 3):
                is_like_input = maker.type != "Sigmoid" and len(planes) == channels
                levels = self.steps.undo(planes) if is_like_input else 255 * planes
                prediction.picture = as_bytes(levels)
            return
        labels, counts = np.unique(prediction.label_map, return_counts=True)
        prediction.classes = self._best(counts / counts.sum(), labels)

    def _best(self, scores: np.ndarray, labels: np.ndarray | None = None) -> list[Guess]:
        order = np.argsort(-scores, kind="stable")[: self.top]
        best = (order if labels is None else labels[order]).tolist()
        pairs = zip(best, scores[order].tolist(), strict=True)
        return [Guess(label, _name(self.names, label), score) for label, score in pairs]

    def _boxes(self, rows: np.ndarray, maker: LayerParameter, part: Part) -> list[Box]:
        param, names = maker.detection_output_param, list(self.names)
        lacks_one = len(names) == param.num_classes - 1 and param.background_label_id >= 0
        if names and lacks_one and not any("background" in name.lower() for name in names):
            names.insert(param.background_label_id, "background")
        else:
            self._check_names(param.num_classes, maker)
        rows = rows[(rows[:, 1] >= 0) & (rows[:, 2] >= self.threshold)]
        rows = rows[np.argsort(-rows[:, 2], kind="stable")]
        edges = np.tile(part[:2], 2) + np.nan_to_num(rows[:, 3:]).clip(0, 1) * np.tile(part[2:], 2)
        return [
            Box(int(label), _name(names, int(label)), score, *corners)
            for (label, score), corners in zip(rows[:, 1:3].tolist(), edges.tolist(), strict=True)
        ]

    def _check_names(self, count: int, maker: LayerParameter) -> None:
        if len(self.names) not in (0, count):
            raise NetrunError(
                f"there are {len(self.names):,} class names, "
                f"but layer `{maker.name}` scores {count:,} classes",
                help="give one name for each class, in the order of their labels, and no title",
            )


def _name(names: Sequence[str], label: int) -> str:
    return names[label] if label < len(names) else str(label)
