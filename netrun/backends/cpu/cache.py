"""The user's cache of compiled code. A damaged or unwritable one only costs time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import stat
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import llvmlite
import platformdirs

from netrun.logs import log

MOST_BYTES = 256 * 2**20
PRUNINGS = 16
"""How often the size is checked while that many bytes are written."""
PREFIX = "netrun_"

_Entry = TypeVar("_Entry")


def name_for(description: str) -> str:
    """Return a name that also changes with the compiler."""
    return PREFIX + hashlib.sha256(f"{_compiler_version()} {description}".encode()).hexdigest()[:40]


def remembered(name: str, make: Callable[[], _Entry]) -> _Entry:
    """Return what is cached under `name`, or else make it and cache it."""
    folder = cache_folder()
    with contextlib.suppress(OSError):
        if (data := _read(folder / name)) is not None:
            entry: _Entry = pickle.loads(data)
            return entry
    entry = make()
    with contextlib.suppress(OSError):
        _write(folder / name, pickle.dumps(entry))
    return entry


def cache_folder() -> Path:
    return Path(os.environ.get("NETRUN_CACHE_DIR") or platformdirs.user_cache_dir("netrun", False))


@functools.cache
def _compiler_version() -> str:
    here = Path(__file__).parent
    sources = sorted([*here.glob("*.py"), *(here.parents[1] / "compiler").glob("*.py")])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    return f"{digest.hexdigest()} {llvmlite.__version__} {sys.version_info[:2]}"


def _read(path: Path) -> bytes | None:
    if not _may_use(path.parent):
        return None
    with path.open("rb") as file:
        digest, data = file.read(32), file.read()
        # The open file is asked too, since the folder may have been swapped meanwhile.
        if not _is_private(os.fstat(file.fileno())) or digest != _digest(path.name, data):
            return None
    with contextlib.suppress(OSError):
        path.touch()
    return data


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _may_use(path.parent):
        return
    digest = _digest(path.name, data)
    descriptor, draft = tempfile.mkstemp(prefix=PREFIX, dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(digest + data)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
    # The digest is as good as a random number, and no process needs to keep count.
    if int.from_bytes(digest, "little") % (MOST_BYTES // PRUNINGS) < len(data):
        _prune(path.parent)


def _prune(folder: Path) -> None:
    """Delete the entries that were used longest ago, until the rest fit."""
    entries = [(path.stat(), path) for path in folder.glob(f"{PREFIX}*")]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)


def _may_use(folder: Path) -> bool:
    """Whoever can write to the cache chooses the code that this process runs."""
    if not (private := _is_private(folder.stat())):
        _warn_of_shared(folder)
    return private


def _is_private(status: os.stat_result) -> bool:
    if sys.platform == "win32":
        return True  # The modes say nothing there: the profile's access list guards the folder.
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@functools.cache
def _warn_of_shared(folder: Path) -> None:
    log.warning(
        "Kernels are not cached, because other users can write to `%s`. "
        "Set NETRUN_CACHE_DIR to a folder of your own with the mode 700.",
        folder,
    )


def _digest(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()
