"""The Net class, with pycaffe's interface."""

from __future__ import annotations

import logging
import os
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from netrun.blob import Blob, describe_shape
from netrun.errors import NetrunError, did_you_mean
from netrun.formats.diagnostics import Place
from netrun.formats.prototxt import read_prototxt
from netrun.formats.weights import read_weights
from netrun.layers.python import PythonLayer
from netrun.net import batch_statistics, batches
from netrun.net import weights as weight_io
from netrun.net.assembly import Assembly, Hook
from netrun.net.call import Call
from netrun.net.turns import Turn
from netrun.proto import caffe_pb2

log = logging.getLogger("netrun")

PathLike = str | bytes | os.PathLike[str]
"""Scripts that began on Python 2 often encode their paths."""


class IdleHook:
    """A hook that scripts install for what netrun does unasked. No pass stops to call it."""

    def __call__(self, layer: int = 0) -> None:
        pass


class Net:
    """A net built from a prototxt: `Net(file, phase, level=0, stages=None, weights=None)`.

    The older order of arguments, `Net(file, weights, phase)`, works too.
    """

    _has_warned = False

    def __init__(
        self,
        network_file: PathLike,
        phase: Any,
        level: int | None = None,
        stages: Iterable[str] | None = None,
        weights: PathLike | None = None,
    ) -> None:
        if isinstance(phase, str | bytes | os.PathLike):
            if level is None:
                raise NetrunError(
                    f"the net needs a phase, but got only `{os.fsdecode(phase)}`",
                    help="call `Net(file, TEST, weights=weights)`",
                )
            weights, phase, level = phase, level, 0
        if isinstance(level, str | bytes | os.PathLike):
            raise NetrunError(
                f"the third argument is the level, but got `{os.fsdecode(level)}`",
                help="call `Net(file, TEST, weights=weights)`",
            )
        if phase not in caffe_pb2.Phase.values():
            raise NetrunError(f"{phase!r} is not a phase", help="use netrun.TRAIN or netrun.TEST")
        spec, place = read_prototxt(os.fsdecode(network_file), caffe_pb2.NetParameter)
        state = caffe_pb2.NetState(phase=phase, level=level or 0, stage=[*spec.state.stage])
        state.stage.extend([stages] if isinstance(stages, str) else stages or ())
        self._assemble(spec, place, state)
        if weights is not None:
            self.copy_from(weights)

    @classmethod
    def from_message(
        cls, spec: caffe_pb2.NetParameter, state: caffe_pb2.NetState, place: Place | None = None
    ) -> Net:
        """Build a net from a NetParameter. `place` lets errors point into the text it came from."""
        net = cls.__new__(cls)
        net._assemble(spec, place or Place.nowhere(), state)
        return net

    def __repr__(self) -> str:
        phase = caffe_pb2.Phase.Name(self.assembly.state.phase)
        return f"<Net {self.assembly.name!r}, {phase}, {len(self.layers)} layers>"

    def __reduce__(self) -> NoReturn:
        raise NetrunError(
            "a net cannot be copied or pickled",
            help="build another from the prototxt, and give it weights by `save` and `copy_from`",
        )

    @cached_property
    def blobs(self) -> OrderedDict[str, Blob]:
        return OrderedDict(self.assembly.blobs)

    @cached_property
    def layers(self) -> list[Any]:
        """Each has a `type` and `blobs`. For a Python layer, it is the user's own object."""
        layers = (node.layer for node in self.assembly.nodes)
        return [layer.instance if isinstance(layer, PythonLayer) else layer for layer in layers]

    @cached_property
    def layer_dict(self) -> OrderedDict[str, Any]:
        return OrderedDict(zip(self._layer_names, self.layers, strict=True))

    @cached_property
    def params(self) -> OrderedDict[str, list[Blob]]:
        """The params of each layer that has any."""
        layers = (node.layer for node in self.assembly.nodes)
        return OrderedDict((layer.name, layer.blobs) for layer in layers if layer.blobs)

    @cached_property
    def blob_loss_weights(self) -> OrderedDict[str, float]:
        weights = dict(self.assembly.losses())
        return OrderedDict((name, weights.get(blob, 0.0)) for name, blob in self.blobs.items())

    @cached_property
    def top_names(self) -> OrderedDict[str, list[str]]:
        return OrderedDict((node.layer.name, node.top_names[:]) for node in self.assembly.nodes)

    @cached_property
    def bottom_names(self) -> OrderedDict[str, list[str]]:
        layers = (node.layer for node in self.assembly.nodes)
        return OrderedDict((layer.name, list(layer.spec.bottom)) for layer in layers)

    @cached_property
    def inputs(self) -> list[str]:
        """The tops of the Input layers."""
        return list(self.assembly.inputs)

    @cached_property
    def outputs(self) -> list[str]:
        """The blobs that no layer reads, sorted by name."""
        return list(self.assembly.outputs)

    def forward(
        self,
        blobs: Sequence[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **inputs: ArrayLike,
    ) -> dict[str, np.ndarray]:
        """Run the layers from `start` to `end`, after copying in `inputs`, which is all or none.

        Return live arrays of the outputs (or of the tops of `end`) and of `blobs`.
        """
        whole = blobs is None and start is None and end is None
        with self._turn.lock:
            call = self._whole_forward if whole else self._forward_call(blobs, start, end)
            if inputs:
                for blob, array in self._check_arrays(inputs, self.inputs, "input"):
                    blob.data_cell.overwrite()[...] = array
            return call.run()

    def backward(
        self,
        diffs: Sequence[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **output_diffs: ArrayLike,
    ) -> dict[str, np.ndarray]:
        """Run back from layer `start` to layer `end`, after copying in `output_diffs`.

        Return live arrays of the diffs of the inputs (or of the bottoms of `end`) and of `diffs`.
        """
        whole = diffs is None and start is None and end is None
        with self._turn.lock:
            call = self._whole_backward if whole else self._backward_call(diffs, start, end)
            if output_diffs:
                for blob, array in self._check_arrays(output_diffs, self.outputs, "output"):
                    blob.diff_cell.overwrite()[...] = array
            return call.run()

    def forward_all(
        self, blobs: Sequence[str] | None = None, **inputs: ArrayLike
    ) -> dict[str, np.ndarray]:
        """Run `forward` on any number of rows, a batch at a time, and return copies."""
        results = batches.Results(inputs, self._batch_size())
        with self._turn.lock:
            for batch in self._batch(inputs):
                results.add(self.forward(blobs=blobs, **batch))
        return results.joined()

    def forward_backward_all(
        self,
        blobs: Sequence[str] | None = None,
        diffs: Sequence[str] | None = None,
        **arrays: ArrayLike,
    ) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Like `forward_all`, with a `backward` for each batch. Return the data and the diffs.

        `arrays` holds the data of the inputs, the diffs of the outputs, or both.
        """
        all_data, all_diffs = (batches.Results(arrays, self._batch_size()) for _ in range(2))
        with self._turn.lock:
            for batch in self._batch(arrays):
                inputs = {name: batch.pop(name) for name in self.inputs if name in batch}
                data = self.forward(blobs=blobs, **inputs)
                all_diffs.add(self.backward(diffs=diffs, **batch))
                all_data.add(data)
        return all_data.joined(), all_diffs.joined()

    def set_input_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        """Give the net's MemoryData layer the rows that it serves from now on."""
        layer = next((layer for layer in self.layers if layer.type == "MemoryData"), None)
        if layer is None:
            raise NetrunError(
                "`set_input_arrays` needs a net with a MemoryData layer",
                help="fill the tops of an Input layer through `net.blobs[name].data[...]`",
            )
        layer.set_arrays(data, labels)

    def before_forward(self, hook: Hook) -> None:
        """Have `hook(layer number)` called before each layer. Layers are then no longer fused."""
        self._add_hook(self.assembly.forward_hooks.before, hook)

    def after_forward(self, hook: Hook) -> None:
        self._add_hook(self.assembly.forward_hooks.after, hook)

    def before_backward(self, hook: Hook) -> None:
        self._add_hook(self.assembly.backward_hooks.before, hook)

    def after_backward(self, hook: Hook) -> None:
        if not isinstance(hook, IdleHook):
            self._add_hook(self.assembly.backward_hooks.after, hook)

    def reshape(self) -> None:
        """Give every blob the shape that follows from the inputs. `forward` does so by itself."""
        with self._turn.lock:
            for node in self.assembly.nodes:
                node.reshape()

    def clear_param_diffs(self) -> None:
        for param in self.assembly.params:
            param.blob.diff_cell.clear()

    def copy_from(self, path: PathLike, *, skip_mismatched: bool = False) -> None:
        """Load the params of the layers that a caffemodel, binary or HDF5, names.

        With `skip_mismatched`, a layer whose params have other shapes there stays as it is.
        """
        if isinstance(path, Net):
            raise NetrunError("`copy_from` takes a file", help="for a net, call `share_with`")
        name = os.fsdecode(path)
        weight_io.load(self.assembly, read_weights(name), f"`{name}`", skip_mismatched)

    def share_with(self, other: Net) -> None:
        """Use the params of `other`, not copies of them, in the layers of the same name."""
        weight_io.share(self.assembly, other.assembly)

    def save(self, path: PathLike, write_diff: bool = False) -> None:
        """Write a caffemodel."""
        weight_io.save(self.assembly, os.fsdecode(path), write_diff)

    def save_hdf5(self, path: PathLike, write_diff: bool = False) -> None:
        weight_io.save_hdf5(self.assembly, os.fsdecode(path), write_diff)

    def load_hdf5(self, path: PathLike) -> None:
        self.copy_from(path)

    # Private in pycaffe too, yet scripts use them.

    _set_input_arrays = set_input_arrays

    @cached_property
    def _layer_names(self) -> list[str]:
        return [node.layer.name for node in self.assembly.nodes]

    @cached_property
    def _blob_names(self) -> list[str]:
        return list(self.blobs)

    @cached_property
    def _blobs(self) -> list[Blob]:
        return list(self.blobs.values())

    @cached_property
    def _blob_loss_weights(self) -> list[float]:
        return list(self.blob_loss_weights.values())

    @cached_property
    def _inputs(self) -> list[int]:
        return list(map(self._blob_names.index, self.inputs))

    @cached_property
    def _outputs(self) -> list[int]:
        return list(map(self._blob_names.index, self.outputs))

    def _top_ids(self, layer: int) -> list[int]:
        return list(map(self._blob_names.index, self.assembly.nodes[layer].top_names))

    def _bottom_ids(self, layer: int) -> list[int]:
        return list(map(self._blob_names.index, self.assembly.nodes[layer].layer.spec.bottom))

    def _batch(self, arrays: Mapping[str, ArrayLike]) -> Iterator[dict[str, Any]]:
        return batches.split(arrays, self._batch_size())

    def _forward(self, first: int, last: int) -> float:
        """Run the layers of these numbers, and return their share of the loss."""
        self._check_range(first, last)
        with self._turn.lock:
            Call.forward(self.assembly, first, last, {}).run()
            return self.assembly.loss(first, last)

    def _backward(self, last: int, first: int) -> None:
        self._check_range(first, last)
        self._warn_if_nothing_runs_backward()
        with self._turn.lock:
            Call.backward(self.assembly, first, last, {}).run()

    def _assemble(
        self, spec: caffe_pb2.NetParameter, place: Place, state: caffe_pb2.NetState
    ) -> None:
        self.assembly = Assembly(spec, place, state)
        self._turn = Turn()
        batch_statistics.warn_if_unused(self.assembly)

    @cached_property
    def _whole_forward(self) -> Call:
        # Only now, because a script may load or write the statistics after building the net.
        batch_statistics.warn_if_empty(self.assembly)
        return self._forward_call(None, None, None)

    @cached_property
    def _whole_backward(self) -> Call:
        return self._backward_call(None, None, None)

    def _forward_call(
        self, blobs: Sequence[str] | None, start: str | None, end: str | None
    ) -> Call:
        first, last = self._layer_number(start, 0), self._layer_number(end, len(self.layers) - 1)
        wanted = self._named(self.outputs if end is None else self.top_names[end], blobs)
        return Call.forward(self.assembly, first, last, wanted)

    def _backward_call(
        self, diffs: Sequence[str] | None, start: str | None, end: str | None
    ) -> Call:
        last, first = self._layer_number(start, len(self.layers) - 1), self._layer_number(end, 0)
        wanted = self._named(self.inputs if end is None else self.bottom_names[end], diffs)
        self._warn_if_nothing_runs_backward()
        return Call.backward(self.assembly, first, last, wanted)

    def _warn_if_nothing_runs_backward(self) -> None:
        net = self.assembly
        if not self._has_warned and not any(node.runs_backward for node in net.nodes):
            self._has_warned = True
            log.warning(
                "backward() computes nothing, because %s. "
                "Add `force_backward: true` at the top of the prototxt",
                "no param can learn from the loss" if any(net.losses()) else "the net has no loss",
            )

    def _add_hook(self, hooks: list[Hook], hook: Hook) -> None:
        if not callable(hook):
            raise NetrunError(f"{hook!r} is not a function that takes a layer's number")
        hooks.append(hook)
        self.assembly.forget_pipelines()

    def _batch_size(self) -> int:
        name = (self.inputs or self._blob_names)[0]
        if self.blobs[name].shape[:1] in ((), (0,)):
            raise NetrunError(f"`{name}` has no batch size", help="give it a shape with `reshape`")
        return self.blobs[name].shape[0]

    def _check_range(self, first: int, last: int) -> None:
        if first < 0 or not -1 <= last < len(self.layers):
            raise NetrunError(
                f"the net has no layers {first} to {last}, only 0 to {len(self.layers) - 1}"
            )

    def _layer_number(self, name: str | None, default: int) -> int:
        if name is None:
            return default
        if name not in self._layer_names:
            hint = did_you_mean(str(name), self._layer_names)
            raise NetrunError(f"the net has no layer `{name}`", help=hint)
        return self._layer_names.index(name)

    def _named(self, names: list[str], extra: Sequence[str] | None) -> dict[str, Blob]:
        if isinstance(extra, np.ndarray):
            raise NetrunError("got an array with no name", help="pass it as in `data=array`")
        names = [*names, *([extra] if isinstance(extra, str) else extra or ())]
        for name in names:
            if name not in self.blobs:
                hint = did_you_mean(str(name), self.blobs)
                raise NetrunError(f"the net has no blob `{name}`", help=hint)
        return {name: self.blobs[name] for name in names}

    def _check_arrays(
        self, given: Mapping[str, ArrayLike], names: Sequence[str], kind: str
    ) -> list[tuple[Blob, np.ndarray]]:
        if given.keys() != set(names):
            raise NetrunError(
                f"got arrays for {sorted(given)}, but the net's {kind}s are {sorted(names)}",
                help="pass all of them or none",
            )
        pairs = []
        for name, value in given.items():
            blob, array = self.blobs[name], np.asarray(value)
            if array.shape != blob.shape and not _broadcasts(array.shape, blob.shape):
                raise NetrunError(
                    f"the array for `{name}` is {describe_shape(array.shape)}, "
                    f"but the blob is {describe_shape(blob.shape)}",
                    help=f"call `net.blobs[{name!r}].reshape(*array.shape)` first",
                )
            pairs.append((blob, array))
        return pairs


def _broadcasts(given: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether pycaffe takes such an array: the batch size must match, and the rest broadcast."""
    padded = (1,) * (len(given) - len(target)) + target
    sizes = zip(reversed(given), reversed(padded), strict=False)
    return given[:1] == padded[:1] and all(size in (1, wanted) for size, wanted in sizes)
