"""The key-value databases that hold Caffe's data sets: LMDB and LevelDB."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from netrun.errors import NetrunError
from netrun.formats.atomic import atomic_folder
from netrun.formats.db.base import Database, Writer
from netrun.formats.db.leveldb import LevelDb, LevelDbWriter
from netrun.formats.db.lmdb import Lmdb, LmdbWriter

__all__ = ["BACKENDS", "Database", "Writer", "create_database", "open_database"]


class _Backend(NamedTuple):
    reader: Callable[[Path], Database]
    writer: Callable[[Path], Writer]
    telltale: str
    """A file that every such database holds."""


BACKENDS = {
    "lmdb": _Backend(Lmdb, LmdbWriter, "data.mdb"),
    "leveldb": _Backend(LevelDb, LevelDbWriter, "CURRENT"),
}


def open_database(path: str | os.PathLike[str], backend: str) -> Database:
    """Open a database for reading. This takes no lock and changes no file."""
    path = Path(path)
    found = [name for name, kind in BACKENDS.items() if os.path.isfile(path / kind.telltale)]  # noqa: PTH113
    if found and backend not in found:
        raise NetrunError(
            f"`{path}` is not in the {backend.upper()} format, but in {found[0].upper()}",
            help=f"set `backend: {found[0].upper()}` in a net, or `-backend {found[0]}` for a tool",
        )
    if not found and os.path.isdir(path):  # noqa: PTH112
        telltale = BACKENDS[backend].telltale
        raise NetrunError(f"the folder `{path}` is not a database: it has no file `{telltale}`")
    database = BACKENDS[backend].reader(path)
    if not database.count(1):
        raise NetrunError(f"the database `{path}` has no records")
    return database


@contextmanager
def create_database(path: str | os.PathLike[str], backend: str) -> Iterator[Writer]:
    """Give a writer whose database appears at `path` once the block has ended without error.

    Nothing that exists is ever replaced.
    """
    with atomic_folder(path) as folder:
        writer = BACKENDS[backend].writer(folder)
        try:
            yield writer
            writer.finish()
        finally:
            writer.close()
