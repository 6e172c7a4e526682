"""`cv2.dnn.Net`: layers are numbered from 1, and outputs are asked for by their layers' names."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import overload

import numpy as np
from numpy.typing import ArrayLike

import netrun.net
from netrun import devices
from netrun.dnn.blobs import normalize
from netrun.dnn.custom import as_layer, make_custom
from netrun.errors import NetrunError, did_you_mean
from netrun.formats.stored import StoredBlob, Weights
from netrun.inference import deploy
from netrun.inference.deploy import Placed
from netrun.logs import log
from netrun.net import weights as weight_io
from netrun.proto.caffe_pb2 import LayerParameter
from netrun.solver.recipe import NetRecipe

_CUDA_TARGETS = (6, 7)


class Layer:
    """What `Net.getLayer` returns. Assigning to `blobs` changes the net's weights."""

    def __init__(self, net: Net, name: str, spec: LayerParameter) -> None:
        self._net, self._key, self.name, self.type = net, spec.name, name, spec.type

    @property
    def blobs(self) -> tuple[np.ndarray, ...]:
        return tuple(blob.array for blob in self._net._weights.get(self._key, ()) if blob)

    @blobs.setter
    def blobs(self, arrays: Sequence[ArrayLike]) -> None:
        self._net._weights[self._key] = [StoredBlob(np.array(x, np.float32)) for x in arrays]
        self._net._assigned.add(self._key)
        self._net._parts.clear()


class Net:
    """A net from `readNetFromCaffe`. Each `forward` runs only what its outputs depend on."""

    def __init__(self, net: NetRecipe, inputs: Sequence[str], weights: Weights) -> None:
        layers = deploy.without_training(deploy.active_layers(net))
        sources = deploy.data_layers(layers)
        tops = (name for source in sources for name in source.spec.top)
        self._inputs: dict[str, np.ndarray | None] = dict.fromkeys([*inputs, *tops])
        self._layers = [layer for layer in layers if layer not in sources]
        if not (self._inputs and any(layer.spec.top for layer in self._layers)):
            raise net.place.error("the net needs an input, and a layer that reads it")
        self._names = ["_input", *_opencv_names(self._layers)]
        self._numbers = {layer.spec.name: n for n, layer in enumerate(self._layers, 1)}
        self._numbers |= {name: n for n, name in enumerate(self._names)}
        _name_apart(self._layers, set(self._inputs))
        self._last = max(n for n, layer in enumerate(self._layers, 1) if layer.spec.top)
        self._weights, self._assigned = weights, set[str]()
        self._custom = [
            make_custom(spec, Layer(self, spec.name, spec).blobs) for spec, _ in self._layers
        ]
        self._parts: dict[tuple[int, ...], netrun.net.Net] = {}
        self._nanoseconds = 0

    def setInput(
        self,
        blob: ArrayLike,
        name: str = "",
        scalefactor: float = 1.0,
        mean: ArrayLike | None = None,
    ) -> None:
        """Give an input, by default the first, its values and so its shape."""
        name = name or next(iter(self._inputs))
        if name not in self._inputs:
            inputs = ", ".join(f"`{known}`" for known in self._inputs)
            raise NetrunError(f"the net has no input `{name}`", help=f"it has {inputs}")
        self._inputs[name] = values = np.array(blob, np.float32, order="C")
        normalize(values, scalefactor, mean)

    @overload
    def forward(self, outputName: str = "") -> np.ndarray: ...

    @overload
    def forward(
        self, outputName: Sequence[str] = ..., *, outBlobNames: Sequence[str] | None = None
    ) -> tuple[np.ndarray, ...]: ...

    def forward(
        self, outputName: str | Sequence[str] = "", *, outBlobNames: Sequence[str] | None = None
    ) -> np.ndarray | tuple[np.ndarray, ...]:
        """Return the first top of a layer, by default the last, or a tuple for a list of layers."""
        names = outputName if outBlobNames is None else outBlobNames
        if isinstance(names, str):
            return self.forwardAndRetrieve([names])[0][0]
        return tuple(tops[0] for tops in self.forwardAndRetrieve(list(names) or [""]))

    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[tuple[np.ndarray, ...], ...]:
        """Return all the tops of each of these layers."""
        numbers = tuple(self._number(name) if name else self._last for name in outBlobNames)
        if numbers not in self._parts:
            self._parts[numbers] = self._build(numbers)
        start, part = time.perf_counter_ns(), self._parts[numbers]
        inputs = {name: self._input(name) for name in part.inputs}
        for name, values in inputs.items():
            part.blobs[name].reshape(*values.shape)
        part.forward(None, None, None, **inputs)
        batch = len(next(iter(inputs.values()), ()))
        specs = (self._layers[number - 1].spec for number in numbers)
        results = tuple(
            tuple(_as_opencv(spec, part.blobs[top].data, batch) for top in spec.top)
            for spec in specs
        )
        self._nanoseconds = time.perf_counter_ns() - start
        return results

    def empty(self) -> bool:
        return not self._layers

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(self._names[1:])

    def getLayerTypes(self) -> tuple[str, ...]:
        return tuple(sorted({"__NetInputLayer__", *(layer.spec.type for layer in self._layers)}))

    def getLayersCount(self, layerType: str) -> int:
        return sum(layer.spec.type == layerType for layer in self._layers)

    def getLayerId(self, layer: str) -> int:
        return self._numbers.get(layer, -1)

    def getLayer(self, layerId: int | str) -> Layer:
        if layerId in (0, "_input"):
            return Layer(self, "_input", LayerParameter())
        number = self._number(layerId)
        return Layer(self, self._names[number], self._layers[number - 1].spec)

    def getUnconnectedOutLayers(self) -> np.ndarray:
        """Return the numbers of the layers whose tops no other reads."""
        read = {name for layer in self._layers for name in layer.spec.bottom}
        tops = enumerate((layer.spec.top for layer in self._layers), 1)
        return np.array([n for n, names in tops if names and read.isdisjoint(names)], np.int32)

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return tuple(self._names[n] for n in self.getUnconnectedOutLayers())

    def getParam(self, layer: int | str, numParam: int = 0) -> np.ndarray:
        if not 0 <= numParam < len(blobs := self.getLayer(layer).blobs):
            raise NetrunError(f"layer `{layer}` has {len(blobs)} params, and no number {numParam}")
        return blobs[numParam]

    def setParam(self, layer: int | str, numParam: int, blob: ArrayLike) -> None:
        self.getParam(layer, numParam)
        owner = self.getLayer(layer)
        owner.blobs = [blob if n == numParam else old for n, old in enumerate(owner.blobs)]

    def getPerfProfile(self) -> tuple[int, np.ndarray]:
        """Return the last pass's nanoseconds. Layers are fused, so each one's own time is 0."""
        return self._nanoseconds, np.zeros(len(self._layers))

    def setPreferableTarget(self, targetId: int) -> None:
        """A net runs on the device that `netrun.set_mode_gpu` or `set_mode_cpu` has chosen."""
        if targetId in _CUDA_TARGETS and devices.chosen_gpu() is None:
            log.warning("The net stays on the CPU. For a GPU, call `netrun.set_mode_gpu()` first.")

    def setPreferableBackend(self, backendId: int) -> None:
        """This has no effect."""

    def enableFusion(self, fusion: bool) -> None:
        """This has no effect: every layer's top can be asked for anyway."""

    def enableWinograd(self, useWinograd: bool) -> None:
        """This has no effect."""

    def _number(self, layer: int | str) -> int:
        number = self._numbers.get(layer, 0) if isinstance(layer, str) else int(layer)
        if not 0 < number <= len(self._layers):
            makers = (x.spec.name for x in self._layers if layer in x.spec.top)
            help = next((f"that is a top of layer `{name}`" for name in makers), None)
            help = help or did_you_mean(str(layer), self._numbers)
            raise NetrunError(f"the net has no layer `{layer}`", help=help)
        return number

    def _input(self, name: str) -> np.ndarray:
        if (values := self._inputs[name]) is None:
            raise NetrunError(f"the input `{name}` is not set", help="call `setInput` first")
        return values

    def _build(self, numbers: Sequence[int]) -> netrun.net.Net:
        """Return a net of these layers and all that they depend on."""
        needed: set[str] = set()
        kept, weights = [], dict(self._weights)
        for number, layer in reversed(list(enumerate(self._layers, 1))):
            if number in numbers and not layer.spec.top:
                raise NetrunError(f"layer `{layer.spec.name}` has no top")
            if number in numbers or needed.intersection(layer.spec.top):
                needed.update(layer.spec.bottom)
                if (custom := self._custom[number - 1]) is not None:
                    layer = Placed(as_layer(layer.spec, custom), layer.place)
                    weights.pop(layer.spec.name, None)
                kept.append(layer)
        source = LayerParameter(name="_input", type="Input")
        for name in filter(needed.__contains__, self._inputs):
            source.top.append(name)
            source.input_param.shape.add(dim=self._input(name).shape)
        sources = [Placed(source, kept[-1].place)] if source.top else []
        net = deploy.as_net([*sources, *reversed(kept)]).build()
        for name in self._assigned.intersection(net.params):
            # OpenCV's matrices have at least two axes, so scripts give a vector as a row.
            weights[name] = given = list(weights[name])
            for n, (blob, param) in enumerate(zip(given, net.params[name], strict=False)):
                if blob and blob.array.size == param.count:
                    given[n] = StoredBlob(blob.array.reshape(param.shape))
        weight_io.load(net.assembly, weights, "the caffemodel")
        return net


def _opencv_names(layers: Sequence[Placed]) -> Iterator[str]:
    """OpenCV calls a Convolution by its top, and numbers other layers that share a name."""
    earlier: Counter[str] = Counter()
    for spec, _ in layers:
        name = f"{spec.name}_{earlier[spec.name]}" if earlier[spec.name] else spec.name
        earlier[spec.name] += 1
        yield spec.top[0] if spec.type == "Convolution" and spec.top else name


def _name_apart(layers: Sequence[Placed], taken: set[str]) -> None:
    """Rename the tops of layers that work in place, so that every layer's can be read."""
    latest: dict[str, str] = {}
    for spec, _ in layers:
        spec.bottom[:] = [latest.get(name, name) for name in spec.bottom]
        for number, name in enumerate(spec.top):
            while spec.top[number] in taken:
                spec.top[number] += "'"
            latest[name] = spec.top[number]
            taken.add(latest[name])


def _as_opencv(layer: LayerParameter, top: np.ndarray, batch: int) -> np.ndarray:
    """Return a copy with at least two axes. Detections are filled up with rows of zeros."""
    if layer.type != "DetectionOutput":
        return top.copy() if top.ndim > 1 else top.reshape(-1, 1).copy()
    found = top[0, 0, top[0, 0, :, 1] >= 0]
    count = max(batch * layer.detection_output_param.keep_top_k, len(found), 1)
    padded = np.zeros((1, 1, count, 7), np.float32)
    padded[0, 0, : len(found)] = found
    return padded
