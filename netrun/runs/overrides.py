"""`key=value` settings, which replace those of a solver or of its layers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import Message

from netrun.errors import NetrunError, did_you_mean
from netrun.logs import NOTICE, log
from netrun.proto.caffe_pb2 import LayerParameter, NetParameter, SolverParameter

_SOLVER_FIELDS = SolverParameter.DESCRIPTOR.fields_by_name
_TRANSFORMING = ("Data", "ImageData", "WindowData", "MemoryData")


@dataclass(frozen=True)
class Setting:
    key: str
    value: str

    @staticmethod
    def parse(text: str) -> Setting:
        key, equals, value = text.partition("=")
        if not (equals and key.strip()):
            raise NetrunError(f"`{text}` is not a setting", help="write it like `base_lr=0.1`")
        return Setting(key.strip(), value.strip())

    @property
    def solver_field(self) -> str | None:
        name = self.key.removeprefix("solver.").partition(".")[0]
        return name if name in _SOLVER_FIELDS else None

    def error(self, cause: str, help: str | None = None) -> NetrunError:
        return NetrunError(f"cannot set `{self.key}={self.value}`: {cause}", help=help)


def change_solver(settings: Sequence[Setting], param: SolverParameter) -> list[str]:
    """Apply the settings that are the solver's, and return the fields that they changed."""
    changed = []
    for setting in settings:
        if name := setting.solver_field:
            _assign(param, setting.key.removeprefix("solver.").split("."), setting)
            changed.append(name)
    if "test_interval" in changed and not param.test_interval:
        for name in ("test_iter", "test_state", "test_net", "test_net_param"):
            param.ClearField(name)
    return changed


def change_layers(settings: Sequence[Setting], nets: Sequence[NetParameter]) -> None:
    """Apply the other settings: `LAYER.field` to those layers, and `field` to all that have it."""
    layers = [layer for net in nets for layer in net.layer]
    for setting in settings:
        if setting.solver_field:
            continue
        named, path = _split_key(setting.key, layers)
        changed: dict[str, None] = {}
        for layer in named or layers:
            for block in _holders(layer, path[0], is_named=bool(named)):
                _assign(block, path, setting)
                changed[f"`{layer.name}`"] = None
        if not changed:
            raise _unknown(setting, named, path, layers)
        log.log(NOTICE, "Set %s=%s in %s.", ".".join(path), setting.value, ", ".join(changed))


def _split_key(key: str, layers: list[LayerParameter]) -> tuple[list[LayerParameter], list[str]]:
    """Return the layers whose name starts the key, which may hold dots itself, and the rest."""
    parts = key.split(".")
    for length in range(len(parts) - 1, 0, -1):
        name = ".".join(parts[:length])
        if named := [x for x in layers if x.name == name or fnmatchcase(x.name, name)]:
            return named, parts[length:]
    return [], parts


def _blocks(layer: LayerParameter) -> Iterator[tuple[str, Any]]:
    """Yield the blocks that a layer has, or that go with its type."""
    for name in layer.DESCRIPTOR.fields_by_name:
        if name.endswith("_param") and (
            layer.HasField(name)
            or name.replace("_", "") == f"{layer.type.lower()}param"
            or (name == "transform_param" and layer.type in _TRANSFORMING)
            or (name == "loss_param" and layer.type.endswith("Loss"))
        ):
            yield name, getattr(layer, name)


def _holders(layer: LayerParameter, field: str, is_named: bool) -> list[Message]:
    blocks = dict(_blocks(layer))
    if field in blocks or (is_named and field in layer.DESCRIPTOR.fields_by_name):
        return [layer]
    # `transform_param` comes first, since data blocks have dead fields of the same names.
    names = sorted(blocks, key=lambda name: name != "transform_param")
    return [blocks[name] for name in names if field in blocks[name].DESCRIPTOR.fields_by_name][:1]


def _unknown(
    setting: Setting, named: list[LayerParameter], path: list[str], layers: list[LayerParameter]
) -> NetrunError:
    blocks = (block for layer in named or layers for _, block in _blocks(layer))
    fields = [name for block in blocks for name in block.DESCRIPTOR.fields_by_name]
    if named:
        hint = did_you_mean(path[0], [*fields, *LayerParameter.DESCRIPTOR.fields_by_name])
        return setting.error(f"layer `{named[0].name}` has no setting `{path[0]}`", hint)
    if len(path) > 1:
        names = list(dict.fromkeys(layer.name for layer in layers))
        hint = did_you_mean(path[0], names) or f"the layers are {', '.join(names[:20])}"
        return setting.error(f"the net has no layer `{path[0]}`", hint)
    usual = {
        "lr": "base_lr",
        "learning_rate": "base_lr",
        "seed": "random_seed",
        "epochs": "max_iter",
    }
    hint = did_you_mean(usual.get(path[0], path[0]).upper(), [*_SOLVER_FIELDS, *fields])
    return setting.error(f"neither the solver nor a layer has a setting `{path[0]}`", hint)


def _assign(message: Any, path: list[str], setting: Setting) -> None:
    name, *rest = path
    fields = message.DESCRIPTOR.fields_by_name
    if name not in fields:
        raise setting.error(f"there is no setting `{name}` there", did_you_mean(name, fields))
    field, present = fields[name], getattr(message, name)
    is_repeated = hasattr(present, "extend")
    if not rest:
        message.ClearField(name)
        if setting.value:
            _parse_into(message, field, is_repeated, setting)
    elif field.message_type is None:
        raise setting.error(f"`{name}` has no settings inside it")
    elif not is_repeated:
        _assign(present, rest, setting)
    elif rest[0].isdecimal() and len(rest) > 1 and int(rest[0]) <= len(present):
        block = present[int(rest[0])] if int(rest[0]) < len(present) else present.add()
        _assign(block, rest[1:], setting)
    elif present and not rest[0].isdecimal():
        for block in present:
            _assign(block, rest, setting)
    else:
        raise setting.error(
            f"there are {len(present)} `{name}` blocks",
            f"number them from 0, as in `{name}.0.{rest[-1]}`; the next number adds one",
        )


def _parse_into(message: Any, field: Any, is_repeated: bool, setting: Setting) -> None:
    texts = [setting.value]
    if is_repeated and field.message_type is None:
        texts = [text.strip() for text in setting.value.strip("[]").split(",")]
    try:
        for text in texts:
            text_format.Merge(f"{field.name}: {_spelled(text, field)}", message)
    except (text_format.ParseError, ValueError, RecursionError):
        raise setting.error(f"`{field.name}` takes {_kind(field)}") from None


def _spelled(text: str, field: Any) -> str:
    """Return a value as a prototxt has it, which the shell makes awkward to type."""
    if field.type == field.TYPE_STRING:
        unquoted = re.sub(r"""^(["'])(.*)\1$""", r"\2", text)
        return '"' + "".join(f"\\{byte:03o}" for byte in unquoted.encode()) + '"'
    if field.message_type is not None:
        return text
    if not re.fullmatch(r"[-+.\w]+", text):
        raise ValueError(text)
    if field.enum_type is not None:
        return text.upper()
    with suppress(ValueError):
        if float(text).is_integer() and not text.lstrip("-").isdecimal():
            return str(int(float(text)))
    return text.lower()


def _kind(field: Any) -> str:
    if field.enum_type is not None:
        return f"one of {', '.join(field.enum_type.values_by_name)}"
    kinds = {
        field.CPPTYPE_BOOL: "true or false",
        field.CPPTYPE_FLOAT: "a number",
        field.CPPTYPE_STRING: "UTF-8 text",
        field.CPPTYPE_MESSAGE: "a block in braces, written as in a prototxt",
        field.CPPTYPE_UINT32: "a whole number from 0, of up to 32 bits",
        field.CPPTYPE_INT32: "a whole number of up to 32 bits",
    }
    return kinds.get(field.cpp_type, "a whole number")
