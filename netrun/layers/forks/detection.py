"""The last step of SSD detectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from netrun.blob import Blob
from netrun.layers.base import HostLayer, contents
from netrun.layers.forks.boxes import Detection
from netrun.layers.registry import register_layer
from netrun.proto.caffe_pb2 import PriorBoxParameter

BLOCK = "detection_output_param"


@register_layer("DetectionOutput", bottoms=(3, 4))
class DetectionOutput(HostLayer):
    """Turns offsets, class scores and PriorBox's priors into boxes. It has no gradient.

    The top is (1, 1, K, 7), with rows of image, label, score, x1, y1, x2 and y2, ordered by image,
    by label and then best first. If nothing is found, each image has one row, which is -1 but for
    the image's number. A fourth bottom, which the SSD fork would draw on, is not read.
    """

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.refuse_in_place(bottom, top)
        self.settings = self._read_settings()
        top[0].reshape(1, 1, 1, 7)

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        shape, settings = bottom[2].shape, self.settings
        if len(shape) < 3 or not shape[0] or shape[1] != 2 or math.prod(shape[2:]) % 4:
            raise self.bad_bottom(
                2, shape, "priors of shape 1 x 2 x (4 * boxes) as its third bottom"
            )
        images, priors = math.prod(bottom[0].shape[:1]), math.prod(shape[2:]) // 4
        self._shapes = [
            (images, priors, 1 if settings.share_location else settings.classes, 4),
            (images, priors, settings.classes),
            (shape[0], 2, priors, 4),
        ]
        for number, what in enumerate(("offsets", "scores")):
            given, each = bottom[number].shape, math.prod(self._shapes[number][2:])
            if given[:1] != (images,) or math.prod(given[1:]) != priors * each:
                needs = f"{each} {what} for each of {priors} priors, in each of {images} images"
                help = "check `num_classes`, and that the bottoms are offsets, scores and priors"
                raise self.bad_bottom(number, given, needs, help)

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        offsets, scores, priors = (
            contents(blob.data_cell).reshape(shape)
            for blob, shape in zip(bottom, self._shapes, strict=False)
        )
        # An untrained net's boxes may be infinite or empty, and then overlap nothing.
        with np.errstate(all="ignore"):
            found = [
                self.settings.detect(offsets[n], scores[n], priors[0]) for n in range(len(scores))
            ]
        counts = list(map(len, found))
        numbers = np.repeat(np.arange(len(found)), counts if any(counts) else 1)
        top[0].reshape(1, 1, len(numbers), 7)
        rows = top[0].data_cell.overwrite()[0, 0]
        rows[:, 0] = numbers
        rows[:, 1:] = np.concatenate(found) if any(counts) else -1

    def _read_settings(self) -> Detection:
        param = self.spec.detection_output_param
        nms, classes = param.nms_param, self.positive(BLOCK, "num_classes")
        if not nms.nms_threshold >= 0:
            raise self.error("has a negative `nms_threshold`", BLOCK, "nms_param", "nms_threshold")
        if not 0 < nms.eta <= 1:
            raise self.error("needs an `eta` above 0 and up to 1", BLOCK, "nms_param", "eta")
        code_type: Any = PriorBoxParameter.CodeType.Name(param.code_type)
        has_threshold = param.HasField("confidence_threshold")
        return Detection(
            classes=classes,
            background=label if 0 <= (label := param.background_label_id) < classes else None,
            share_location=param.share_location,
            code_type=code_type,
            use_variances=not param.variance_encoded_in_target,
            clip=param.clip,
            confidence_threshold=param.confidence_threshold if has_threshold else -math.inf,
            nms_threshold=nms.nms_threshold,
            eta=nms.eta,
            top_k=nms.top_k if nms.HasField("top_k") and nms.top_k >= 0 else None,
            keep_top_k=param.keep_top_k if param.keep_top_k >= 0 else None,
        )
