"""Nets written in Python: `layers` makes tops, a `NetSpec` names them, `to_proto` collects them."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from netrun.errors import NetrunError, did_you_mean
from netrun.formats import registered
from netrun.layers.registry import layer_types
from netrun.proto import caffe_pb2


class UnknownName(NetrunError, AttributeError):
    """pycaffe raises an AttributeError here, and `hasattr` relies on one."""


class Top:
    """Output number `n` of the layer `fn`."""

    def __init__(self, fn: Function, n: int) -> None:
        self.fn, self.n = fn, n

    def to_proto(self) -> caffe_pb2.NetParameter:
        return to_proto(self)


class Function:
    """A layer: its type, the tops that it reads and its settings."""

    def __init__(self, type_name: str, inputs: Sequence[Top], params: dict[str, Any]) -> None:
        for number, given in enumerate(inputs):
            if not isinstance(given, Top):
                raise TypeError(f"{type_name} input {number} is not a Top (type is {type(given)})")
        self.type_name, self.inputs, self.params = type_name, inputs, params
        self.ntop: int = params.pop("ntop", 1)
        self.in_place: bool = params.pop("in_place", False)
        self.tops = tuple(Top(self, n) for n in range(self.ntop))


class NetSpec:
    """Names layers and their tops: `n.conv1 = L.Convolution(n.data, ...)`, or `n["conv1"]`."""

    tops: OrderedDict[str, Any]

    def __init__(self) -> None:
        vars(self)["tops"] = OrderedDict()

    def __getattr__(self, name: str) -> Any:
        # `copy` and `pickle` ask for attributes before there are any.
        tops = vars(self).get("tops", {})
        if name not in tops:
            raise UnknownName(f"the net has no top `{name}`", help=did_you_mean(name, tops))
        return tops[name]

    def __setattr__(self, name: str, top: Any) -> None:
        self.tops[name] = top

    def __getitem__(self, name: str) -> Any:
        return self.tops[name]

    def __setitem__(self, name: str, top: Any) -> None:
        self.tops[name] = top

    def __contains__(self, name: str) -> bool:
        return name in self.tops

    def to_proto(self) -> caffe_pb2.NetParameter:
        """Return the net of all layers that the named tops need. Its `str()` is a prototxt."""
        for name, top in self.tops.items():
            if not isinstance(top, Top | Function):
                raise NetrunError(
                    f"`{name}` of the NetSpec is a {type(top).__name__}, not a top",
                    help="give each top of a layer its own name: `n.a, n.b = L.Slice(x, ntop=2)`",
                )
        return _Writer({top: name for name, top in self.tops.items()}).net(self.tops.values())


class Layers:
    """`layers.Convolution(bottom, kernel_size=3)` gives the top of such a layer, for any type."""

    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        if type_name.startswith("_"):
            raise AttributeError(type_name)

        def layer(*bottoms: Top, **settings: Any) -> Any:
            fn = Function(type_name, bottoms, settings)
            return fn.tops[0] if fn.ntop == 1 else fn.tops or fn

        return layer


class Parameters:
    """`params.Pooling.MAX` is the constant MAX of the message PoolingParameter."""

    def __getattr__(self, name: str) -> Any:
        messages = caffe_pb2.DESCRIPTOR.message_types_by_name
        if f"{name}Parameter" not in messages:
            hint = did_you_mean(name, (known.removesuffix("Parameter") for known in messages))
            raise UnknownName(f"the schema has no `{name}Parameter`", help=hint)
        return getattr(caffe_pb2, f"{name}Parameter")


layers = Layers()
params = Parameters()


def capitalised_layer(type_name: str) -> Callable[..., Any]:
    """Look in `layers` on behalf of a package, whose missing submodules must stay missing."""
    if not type_name[:1].isupper():
        raise AttributeError(f"`{type_name}` is neither a module nor named like a layer type")
    return layers.__getattr__(type_name)


def to_proto(*tops: Top | Function) -> caffe_pb2.NetParameter:
    """Return the net of all layers that these tops need, named `<Type><count>`."""
    return _Writer({}).net(tops)


@cache
def param_name_dict() -> dict[str, str]:
    """Map each type to the stem of its block of settings: "InnerProduct" to "inner_product"."""
    fields: Iterable[Any] = caffe_pb2.LayerParameter.DESCRIPTOR.fields
    # Where two blocks have one message type, the older block comes last and so wins.
    return {
        field.message_type.name.removesuffix("Parameter"): field.name.removesuffix("_param")
        for field in sorted(fields, key=lambda field: -field.number)
        if field.name.endswith("_param") and field.message_type is not None
    }


def assign_proto(proto: Any, name: str, val: Any) -> None:
    """Set a field. A dict fills a message, and a list or a single value a repeated field."""
    fields = proto.DESCRIPTOR.fields_by_name
    if name not in fields:
        message = f"{proto.DESCRIPTOR.name} has no field `{name}`"
        raise UnknownName(message, help=did_you_mean(name, fields))
    target = getattr(proto, name)
    if isinstance(val, np.ndarray | np.generic):
        val = val.tolist()
    try:
        if hasattr(target, "extend"):
            for item in val if isinstance(val, list | tuple | range) else [val]:
                if isinstance(item, Mapping):
                    _assign_all(target.add(), item)
                else:
                    target.append(item)
        elif isinstance(val, Mapping) and fields[name].message_type:
            _assign_all(target, val)
        else:
            # protobuf used to take a bool for a number, and still takes a number for a bool.
            setattr(proto, name, int(val) if isinstance(val, bool) else val)
    except NetrunError:
        raise
    except (AttributeError, TypeError, ValueError) as error:
        raise NetrunError(
            f"{proto.DESCRIPTOR.name} cannot take `{name}={val!r}`: {error}"
        ) from None


def _assign_all(proto: Any, settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        assign_proto(proto, name, value)


class _Writer:
    """Writes layers so that each comes after those that it reads."""

    def __init__(self, names: dict[Top | Function, str]) -> None:
        self._names = names
        self._counts: Counter[str] = Counter()
        self._layers: dict[Function, caffe_pb2.LayerParameter] = {}

    def net(self, tops: Iterable[Top | Function]) -> caffe_pb2.NetParameter:
        # A stack of our own: a net may be deeper than Python's limit on recursion.
        pending = [top.fn if isinstance(top, Top) else top for top in tops][::-1]
        while pending:
            fn = pending[-1]
            if missing := [top.fn for top in fn.inputs if top.fn not in self._layers]:
                pending += reversed(missing)
            elif pending.pop() not in self._layers:
                self._layers[fn] = self._layer(fn)
        return caffe_pb2.NetParameter(layer=self._layers.values())

    def _layer(self, fn: Function) -> caffe_pb2.LayerParameter:
        bottoms = [self._layers[top.fn].top[top.n] for top in fn.inputs]
        tops = bottoms if fn.in_place else [self._name(top, fn) for top in fn.tops]
        name = self._name(fn.tops[0] if fn.tops else fn, fn)
        layer = caffe_pb2.LayerParameter(name=name, type=fn.type_name, bottom=bottoms, top=tops)
        try:
            _assign_settings(layer, fn.params)
        except NetrunError as error:
            raise type(error)(f"in layer `{name}`, {error.message}", help=error.help) from None
        return layer

    def _name(self, thing: Top | Function, fn: Function) -> str:
        if thing not in self._names:
            self._counts[fn.type_name] += 1
            self._names[thing] = f"{fn.type_name}{self._counts[fn.type_name]}"
        return self._names[thing]


def _assign_settings(layer: caffe_pb2.LayerParameter, settings: Mapping[str, Any]) -> None:
    blocks = {name: registered.new_block(name) for name in registered.BLOCKS}
    if stem := param_name_dict().get(layer.type):
        own = getattr(layer, f"{stem}_param")
    else:
        own = blocks.get(getattr(layer_types().get(layer.type), "own_block", ""))
    for setting, value in settings.items():
        if setting in blocks and isinstance(value, Mapping):
            _assign_all(blocks[setting], value)
        else:
            assign_proto(_owner(layer, own, setting), setting, value)
    for name, block in blocks.items():
        if block.ListFields():
            registered.stow(layer, name, block)


def _owner(layer: caffe_pb2.LayerParameter, own_block: Any, setting: str) -> Any:
    """Return the message that has this field: the type's own block, or else the layer."""
    messages = [layer] if own_block is None else [own_block, layer]
    owners = {name: m for m in reversed(messages) for name in m.DESCRIPTOR.fields_by_name}
    if setting not in owners:
        advice = None if own_block else "put it in its block, as in `convolution_param=dict(...)`"
        raise UnknownName(
            f"type `{layer.type}` has no setting `{setting}`",
            help=did_you_mean(setting, owners) or advice,
        )
    return owners[setting]
