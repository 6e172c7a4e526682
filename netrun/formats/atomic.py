"""Writes files and folders so that they are either whole or untouched."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from netrun.errors import NetrunError

# Inside `written_together`: each finished draft, and the path that it is to take.
_finished: ContextVar[list[tuple[Path, Path]] | None] = ContextVar("finished", default=None)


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
def written_together() -> Iterator[None]:
    """Hold back the block's atomic writes until all are on the disk, so that all or none appear."""
    finished: list[tuple[Path, Path]] = []
    token = _finished.set(finished)
    try:
        yield
        for draft, target in finished:
            with _reporting_failure(target):
                draft.replace(target)
    finally:
        _finished.reset(token)
        for draft, _ in finished:
            draft.unlink(missing_ok=True)


@contextmanager
def _replacement(target: Path) -> Iterator[BinaryIO]:
    draft = _draft_beside(target)
    file = draft.open("x+b")
    try:
        with file:
            # A private file stays private. Some file systems have no modes.
            with suppress(OSError):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if (finished := _finished.get()) is None:
            draft.replace(target)
        else:
            finished.append((draft, target))
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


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
