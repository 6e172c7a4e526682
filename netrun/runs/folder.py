"""A run's folder, `runs/<number>-<name>`. It holds these files:

net.prototxt         the net with a `solver` block, as it was trained
weights.caffemodel   the latest weights
directory.txt        the working directory, from which the net's relative paths start
train.log            Caffe's log lines
"""

from __future__ import annotations

import itertools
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
from netrun.net import Net
from netrun.net import weights as weight_io
from netrun.proto.caffe_pb2 import NetParameter
from netrun.runs import inputs
from netrun.solver.recipe import TRAIN_NET_FIELDS, Recipe

RUNS = Path("runs")

_NET, _DIRECTORY = "net.prototxt", "directory.txt"
_WEIGHTS, _LARGE_WEIGHTS = "weights.caffemodel", "weights.caffemodel.h5"


@dataclass(frozen=True)
class Run:
    folder: Path

    @staticmethod
    def create(recipe: Recipe) -> Run:
        """Make the next folder under `runs`, and describe the recipe in it."""
        text = text_format.MessageToString(_as_one_file(recipe), as_utf8=True)
        run = Run(_new_folder(recipe.path.stem))
        try:
            with atomic_write(run.folder / _DIRECTORY) as file:
                file.write(os.fsencode(Path.cwd()) + b"\n")
            with atomic_write(run.net_file) as file:
                file.write(text.encode())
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
    def latest() -> Run:
        """Return the run under `runs` that was started last."""
        runs = [run for _, run in _numbered_runs()]
        if not runs:
            raise NetrunError(
                f"there is no run in `{RUNS.absolute()}`",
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

    def find_weights(self) -> Path:
        if (path := self._weights()) is not None:
            return path
        others = [run for _, run in _numbered_runs() if run._weights() is not None]
        raise NetrunError(
            f"the run `{self.folder}` has no weights: it failed, or has yet to save any",
            help=f"the latest run with weights is `{others[-1].folder}`" if others else None,
        )

    def save_weights(self, net: Net) -> None:
        if weight_io.fits_caffemodel(net.assembly):
            weight_io.save(net.assembly, self.folder / _WEIGHTS)
        else:
            weight_io.save_hdf5(net.assembly, self.folder / _LARGE_WEIGHTS)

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

    def discard(self) -> None:
        """Remove a run that never started."""
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):
            self.folder.parent.rmdir()

    def _weights(self) -> Path | None:
        paths = (self.folder / name for name in (_WEIGHTS, _LARGE_WEIGHTS))
        return next(filter(Path.is_file, paths), None)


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
    names = [name.strip() for names in block.weights for name in names.split(",")]
    block.weights[:] = [inputs.detached_path(name, recipe.place) for name in names]
    return net
