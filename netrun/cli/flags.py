"""Lets click read flags as Caffe's gflags does: `-f v`, `-f=v`, `--f v`, `-nof` and `-f=false`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import click


class Argument(NamedTuple):
    """A flag with its value, or a word that is no known flag, in click's spelling."""

    option: click.Option | None
    words: list[str]


def respell(args: Iterable[str], params: Iterable[click.Parameter]) -> Iterator[Argument]:
    """Match `args` with the options among `params`, of which later ones hide earlier ones."""
    options = {
        _key(spelling): (option, spelling)
        for option in params
        if isinstance(option, click.Option)
        for spelling in (*option.opts, *option.secondary_opts)
    }
    words = iter(args)
    for word in words:
        name, equals, value = word.partition("=")
        key = _key(name)
        if word == "--":
            yield Argument(None, [word, *words])
        elif not (word.startswith("-") and key[:1].isalpha()):
            yield Argument(None, [word])
        elif key in options:
            option, spelling = options[key]
            if option.is_flag:
                wanted = not equals or click.BOOL.convert(value, option, None)
                yield _switch(option, spelling, wanted)
            else:
                yield _setting(option, spelling, value if equals else next(words, None))
        elif (found := options.get(key.removeprefix("no").lstrip("_"))) and found[0].is_flag:
            yield _switch(*found, wanted=False)
        else:
            # With two dashes click suggests a near name, and does not take it for single letters.
            yield Argument(None, [f"--{word.lstrip('-')}"])


def _key(spelling: str) -> str:
    return spelling.lstrip("-").replace("-", "_")


def _switch(option: click.Option, spelling: str, wanted: bool) -> Argument:
    if wanted:
        return Argument(option, [spelling])
    return Argument(option, (option.secondary_opts if spelling in option.opts else option.opts)[:1])


def _setting(option: click.Option, spelling: str, value: str | None) -> Argument:
    if value is None:
        raise click.BadOptionUsage(spelling, f"Option '{spelling}' requires an argument.")
    # Scripts pass `-weights=$WEIGHTS` with nothing in the variable, to mean no weights.
    return Argument(option, [spelling, value] if value else [])
