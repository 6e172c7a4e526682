"""Writes files and folders so that they are either whole or untouched."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from netrun.errors import NetrunError


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Give a binary file that takes the place of `path` once the block has ended without error.

    Whatever the system refuses, such as a write to a full disk, is raised as a NetrunError.
    """
    target = Path(path)
    with _reporting_failure(target):
        # A device or a pipe, such as /dev/null, must be written to and not replaced.
        special = target.exists() and not target.is_file()
        with target.open("wb") if special else _replacement(target.resolve()) as file:
            yield file


@contextmanager
def _replacement(target: Path) -> Iterator[BinaryIO]:
    draft = _draft_beside(target)
    file = draft.open("x+b")
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a new folder that becomes `path` once the block has ended without error.

    `path` must not exist, or be an empty folder.
    """
    target = Path(path)
    with _reporting_failure(target):
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise NetrunError(f"`{target}` already exists", help="remove it, or give another name")
        resolved = target.resolve()
        draft = _draft_beside(resolved)
        draft.mkdir()
        try:
            yield draft
            with suppress(FileNotFoundError):
                resolved.rmdir()
            draft.rename(resolved)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def _reporting_failure(target: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        message = f"cannot write `{target}`: the folder `{target.parent}` does not exist"
        raise NetrunError(message) from error
    except OSError as error:
        raise NetrunError(f"cannot write `{target}`: {error.strerror or error}") from error


def _draft_beside(target: Path) -> Path:
    # A rename is atomic only within one file system. tempfile would leave the result readable by
    # its owner alone.
    return target.with_name(f".netrun-{os.urandom(8).hex()}.tmp")
