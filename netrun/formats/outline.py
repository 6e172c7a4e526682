"""Where each field of a prototxt stands in its text.

protobuf's parser makes the messages but keeps no positions, so errors look them up here. An outline
knows the text format's syntax and nothing of the schema.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from netrun.formats.source import Source, SourceError, Span

MAX_DEPTH = 64
QUOTES = ('"', "'")

_CLOSERS = {"{": "}", "<": ">"}
_NESTING = {"{": 1, "<": 1, "}": -1, ">": -1}
_COMMENT = r"#.*"
_STRING = r""""[^"\\\n]*(?:\\.[^"\\\n]*)*"|'[^'\\\n]*(?:\\.[^'\\\n]*)*'"""
_WORD = re.compile(r"[\w.+-]+")
_TOKEN = re.compile(rf"{_COMMENT}|({_STRING}|{_WORD.pattern}|\S)")
_BRACE = re.compile(rf"{_COMMENT}|{_STRING}|([{{}}<>])")


@dataclass(frozen=True)
class Entry:
    """`name: value`, or `name { children }`. Each item of `name: [a, b]` is an entry of its own."""

    name: Span
    value: Span
    children: "list[Entry] | None" = None
    in_list: bool = False


def outline(source: Source) -> list[Entry]:
    """Return the top-level entries of a prototxt, or raise its first syntax error."""
    return _Parser(source).entries(depth=0)


def nests_too_deep(text: str) -> bool:
    """Whether blocks nest deeper than MAX_DEPTH, at a small part of the cost of an outline."""
    steps = (_NESTING[brace] for brace in _BRACE.findall(text) if brace)
    return max(accumulate(steps), default=0) > MAX_DEPTH


class _Parser:
    def __init__(self, source: Source) -> None:
        matches = _TOKEN.finditer(source.text)
        self.tokens = (Span(source, *match.span()) for match in matches if match[1])
        end = len(source.text.rstrip())
        self.end_of_file = Span(source, end, end)
        self.token = next(self.tokens, self.end_of_file)

    def take(self) -> Span:
        taken, self.token = self.token, next(self.tokens, self.end_of_file)
        return taken

    def skip(self, *texts: str) -> bool:
        found = self.token.text in texts
        if found:
            self.take()
        return found

    def entries(self, depth: int) -> list[Entry]:
        entries: list[Entry] = []
        while self.token.text and (depth == 0 or self.token.text not in _CLOSERS.values()):
            if not self.token.text.isidentifier():
                raise self.expected("a field name")
            name = self.take()
            if not self.skip(":") and self.token.text not in (*_CLOSERS, "["):
                raise name.error(
                    f"expected `:` or `{{` after `{name.text}`",
                    help="a field is written `name: value`, and a block `name { ... }`",
                )
            entries += self.items(name, depth) if self.skip("[") else [self.entry(name, depth)]
            self.skip(",", ";")
        return entries

    def items(self, name: Span, depth: int) -> Iterator[Entry]:
        if self.skip("]"):
            return
        yield self.entry(name, depth, in_list=True)
        while self.skip(","):
            yield self.entry(name, depth, in_list=True)
        if not self.skip("]"):
            raise self.expected("`,` or `]`")

    def entry(self, name: Span, depth: int, in_list: bool = False) -> Entry:
        if self.token.text not in _CLOSERS:
            return Entry(name, self.scalar(name), None, in_list)
        if depth == MAX_DEPTH:
            raise name.error(f"blocks are nested more than {MAX_DEPTH} deep")
        opener = self.take()
        children = self.entries(depth + 1)
        if not self.token.text:
            raise _unclosed(Entry(name, opener, children))
        if self.token.text != _CLOSERS[opener.text]:
            raise self.expected(f"`{_CLOSERS[opener.text]}`")
        return Entry(name, opener._replace(end=self.take().end), children, in_list)

    def scalar(self, name: Span) -> Span:
        if _WORD.fullmatch(self.token.text):
            word = self.take()
            if self.token.text == ":" and word.line > name.line:
                raise name.error(f"`{name.text}` has no value")
            if self.token.text in ("/", "\\") and self.token.start == word.end:
                raise word.error(f"the value of `{name.text}` needs double quotes around it")
            return word
        if not self.token.text.startswith(QUOTES):
            raise self.expected(f"a value for `{name.text}`")
        strings = self.token
        while self.token.text.startswith(QUOTES):  # Adjacent strings are one value.
            if self.token.text in QUOTES:
                raise self.token.error("this string is not closed on its line", label="opened here")
            strings = strings._replace(end=self.take().end)
        return strings

    def expected(self, what: str) -> SourceError:
        text = self.token.text
        found = f"`{text}`" if text.isprintable() else f"the character {text!a}"
        help = None
        if self.token.source.text.startswith(("//", "/*", "%"), self.token.start):
            help = "a comment starts with `#`"
        elif text == "}" and what == "a field name":
            help = "no block is open here: remove this brace, or an earlier one"
        elif not text.isascii() or text == "/":
            help = 'outside comments, such characters belong between plain "double quotes"'
        message = f"expected {what}, found {found if text else 'the end of the file'}"
        return self.token.error(message, help=help)


def _unclosed(block: Entry) -> SourceError:
    """Blame `block`, or an inner block whose indentation shows that it took `block`'s brace."""
    culprit = next(_closed_by_outer_brace(block), block)
    opener = culprit.value._replace(end=culprit.value.start + 1)
    return opener.error(
        f"the block `{culprit.name.text}` is never closed",
        label="opened here",
        help=f"add `{_CLOSERS[opener.text]}` after its last field",
    )


def _closed_by_outer_brace(block: Entry) -> Iterator[Entry]:
    for child in block.children or []:
        if child.children is not None:
            yield from _closed_by_outer_brace(child)
            closer = child.value._replace(start=child.value.end - 1)
            if _indentation(closer) < _indentation(child.name):
                yield child


def _indentation(span: Span) -> int:
    before = span.before.expandtabs()
    return len(before) - len(before.lstrip())
