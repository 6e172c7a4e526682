"""Layers that users write in Python, against pycaffe's `Layer`."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from netrun.blob import Blob, BlobVec
from netrun.errors import did_you_mean
from netrun.formats.diagnostics import Place
from netrun.formats.weights import array_from_blob
from netrun.layers.base import MANY, HostLayer
from netrun.layers.registry import register_layer
from netrun.proto import caffe_pb2


class Layer:
    """The base of a user's layer, which defines `setup`, `reshape`, `forward` and `backward`.

    `param_str` and `phase` are set before `setup`, where `self.blobs.add_blob(*shape)` adds a
    param. Every other attribute name is the user's.
    """

    type = "Python"
    blobs: BlobVec
    param_str: str
    phase: int
    _netrun_params: BlobVec

    def __new__(cls, *args: Any, **kwargs: Any) -> Layer:
        # Here, because a subclass's `__init__` may never call the one below.
        self = super().__new__(cls)
        params = BlobVec()
        vars(self).update(blobs=params, _netrun_params=params)
        return self

    def __init__(self, param: caffe_pb2.LayerParameter | None = None) -> None:
        pass

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Called once, when the net is built."""

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Give the tops their shapes. Called after `setup` and before each `forward`."""


@register_layer("Python", tops=(0, MANY))
class PythonLayer(HostLayer):
    """Runs the subclass of `Layer` that `python_param` names, from a module that it imports."""

    instance: Any = None

    def __init__(self, spec: caffe_pb2.LayerParameter, place: Place) -> None:
        super().__init__(spec, place)
        make = self._find_class()
        if not inspect.isclass(make) or issubclass(make, Layer):
            self.instance = make(spec) if _takes_argument(make) else make()
        if not isinstance(self.instance, Layer):
            raise self._class_error("is not a subclass of `caffe.Layer`")
        self.blobs = params = self.instance._netrun_params
        for array in map(array_from_blob, spec.blobs):
            params.add_blob(*array.shape)
            params[-1].data[...] = array

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.instance.param_str = self.spec.python_param.param_str
        self.instance.phase = self.spec.phase
        self.instance.setup(list(bottom), list(top))

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.instance.reshape(list(bottom), list(top))

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        if not hasattr(self.instance, "forward"):
            raise self._class_error("has no method `forward(self, bottom, top)`")
        self.instance.forward(list(bottom), list(top))

    def backward(
        self, top: Sequence[Blob], propagate_down: Sequence[bool], bottom: Sequence[Blob]
    ) -> None:
        if hasattr(self.instance, "backward"):
            self.instance.backward(list(top), list(propagate_down), list(bottom))
        elif any(propagate_down) or self.blobs:
            raise self._class_error("has no method `backward(self, top, propagate_down, bottom)`")

    def _find_class(self) -> Callable[..., object]:
        param = self.spec.python_param
        for name in ("module", "layer"):
            if not getattr(param, name):
                raise self.error(f"needs a `{name}` in its `python_param`", "python_param", name)
        module = _import(param.module)
        if module is None:
            raise self.error(
                f"cannot find the Python module `{param.module}`",
                "python_param",
                "module",
                help="name it as `import` would, without `.py`, and put its folder on PYTHONPATH",
            )
        found: object = getattr(module, param.layer, None)
        if not callable(found):
            hint = did_you_mean(param.layer, dir(module))
            raise self._class_error(f"is no class of the module `{param.module}`", hint)
        return found

    def _class_error(self, problem: str, help: str | None = None) -> Exception:
        message = f"uses `{self.spec.python_param.layer}`, which {problem}"
        return self.error(message, "python_param", "layer", help=help)


def _import(name: str) -> object | None:
    """Return a module, or None if there is none. What goes wrong inside it is raised as it is."""
    if not all(name.split(".")):
        return None
    # The script may have written the module a moment ago.
    importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise


def _takes_argument(make: Callable[..., object]) -> bool:
    # A class's own signature would be that of `Layer.__new__`.
    is_class = inspect.isclass(make)
    signature = inspect.signature(make.__init__ if is_class else make)
    return len(signature.parameters) > is_class
