"""What Python code adds to the language of prototxts: layer types, and blocks of settings.

A block is declared as a dataclass. A prototxt that has one is parsed with a copy of the schema
that has it too, so it is checked like any other. Then the block moves into its layer's
`registered_block`, as text, and the ordinary messages carry it through copies and files.
"""

from __future__ import annotations

import dataclasses
import functools
import re
import types
import typing
from typing import Any, Literal, TypeVar

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import Message

from netrun.errors import NetrunError
from netrun.proto import caffe_pb2

M = TypeVar("M", bound=Message)
Field = descriptor_pb2.FieldDescriptorProto

LAYER_TYPES: set[str] = set()
BLOCKS: dict[str, type] = {}

_FIRST_NUMBER = 62000
_SCALARS = {
    bool: Field.TYPE_BOOL,
    float: Field.TYPE_DOUBLE,
    int: Field.TYPE_INT64,
    str: Field.TYPE_STRING,
}


def register_block(name: str, declaration: type) -> None:
    """Let a `layer` have the block `name`, with the fields of the dataclass `declaration`."""
    if not re.fullmatch(r"[A-Za-z_]\w*_param", name, re.ASCII):
        raise NetrunError(f"`{name}` cannot name a block", help="its name must end in `_param`")
    if name in caffe_pb2.LayerParameter.DESCRIPTOR.fields_by_name:
        help = f"read it as `layer.spec.{name}`, or choose another name"
        raise NetrunError(f"the schema has a `{name}` already", help=help)
    if not dataclasses.is_dataclass(declaration):
        raise NetrunError(f"`{name}` must be declared as a dataclass, not as {declaration!r}")
    _pool(((name, declaration),))  # A faulty declaration must not spoil the others.
    BLOCKS[name] = declaration


def type_for(text: str, message_type: type[Message]) -> type[Message]:
    """Return the class with which to parse `text`: one that has the blocks, if it may use any."""
    if not any(name in text for name in BLOCKS):
        return message_type
    return _extended(message_type.DESCRIPTOR.full_name)


def as_ordinary(message: Message, message_type: type[M]) -> M:
    """Turn a message of the class that `type_for` gave into one of `message_type`."""
    if isinstance(message, message_type):
        return message
    _stow_blocks(message)
    return message_type.FromString(message.SerializeToString())


def new_block(name: str) -> Message:
    """Return an empty message with the fields of a registered block."""
    return _extended(f"caffe.{name}")()


def stow(layer: Any, name: str, block: Message) -> None:
    """Give a LayerParameter a block that `new_block` made."""
    text = text_format.MessageToString(block, as_one_line=True, as_utf8=True)
    layer.registered_block.add(name=name, text=text)


def read_block(layer: caffe_pb2.LayerParameter, name: str) -> Any:
    """Return a layer's block `name` as an instance of its dataclass."""
    text = " ".join(block.text for block in layer.registered_block if block.name == name)
    try:
        block = text_format.Parse(text, new_block(name))
    except text_format.ParseError as error:
        raise NetrunError(f"has an invalid `{name}`: {error}") from None
    if missing := block.FindInitializationErrors():  # type: ignore[attr-defined]
        raise NetrunError(f"needs `{missing[0]}` in its `{name}`")
    return _instance(block, BLOCKS[name])


def _stow_blocks(message: Message) -> None:
    for field, value in message.ListFields():
        if field.number >= _FIRST_NUMBER and field.name in BLOCKS:
            stow(message, field.name, value)
            message.ClearField(field.name)
        elif field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                _stow_blocks(inner)


def _extended(full_name: str) -> type[Message]:
    descriptor = _pool(tuple(BLOCKS.items())).FindMessageTypeByName(full_name)
    return message_factory.GetMessageClass(descriptor)


@functools.lru_cache(maxsize=1)
def _pool(blocks: tuple[tuple[str, type], ...]) -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto.FromString(caffe_pb2.DESCRIPTOR.serialized_pb)
    layer = next(message for message in file.message_type if message.name == "LayerParameter")
    for number, (name, declaration) in enumerate(blocks, _FIRST_NUMBER):
        _describe(declaration, file.message_type.add(name=name))
        layer.field.add(name=name, number=number, type=Field.TYPE_MESSAGE, type_name=name)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return pool


def _describe(declaration: type, message: descriptor_pb2.DescriptorProto) -> None:
    """Give `message` the fields of a dataclass."""
    hints = typing.get_type_hints(declaration)
    for number, member in enumerate(dataclasses.fields(declaration), 1):
        kind, container = _unwrap(hints[member.name])
        required = member.default is member.default_factory is dataclasses.MISSING
        field = message.field.add(name=member.name, number=number)
        single = Field.LABEL_REQUIRED if required else Field.LABEL_OPTIONAL
        field.label = Field.LABEL_REPEATED if container else single
        # Each enum has a message to itself, since its values are names in the scope around it.
        inner = f"Type{number}"
        if kind in _SCALARS:
            field.type = _SCALARS[kind]
        elif typing.get_origin(kind) is Literal and all(map(_is_word, typing.get_args(kind))):
            enum = message.nested_type.add(name=inner).enum_type.add(name="Choices_")
            for index, choice in enumerate(typing.get_args(kind)):
                enum.value.add(name=choice, number=index)
            field.type, field.type_name = Field.TYPE_ENUM, f"{inner}.Choices_"
        elif isinstance(kind, type) and dataclasses.is_dataclass(kind):
            _describe(kind, message.nested_type.add(name=inner))
            field.type, field.type_name = Field.TYPE_MESSAGE, inner
        elif getattr(kind, "__module__", None) == caffe_pb2.__name__:
            field.type, field.type_name = Field.TYPE_MESSAGE, f".{kind.DESCRIPTOR.full_name}"
        else:
            raise NetrunError(
                f"a prototxt cannot hold `{declaration.__name__}.{member.name}`, of type {kind}",
                help="use bool, int, float, str, a Literal of words, a dataclass, "
                "a message such as FillerParameter, or a list of one of them",
            )


def _instance(message: Message, declaration: type) -> Any:
    hints = typing.get_type_hints(declaration)
    given = {field.name: value for field, value in message.ListFields()}
    values = {}
    for member in dataclasses.fields(declaration):
        kind, container = _unwrap(hints[member.name])
        has_default = not (member.default is member.default_factory is dataclasses.MISSING)
        if member.name in given or not has_default:
            value = given.get(member.name, ())
            items = [_converted(item, kind) for item in (value if container else [value])]
            values[member.name] = container(items) if container else items[0]
    return declaration(**values)


def _converted(value: Any, kind: Any) -> Any:
    if typing.get_origin(kind) is Literal:
        return typing.get_args(kind)[value]
    if not isinstance(value, Message):
        return value
    if issubclass(kind, Message):
        return kind.FromString(value.SerializeToString())
    return _instance(value, kind)


def _unwrap(hint: Any) -> tuple[Any, type | None]:
    """Return the type of one value, and `list` or `tuple` if a field has many."""
    origin = typing.get_origin(hint)
    arguments = [x for x in typing.get_args(hint) if x not in (types.NoneType, ...)]
    if origin in (typing.Union, types.UnionType) and len(arguments) == 1:
        return _unwrap(arguments[0])
    return (arguments[0], origin) if origin in (list, tuple) and arguments else (hint, None)


def _is_word(choice: object) -> bool:
    return isinstance(choice, str) and choice.isascii() and choice.isidentifier()
