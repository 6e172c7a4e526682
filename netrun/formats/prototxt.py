"""Reads nets and solvers in protobuf's text format.

A prototxt is UTF-8 text of at most MAX_CHARACTERS (64 Mi) characters, whose blocks nest at most
`outline.MAX_DEPTH` (64) deep.
"""

import os
import re
from pathlib import Path
from typing import TypeVar, cast

from google.protobuf import text_format
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message

from netrun.errors import NetrunError, did_you_mean
from netrun.formats import registered
from netrun.formats.diagnostics import Place
from netrun.formats.forks import note_unread_fields
from netrun.formats.mistakes import Block, mistakes, unknown_names
from netrun.formats.outline import Entry, nests_too_deep, outline
from netrun.formats.source import Source, Span
from netrun.formats.unknown import listing
from netrun.proto.caffe_pb2 import NetParameter, SolverParameter

MAX_CHARACTERS = 64 << 20

M = TypeVar("M", bound=Message)

_KINDS: dict[type[Message], str] = {NetParameter: "net", SolverParameter: "solver"}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08]")


def read_prototxt(path: str | os.PathLike[str], message_type: type[M]) -> tuple[M, Place]:
    """Return the message in a file, and the place from which errors can point into the file."""
    return _parse(_read(Path(path)), message_type)


def parse_prototxt(text: str, message_type: type[M], name: str = "<prototxt>") -> tuple[M, Place]:
    """Like `read_prototxt`, for text in memory, which errors call `name`."""
    return _parse(_source(text.removeprefix("\ufeff"), name), message_type)


def is_solver_file(path: str | os.PathLike[str]) -> bool:
    """Whether a prototxt describes a solver rather than a net, even if it misspells some fields."""
    return _likely_type(outline(_read(Path(path)))) is SolverParameter


def _read(path: Path) -> Source:
    try:
        # Stray bytes become escapes: harmless in a comment, and refused in a string.
        with path.open(encoding="utf-8-sig", errors="backslashreplace") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        siblings = (str(sibling) for sibling in path.parent.glob("*.prototxt"))
        raise NetrunError(
            f"cannot read `{path}`: {error.strerror}", help=did_you_mean(str(path), siblings)
        ) from None
    if _CONTROL_CHARACTER.search(text):
        raise NetrunError(
            f"`{path}` is not a prototxt: it is binary, or text in UTF-16",
            help="give the .prototxt here rather than the weights, and save it as UTF-8",
        )
    return _source(text, str(path), path.absolute())


def _source(text: str, name: str, file: Path | None = None) -> Source:
    if len(text) > MAX_CHARACTERS:
        raise NetrunError(
            f"`{name}` is longer than a prototxt's limit of {MAX_CHARACTERS:,} characters",
            help="keep large arrays in a caffemodel",
        )
    return Source(text, name, file)


def _parse(source: Source, message_type: type[M]) -> tuple[M, Place]:
    if nests_too_deep(source.text):
        outline(source)  # Raises, at the block that passes the limit.
    parsed = registered.type_for(source.text, message_type)()
    try:
        text_format.Parse(source.text, parsed)
    except text_format.ParseError as error:
        raise _explain(error, source, message_type, cast(Descriptor, parsed.DESCRIPTOR)) from None
    place = Place(source)
    if missing := parsed.FindInitializationErrors():  # type: ignore[attr-defined]
        # Each is a path such as "layer[2].clip_param.max".
        steps = [int(step) if step.isdigit() else step for step in re.findall(r"\w+", missing[0])]
        raise place.at(*steps).error(f"the required field `{steps[-1]}` is missing")
    message = registered.as_ordinary(parsed, message_type)
    note_unread_fields(message, place)
    return message, place


def _explain(
    error: text_format.ParseError, source: Source, message_type: type[Message], schema: Descriptor
) -> NetrunError:
    try:
        entries = outline(source)
    except NetrunError as syntax_error:
        return syntax_error
    wanted, found = _KINDS.get(message_type), _KINDS.get(_likely_type(entries) or message_type)
    if wanted and found != wanted:
        return entries[0].name.error(f"`{source.name}` describes a {found}, not a {wanted}")
    offset = source.offset(error.GetLine() or 1, error.GetColumn() or 1)
    title = f"the {wanted or message_type.__name__}"
    block = Block(title, schema, entries)
    if several := listing(unknown_names(block)):
        return several
    unexplained = Span(source, offset, offset + 1).error(f"invalid syntax: {error}")
    return next(mistakes(block, offset), unexplained)


def _likely_type(entries: list[Entry]) -> type[Message] | None:
    """Return the kind of file that has more of these top-level fields, or None for a tie."""
    names = {entry.name.text for entry in entries}
    if names & {"layer", "layers"}:
        return NetParameter
    for_net = len(names.intersection(NetParameter.DESCRIPTOR.fields_by_name))
    for_solver = len(names.intersection(SolverParameter.DESCRIPTOR.fields_by_name))
    if for_net == for_solver:
        return None
    return NetParameter if for_net > for_solver else SolverParameter
