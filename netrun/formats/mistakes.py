"""Explains why a prototxt of sound syntax does not fit the schema."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from functools import partial
from typing import NamedTuple

from google.protobuf import text_encoding
from google.protobuf.descriptor import Descriptor, FieldDescriptor

from netrun.errors import NetrunError, did_you_mean
from netrun.formats.outline import QUOTES, Entry
from netrun.formats.registered import LAYER_TYPES
from netrun.formats.unknown import Unknown, advice

_EXPECTED = {
    FieldDescriptor.TYPE_BOOL: "`true` or `false`",
    FieldDescriptor.TYPE_BYTES: "a quoted string",
    FieldDescriptor.TYPE_DOUBLE: "a number",
    FieldDescriptor.TYPE_FLOAT: "a number",
    FieldDescriptor.TYPE_INT32: "a whole number of up to 32 bits",
    FieldDescriptor.TYPE_INT64: "a whole number of up to 64 bits",
    FieldDescriptor.TYPE_MESSAGE: "a block in braces",
    FieldDescriptor.TYPE_STRING: "a quoted string",
    FieldDescriptor.TYPE_UINT32: f"a whole number from 0 to {2**32 - 1}",
}

_V1_SPELLINGS = {"blobs_lr": "lr_mult", "weight_decay": "decay_mult"}


class Block(NamedTuple):
    """The entries between a pair of braces, or of the whole file, and their message type."""

    title: str
    schema: Descriptor
    entries: Sequence[Entry]
    parent: "Block | None" = None


def mistakes(block: Block, refused_at: int) -> Iterator[NetrunError]:
    """Yield the block's mistakes in the order of the text.

    Whether a value is valid is for protobuf to say: `refused_at` is the offset where it gave up.
    """
    first_uses: dict[str, Entry] = {}
    for entry in block.entries:
        name = entry.name.text
        field = block.schema.fields_by_name.get(name)
        first_use = first_uses.setdefault(name, entry)
        if field is None:
            help = advice(name, partial(_help_with_name, name, block))
            yield entry.name.error(f"unknown field `{name}` in {block.title}", help=help)
        elif entry.in_list and not _is_repeated(field):
            yield entry.name.error(f"`{name}` takes one value, not a list")
        elif first_use is not entry and not _is_repeated(field):
            yield entry.name.error(
                f"`{name}` is given twice in {block.title}",
                label=f"already given on line {first_use.name.line}",
            )
        elif field.message_type and entry.children is not None:
            inner = Block(f"`{name}`", field.message_type, entry.children, block)
            yield from mistakes(inner, refused_at)
        elif entry.value.start <= refused_at < entry.value.end or _is_undecodable(entry, field):
            yield _bad_value(entry, field)


def unknown_names(block: Block) -> Iterator[Unknown]:
    """Yield the block's unknown fields, enum values and layer types, in the order of the text."""
    for entry in block.entries:
        name, text = entry.name.text, entry.value.text
        field = block.schema.fields_by_name.get(name)
        at_name, at_value = (partial(getattr, entry, part) for part in ("name", "value"))
        if field is None:
            hint = partial(_help_with_name, name, block)
            yield Unknown("field", name, f" in {block.title}", at_name, hint)
        elif field.message_type and entry.children is not None:
            yield from unknown_names(Block(f"`{name}`", field.message_type, entry.children, block))
        elif field.enum_type and text.isidentifier() and text not in field.enum_type.values_by_name:
            hint = partial(did_you_mean, text, field.enum_type.values_by_name)
            yield Unknown("value", text, f" of `{name}`", at_value, hint)
        elif _is_layer_type(entry, field) and (kind := text[1:-1]) not in LAYER_TYPES:
            hint = partial(did_you_mean, kind, LAYER_TYPES)
            yield Unknown("layer type", kind, "", at_value, hint)


def _is_layer_type(entry: Entry, field: FieldDescriptor) -> bool:
    return field.full_name == "caffe.LayerParameter.type" and entry.value.text.startswith(QUOTES)


def _is_repeated(field: FieldDescriptor) -> bool:
    # The one test that every version of protobuf supports: `label` gave way to `is_repeated`.
    return isinstance(field.default_value, list)


def _is_undecodable(entry: Entry, field: FieldDescriptor) -> bool:
    """Whether this is a string that is not UTF-8, which protobuf blames on the token after it."""
    if field.type != FieldDescriptor.TYPE_STRING:
        return False
    try:
        text_encoding.CUnescape(entry.value.text).decode()
    except ValueError:
        return True
    return False


def _help_with_name(name: str, block: Block) -> str | None:
    if block.schema.name == "LayerParameter" and name in _V1_SPELLINGS:
        return f"in a `layer`, write `param {{ {_V1_SPELLINGS[name]}: ... }}` for each learned blob"
    if home := _inner_home(name, block):
        return f"`{name}` belongs in `{home} {{ }}`"
    outer = block.parent
    while outer and name not in outer.schema.fields_by_name:
        outer = outer.parent
    if outer:
        return f"`{name}` belongs in {outer.title}, outside {block.title}"
    return did_you_mean(
        name, (known for known in block.schema.fields_by_name if _akin(name, known))
    )


def _akin(name: str, known: str) -> bool:
    """Keep a shared `_param` from making a fork's block look like a misspelling of a stock one."""
    if not name.endswith("_param"):
        return True
    stem, known_stem = name.lower().removesuffix("_param"), known.removesuffix("_param")
    return known_stem.startswith(stem) or SequenceMatcher(a=stem, b=known_stem).ratio() > 0.7


def _inner_home(name: str, block: Block) -> str | None:
    """Name the inner block that has this field. Of several, take the most like the layer's type."""
    homes: list[str] = [
        field.name
        for field in block.schema.fields
        if field.message_type and name in field.message_type.fields_by_name
        if field.name != "registered_block"
    ]
    kind = "".join(entry.value.text for entry in block.entries if entry.name.text == "type")
    likely = kind.strip("\"'").lower() + "_param"
    return max(homes, key=lambda home: SequenceMatcher(a=home, b=likely).ratio(), default=None)


def _bad_value(entry: Entry, field: FieldDescriptor) -> NetrunError:
    value = entry.value
    quoted = value.text.startswith(QUOTES)
    bare = value.text.strip("\"'")
    if field.enum_type:
        choices = [choice.name for choice in field.enum_type.values]
        help = advice(bare, partial(did_you_mean, bare, choices))
        help = help or "the choices are " + ", ".join(choices)
        if bare in choices:
            help = f"write `{bare}` without quotes"
        return value.error(f"invalid value for `{field.name}`", label="not a choice", help=help)
    is_text = field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)
    if is_text and quoted:
        return value.error(
            f"the value of `{field.name}` has an invalid escape, or is not UTF-8",
            help="write a backslash as `\\\\`, and save the file as UTF-8",
        )
    message = f"`{field.name}` takes {_EXPECTED[field.type]}"
    if entry.children is not None:
        return entry.name.error(f"{message}, not a block")
    if field.message_type:
        return value.error(message, help=f"write `{field.name} {{ ... }}`")
    if is_text:
        return value.error(message, help=f'write `"{bare}"`')
    return value.error(message, help="write it without quotes" if quoted else None)
