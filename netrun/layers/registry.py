"""Layer types by name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from netrun.errors import did_you_mean
from netrun.formats import registered
from netrun.formats.diagnostics import Place
from netrun.formats.unknown import Unknown, advice, listing
from netrun.layers.base import MANY, BaseLayer
from netrun.layers.compiled import CompiledLayer
from netrun.proto import caffe_pb2

Definition = TypeVar("Definition", bound=Callable[..., Any])

_TYPES: dict[str, type[BaseLayer]] = {}


def register_layer(
    name: str,
    *,
    bottoms: tuple[int, int] | None = None,
    tops: tuple[int, int] | None = None,
    loss: bool = False,
    param: tuple[str, type] | None = None,
) -> Callable[[Definition], Definition]:
    """Register a layer class, or a function that serves as a `CompiledLayer`'s `forward`.

        @register_layer("Square")
        def square(layer, x):
            return x * x

    `bottoms` and `tops` are the fewest and the most allowed. They default to what the signature of
    a compiled layer's `forward` takes, and to one top. Registering a name again replaces the type.

    `param` gives the type a block of settings, as its name in a prototxt and a dataclass of its
    fields. The layer finds an instance of that class in `layer.param`.
    """
    if param is not None:
        registered.register_block(*param)

    def register(definition: Definition) -> Definition:
        members: dict[str, object] = {
            "__doc__": definition.__doc__,
            "__module__": definition.__module__,
        }
        base: Any = definition
        if not inspect.isclass(definition):
            base, members["forward"] = CompiledLayer, definition
        if bottoms is not None:
            members["bottom_count"] = bottoms
        elif issubclass(base, CompiledLayer) and base.bottom_count == BaseLayer.bottom_count:
            members["bottom_count"] = _bottom_count(members.get("forward") or base.forward)
        if tops is not None:
            members["top_count"] = tops
        if loss:
            members["is_loss"] = True
        if param is not None:
            members["own_block"] = param[0]
        _TYPES[name] = type(name, (base,), members)
        registered.LAYER_TYPES.add(name)
        return definition

    return register


def layer_type_list() -> list[str]:
    """Return the names of all registered layer types."""
    return sorted(_TYPES)


def layer_types() -> dict[str, type[BaseLayer]]:
    """Return the class of each registered layer type, by name."""
    return dict(_TYPES)


def refuse_unknown_types(layers: Iterable[tuple[caffe_pb2.LayerParameter, Place]]) -> None:
    """List the layers' unknown types in one error, if there are several."""
    unknown = [
        Unknown("layer type", kind, "", place.at("type").span, partial(did_you_mean, kind, _TYPES))
        for spec, place in layers
        if (kind := spec.type) and kind not in _TYPES
    ]
    if error := listing(unknown):
        raise error


def layer_class(spec: caffe_pb2.LayerParameter, place: Place) -> type[BaseLayer]:
    if not spec.type:
        raise place.error(f"layer `{spec.name}` has no `type`")
    if spec.type not in _TYPES:
        raise place.at("type").error(
            f"layer `{spec.name}` has the unknown type `{spec.type}`",
            label="no such layer type is registered",
            help=advice(spec.type, partial(did_you_mean, spec.type, _TYPES)),
        )
    for number, block in enumerate(spec.registered_block):
        if block.name not in registered.BLOCKS:
            raise place.at("registered_block", number).error(
                f"layer `{spec.name}` has the unknown block `{block.name}`",
                help="import the code that registers it before the net is built",
            )
    return _TYPES[spec.type]


def check_counts(spec: caffe_pb2.LayerParameter, place: Place, kind: type[BaseLayer]) -> None:
    """Refuse a layer that has more or fewer bottoms, tops or settings for them than it can use."""
    tops = max(len(spec.top), kind.is_loss)
    for field, count, (fewest, most) in (
        ("bottom", len(spec.bottom), kind.bottom_count),
        ("top", tops, kind.top_count),
    ):
        if not fewest <= count <= most:
            allowed = {fewest: f"{fewest}", MANY: f"at least {fewest}"}.get(most)
            raise (place.at(field, most) if count > most else place.at("type")).error(
                f"layer `{spec.name}` has {count} {field}{'s' * (count != 1)}, "
                f"but type `{spec.type}` takes {allowed or f'{fewest} to {most}'}"
            )
    for field, given, count, each in (
        ("loss_weight", len(spec.loss_weight), tops, "top"),
        ("propagate_down", len(spec.propagate_down), len(spec.bottom), "bottom"),
    ):
        if given not in (0, count):
            raise place.at(field, 0).error(
                f"layer `{spec.name}` must give `{field}` once for each {each}, or not at all"
            )


def _bottom_count(forward: Any) -> tuple[int, int]:
    _, *bottoms = inspect.signature(forward).parameters.values()
    named = [bottom for bottom in bottoms if bottom.kind is not bottom.VAR_POSITIONAL]
    required = sum(bottom.default is bottom.empty for bottom in named)
    return required, len(named) if named == bottoms else MANY
