"""A run's folder, `runs/<number>-<name>`. It holds these files:

net.prototxt         the net with a `solver` block, as it was trained
weights.caffemodel   the latest weights
directory.txt        the working directory, from which the net's relative paths start
train.log            Caffe's log lines
snapshot.json        the latest snapshot, if the solver sends those elsewhere
trained_on.bin       a fingerprint of each training record, if others were held out
"""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from google.protobuf import text_format

from netrun.errors import NetrunError, did_you_mean
from netrun.formats.atomic import atomic_write
from netrun.formats.prototxt import read_prototxt
from netrun.net import Net
from netrun.net import weights as weight_io
from netrun.proto.caffe_pb2 import NetParameter
from netrun.runs import inputs, own_data
from netrun.solver.recipe import TRAIN_NET_FIELDS, Recipe

RUNS = Path("runs")

_NET, _DIRECTORY = "net.prototxt", "directory.txt"
_SNAPSHOT = "snapshot.json"
_STATE_NAME = re.compile(r"(?P<prefix>.*)_iter_(?P<iteration>\d+)\.solverstate(\.h5)?", re.DOTALL)


@dataclass(frozen=True)
class Run:
    folder: Path

    @staticmethod
    def create(recipe: Recipe) -> Run:
        """Make the next folder under `runs`, and describe the recipe in it."""
        run = Run(_new_folder(recipe.path.stem))
        try:
            with atomic_write(run.folder / _DIRECTORY) as file:
                file.write(os.fsencode(Path.cwd()) + b"\n")
            run.describe(recipe)
        except NetrunError:
            run.discard()
            raise
        return run

    @staticmethod
    def open(folder: str | os.PathLike[str]) -> Run:
        run = Run(Path(folder))
        if not run.net_file.is_file():
            cause = f"it has no `{_NET}`" if run.folder.is_dir() else "there is no such folder"
            others = (str(other.folder) for _, other in _numbered_runs())
            raise NetrunError(
                f"`{folder}` is not a run's folder: {cause}", help=did_you_mean(str(folder), others)
            )
        return run

    @staticmethod
    def latest(name: str | None = None) -> Run:
        """Return the run under `runs` that was started last, of all or of the file `name`."""
        runs = [run for _, run in _numbered_runs()]
        runs = [run for run in runs if name in (None, run.folder.name.partition("-")[2])]
        if not runs:
            raise NetrunError(
                f"there is no run {f'of `{name}` ' * bool(name)}in `{RUNS.absolute()}`",
                help="start one with `netrun train FILE`, or give a run's folder, "
                "or a net and its weights",
            )
        return runs[-1]

    @property
    def net_file(self) -> Path:
        return self.folder / _NET

    @property
    def log_file(self) -> Path:
        return self.folder / "train.log"

    @property
    def report_file(self) -> Path:
        return self.folder / "report.html"

    @property
    def trained_on_file(self) -> Path:
        return self.folder / "trained_on.bin"

    def describe(self, recipe: Recipe) -> None:
        """Write the recipe as one file, from which `netrun train` would repeat the run."""
        text = text_format.MessageToString(_as_one_file(recipe), as_utf8=True)
        with atomic_write(self.net_file) as file:
            file.write(text.encode())

    def class_names(self) -> list[str]:
        """Return the name of each label, or none if the labels are plain numbers."""
        return own_data.class_names(read_prototxt(self.net_file, NetParameter)[0])

    def find_weights(self, name: str = "weights") -> Path:
        """Return the latest weights or, with the name "best", those that tested best."""
        if (path := self._weights(name)) is not None:
            return path
        if self._weights() is not None:
            raise NetrunError(f"the run `{self.folder}` has no {name} weights: it ran no test")
        others = [run for _, run in _numbered_runs() if run._weights() is not None]
        raise NetrunError(
            f"the run `{self.folder}` has no weights: it failed, or has yet to save any",
            help=f"the latest run with weights is `{others[-1].folder}`" if others else None,
        )

    def save_weights(self, net: Net, name: str = "weights") -> None:
        if weight_io.fits_caffemodel(net.assembly):
            weight_io.save(net.assembly, self.folder / f"{name}.caffemodel")
        else:
            weight_io.save_hdf5(net.assembly, self.folder / f"{name}.caffemodel.h5")

    def note_snapshot(self, state_file: Path) -> None:
        """Remember a snapshot outside the folder, where another run may overwrite it."""
        if state_file.parent.resolve() != self.folder.resolve():
            with atomic_write(self.folder / _SNAPSHOT) as file:
                note = {"path": str(state_file), "sha256": file_digest(state_file)}
                file.write(json.dumps(note).encode())

    def latest_snapshot(self) -> tuple[Path, str] | None:
        """Return the solver state to resume from, and its `snapshot_prefix`.

        Call this in the run's working directory.
        """
        states = [self._noted_snapshot()] if (self.folder / _SNAPSHOT).exists() else []
        found = [_STATE_NAME.fullmatch(str(path)) for path in states or self.folder.iterdir()]
        latest = max(filter(None, found), key=lambda match: int(match["iteration"]), default=None)
        return (Path(latest[0]), latest["prefix"]) if latest else None

    @contextmanager
    def in_working_directory(self) -> Iterator[None]:
        """Change to the directory that the run was trained in, while the block runs."""
        # If the project has moved, its `runs` has probably moved with it.
        former, project = Path.cwd(), self.folder.resolve().parent.parent
        try:
            os.chdir((self.folder / _DIRECTORY).read_bytes().rstrip(b"\r\n"))
        except (OSError, ValueError):
            os.chdir(project)
        try:
            yield
        finally:
            os.chdir(former)

    @contextmanager
    def entered(self) -> Iterator[Run]:
        """Like `in_working_directory`, and give this run as it is reached from there."""
        folder = self.folder.resolve()
        with self.in_working_directory():
            yield Run(near_here(folder))

    def discard(self) -> None:
        """Remove a run that never started."""
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):
            self.folder.parent.rmdir()

    def _weights(self, name: str = "weights") -> Path | None:
        paths = (self.folder / f"{name}.caffemodel{suffix}" for suffix in ("", ".h5"))
        return next(filter(Path.is_file, paths), None)

    def _noted_snapshot(self) -> Path:
        with suppress(OSError, ValueError, KeyError, TypeError):
            note = json.loads((self.folder / _SNAPSHOT).read_bytes())
            if file_digest(Path(note["path"])) == note["sha256"]:
                return Path(note["path"])
        raise NetrunError(
            f"the snapshot that `{self.folder / _SNAPSHOT}` names is gone, or was overwritten",
            help="give a solver state with --snapshot, or start from the run's --weights",
        )


def near_here(path: Path) -> Path:
    """Return an absolute path as a relative one, if it leads into the working directory."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()


def _numbered_runs() -> list[tuple[int, Run]]:
    """Return the runs in the order of their numbers. Other tools use a folder `runs` too."""
    runs = [
        (int(match[1]), Run(marker.parent))
        for marker in sorted(RUNS.glob(f"*/{_DIRECTORY}"))
        if (match := re.match(r"(\d+)-", marker.parent.name))
    ]
    return sorted(runs, key=lambda pair: pair[0])


def _new_folder(name: str) -> Path:
    numbers = itertools.count(max((number for number, _ in _numbered_runs()), default=0) + 1)
    try:
        RUNS.mkdir(exist_ok=True)
        while True:
            folder = RUNS / f"{next(numbers):03}-{name}"
            with suppress(FileExistsError):
                folder.mkdir()
                return folder
    except OSError as error:
        raise NetrunError(
            f"cannot make a folder for the run in `{RUNS.absolute()}`: {error.strerror}",
            help="work in a directory where that is possible",
        ) from None


def _as_one_file(recipe: Recipe) -> NetParameter:
    """Return the train net with a `solver` block that holds all the rest, other nets included."""
    net = inputs.detached(recipe.train)
    block = net.solver
    block.CopyFrom(recipe.param)
    # Without the prefix, training on this file again makes a new run and overwrites nothing.
    for name in (*TRAIN_NET_FIELDS, "test_net", "test_net_param", "snapshot_prefix"):
        block.ClearField(name)
    if not recipe.tests:
        block.test_interval = 0
    own_files = (test for test in recipe.tests if test.spec is not recipe.train.spec)
    block.test_net_param.extend(map(inputs.detached, own_files))
    block.weights[:] = [inputs.detached_path(name, recipe.place) for name in recipe.weights]
    return net
