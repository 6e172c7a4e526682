"""Keeps a run from being tested on records that it was trained on.

Which records are held out depends on the whole set, so a change to the data or to `holdout` may
move some across. A run therefore keeps a fingerprint of each record that it has trained on.
"""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from netrun.data.sets.base import Examples
from netrun.data.sets.source import open_for, part_of
from netrun.errors import NetrunError
from netrun.formats.atomic import atomic_write
from netrun.logs import log
from netrun.proto.caffe_pb2 import TEST, DataParameter
from netrun.runs.fitting import auto_layers
from netrun.runs.folder import Run, file_digest
from netrun.runs.own_data import ONE_FILE_BLOCKS
from netrun.solver import Recipe

_FINGERPRINT = np.dtype("<u8")
_HELP = (
    "undo the change, or start a new run. "
    "To score new records, keep them apart and give them to `netrun test --data`"
)


def check_held_out(run: Run, recipe: Recipe) -> np.ndarray:
    """Refuse held-out records that the run was trained on, and warn of others that would test it.

    Return the fingerprints of all that it was trained on, or would be with this recipe.
    """
    file = run.trained_on_file
    known = np.fromfile(file, _FINGERPRINT) if file.is_file() else np.empty(0, _FINGERPRINT)
    trained = [known, *_unchanged_files(recipe, known)]
    for param, examples, tested, is_divided in _test_parts(recipe):
        if not (is_divided or known.size):
            continue
        prints = _fingerprints(examples.contents())
        trained.append(np.delete(prints, tested))
        if not (leaked := tested[np.isin(prints[tested], known)]).size:
            continue
        overlap = (
            f"the run was trained on {leaked.size:,} of the {tested.size:,} records to test on, "
            f"such as {examples.describe(leaked[0])}"
        )
        if is_divided:
            raise NetrunError(
                f"`{param.source}` or its `holdout` has changed: {overlap}",
                help=_HELP,
            )
        log.warning("The scores flatter the net: %s.", overlap)
    return np.unique(np.concatenate(trained))


def note_trained_on(run: Run, fingerprints: np.ndarray) -> None:
    if fingerprints.size:
        with atomic_write(run.trained_on_file) as file:
            file.write(fingerprints.tobytes())


def _unchanged_files(recipe: Recipe, known: np.ndarray) -> Iterator[np.ndarray]:
    """A text or a file of sequences is known as a whole: by its name, and by its division."""
    layers = (x for spec in recipe.specs for x in spec.layer if x.type in ONE_FILE_BLOCKS)
    blocks = (getattr(layer, ONE_FILE_BLOCKS[layer.type]) for layer in layers)
    for source, holdout in {(x.source, x.holdout) for x in blocks if x.holdout}:
        if os.path.isfile(source):  # noqa: PTH113
            name, division = os.path.normpath(source), f"{file_digest(Path(source))} {holdout}"
            prints = _fingerprints([name.encode(), division.encode()])
            if prints[0] in known and prints[1] not in known:
                raise NetrunError(
                    f"`{source}` or its `holdout` has changed, so the run may have been trained "
                    "on what would now test it",
                    help=_HELP,
                )
            yield prints


def _test_parts(recipe: Recipe) -> Iterator[tuple[DataParameter, Examples, np.ndarray, bool]]:
    """Yield each source, its records, those that TEST reads, and whether those are held out."""
    params = (layer.data_param for layer in auto_layers(recipe.specs))
    place = recipe.train.place
    for param in {(x.source, x.holdout): x for x in params}.values():
        # While the recipe holds the set, its nets need not read it again.
        recipe.data = data = open_for(param, place.find(param.source, "data"))
        examples, tested = part_of(data, param.holdout, TEST, place)
        yield param, examples, tested, len(tested) < examples.size


def _fingerprints(contents: Iterable[bytes]) -> np.ndarray:
    """Equal records are told apart by their order, since they may rightly lie on both sides."""
    copies: Counter[bytes] = Counter()
    prints = bytearray()
    for content in contents:
        digest = hashlib.sha256(content).digest()[:8]
        copies[digest] += 1
        prints += hashlib.sha256(b"%b%d" % (digest, copies[digest])).digest()[:8]
    return np.frombuffer(prints, _FINGERPRINT)
