"""The exception that netrun raises for anything a user can put right."""

import difflib
from collections.abc import Iterable


class NetrunError(RuntimeError):
    """A fault in the user's files, data or calls.

    `message` says what is wrong and stands alone. Only `help` proposes a fix.
    """

    def __init__(self, message: str, *, help: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.help = help

    def __str__(self) -> str:
        return f"{self.message}\n  = help: {self.help}" if self.help else self.message


def did_you_mean(word: str, candidates: Iterable[str]) -> str | None:
    """Suggest the candidate nearest to `word` in any letter case, or None if none is near."""
    spellings = {candidate.casefold(): candidate for candidate in candidates if candidate != word}
    nearest = difflib.get_close_matches(word.casefold(), spellings, n=1)
    return f"did you mean `{spellings[nearest[0]]}`?" if nearest else None
