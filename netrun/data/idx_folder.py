"""Recognises a data set that is laid out like MNIST: four IDX files in one folder."""

import re
from pathlib import Path
from typing import NamedTuple

from netrun.errors import NetrunError

_FILE_NAME = re.compile(
    r"(?P<set>[^.].*[-_.])?(?P<split>train|t10k|test)[-_.](?P<kind>images|labels)"
    r"[-_.]idx\d[-_.][a-z]+(?P<gzipped>\.gz)?"
)
_USUAL_NAMES = {
    ("train", "images"): "train-images-idx3-ubyte",
    ("train", "labels"): "train-labels-idx1-ubyte",
    ("test", "images"): "t10k-images-idx3-ubyte",
    ("test", "labels"): "t10k-labels-idx1-ubyte",
}


class IdxPair(NamedTuple):
    """A file of images and the file of their labels."""

    images: Path
    labels: Path


class IdxSet(NamedTuple):
    """The files to train on and the files to test on."""

    train: IdxPair
    test: IdxPair


class _Candidate(NamedTuple):
    path: Path
    set_name: str
    role: tuple[str, str]
    gzipped: bool


def find_idx_set(folder: str | Path) -> IdxSet:
    """Return the four files of the one data set in `folder`, going by their usual names."""
    folder = Path(folder)
    candidates = _list_candidates(folder)
    one_of_each_set = {candidate.set_name: candidate for candidate in candidates}
    if len(one_of_each_set) > 1:
        raise NetrunError(
            f"`{folder}` holds several data sets: {_names(list(one_of_each_set.values()))}",
            help="put the four files of one set in a folder of their own",
        )

    def pair(split: str) -> IdxPair:
        return IdxPair(
            _choose(candidates, split, "images", folder),
            _choose(candidates, split, "labels", folder),
        )

    return IdxSet(pair("train"), pair("test"))


def has_idx_files(folder: Path) -> bool:
    return bool(_list_candidates(folder))


def _list_candidates(folder: Path) -> list[_Candidate]:
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise NetrunError(f"cannot list the folder `{folder}`: {error.strerror}") from error
    candidates = []
    for path in paths:
        if (match := _FILE_NAME.fullmatch(path.name.lower())) and path.is_file():
            role = (match["split"].replace("t10k", "test"), match["kind"])
            candidates.append(_Candidate(path, match["set"] or "", role, bool(match["gzipped"])))
    return candidates


def _choose(candidates: list[_Candidate], split: str, kind: str, folder: Path) -> Path:
    matches = [candidate for candidate in candidates if candidate.role == (split, kind)]
    if not matches:
        raise NetrunError(
            f"`{folder}` has no IDX file of {split} {kind}",
            help=f"it should be named like `{_USUAL_NAMES[split, kind]}`, with or without `.gz`",
        )
    # An archive often stays beside the file unpacked from it, which is the quicker to read.
    matches = [match for match in matches if not match.gzipped] or matches
    if len(matches) > 1:
        raise NetrunError(
            f"`{folder}` has several files of {split} {kind}: {_names(matches)}",
            help="keep one of them in this folder",
        )
    return matches[0].path


def _names(candidates: list[_Candidate]) -> str:
    return ", ".join(f"`{candidate.path.name}`" for candidate in candidates)
