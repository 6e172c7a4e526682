"""Layers that scripts write for OpenCV, with `getMemoryShapes` and `forward`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf.message import Message

from netrun.blob import Blob
from netrun.layers.base import MANY, HostLayer
from netrun.layers.registry import register_layer
from netrun.proto.caffe_pb2 import LayerParameter

_classes: dict[str, list[Any]] = {}


def registerLayer(type: str, layer_class: Any) -> None:
    """Let `layer_class` stand for a type, in the nets that `netrun.dnn` reads from now on."""
    _classes.setdefault(type, []).append(layer_class)


def unregisterLayer(type: str) -> None:
    """Undo the latest `registerLayer` of this type."""
    del _classes.get(type, [])[-1:]


def make_custom(spec: LayerParameter, blobs: Sequence[np.ndarray]) -> Any:
    """Return an instance of the class that a script has registered for this layer, if any."""
    # OpenCV knows a Python layer by the name of its class.
    classes = _classes.get(spec.python_param.layer if spec.type == "Python" else spec.type)
    return classes[-1](_settings(spec), tuple(blobs)) if classes else None


def _settings(message: Message) -> dict[str, Any]:
    """Return the fields of all the layer's blocks in one dict."""
    found: dict[str, Any] = {}
    for field, value in message.ListFields():
        if field.message_type and field.name.endswith("_param"):
            found |= _settings(value)
        elif not field.message_type and not isinstance(message, LayerParameter):
            values: list[Any] = [value] if np.isscalar(value) else list(value)
            if field.enum_type:
                values = [field.enum_type.values_by_number[x].name for x in values]
            found[field.name] = values[0] if len(values) == 1 else tuple(values)
    return found


def as_layer(spec: LayerParameter, instance: Any) -> LayerParameter:
    """Return a layer that runs `instance`. It is good until the next call for the same name."""

    class Custom(HostLayer):
        def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
            shapes = instance.getMemoryShapes([tuple(blob.shape) for blob in bottom])
            for blob, shape in zip(top, self._one_each(shapes, top), strict=True):
                blob.reshape(*shape)

        def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
            arrays = instance.forward([blob.data.copy() for blob in bottom])
            for blob, array in zip(top, self._one_each(arrays, top), strict=True):
                blob.data[...] = np.reshape(array, blob.data.shape)

        def _one_each(self, results: Sequence[Any], top: Sequence[Blob]) -> Sequence[Any]:
            if len(results) != len(top):
                raise self.error(f"has {len(top)} tops, but its class gave {len(results)}")
            return results

    kind = f"OpenCV:{spec.name}"
    register_layer(kind, tops=(1, MANY))(Custom)
    return LayerParameter(name=spec.name, type=kind, bottom=spec.bottom, top=spec.top)
