"""Writes files so that they are either whole or untouched."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from netrun.errors import NetrunError


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Give a binary file that takes the place of `path` once the block has ended without error.

    Whatever the system refuses, such as a write to a full disk, is raised as a NetrunError.
    """
    target = Path(path)
    try:
        # A device or a pipe, such as /dev/null, must be written to and not replaced.
        special = target.exists() and not target.is_file()
        with target.open("wb") if special else _replacement(target.resolve()) as file:
            yield file
    except FileNotFoundError as error:
        message = f"cannot write `{target}`: the folder `{target.parent}` does not exist"
        raise NetrunError(message) from error
    except OSError as error:
        raise NetrunError(f"cannot write `{target}`: {error.strerror or error}") from error


@contextmanager
def _replacement(target: Path) -> Iterator[BinaryIO]:
    # Beside the target, because a rename is atomic only within one file system. tempfile would
    # leave the result readable by its owner alone.
    draft = target.with_name(f".netrun-{os.urandom(8).hex()}.tmp")
    file = draft.open("x+b")
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
