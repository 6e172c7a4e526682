"""Reads sequences of different lengths from a NumPy `.npz` file. Nothing is ever unpickled."""

import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from netrun.errors import NetrunError, did_you_mean

LENGTHS = "lengths"

_SAVE_HELP = "save with `np.savez(file, data=np.concatenate(sequences), lengths=lengths, ...)`"


@dataclass(frozen=True)
class SequenceSet:
    lengths: np.ndarray
    per_step: dict[str, np.ndarray]
    """Arrays with the steps of all sequences end to end."""
    per_sequence: dict[str, np.ndarray]


def read_sequences(path: Path, names: Sequence[str]) -> SequenceSet:
    """Return the arrays of these names. The first holds the sequences, and the others labels."""
    arrays = _read_arrays(path, [*names, LENGTHS])
    lengths = _checked_lengths(path, arrays.pop(LENGTHS))
    count, total, first = len(lengths), int(lengths.sum()), arrays[names[0]]
    is_padded = first.ndim > 1 and len(first) == count and first.shape[1] >= lengths.max()
    if not is_padded and first.shape[:1] != (total,):
        raise NetrunError(
            f"`{names[0]}` in `{path}` has the shape {first.shape}, which does not fit `{LENGTHS}`",
            help=f"the sequences are either end to end, as ({total}, ...), "
            f"or padded, as ({count}, {lengths.max()} or more, ...)",
        )

    found = SequenceSet(lengths, {}, {})
    for name, array in arrays.items():
        if is_padded and array.shape[:2] == first.shape[:2]:
            array = array[np.arange(first.shape[1]) < lengths[:, None]]
        if array.shape[:1] not in ((count,), (total,)):
            raise NetrunError(
                f"`{name}` in `{path}` has the shape {array.shape}, "
                f"for {count:,} sequences with {total:,} steps in all",
                help=f"give one entry for each sequence, or one for each step as `{names[0]}` does",
            )
        kind = found.per_step if len(array) == total else found.per_sequence
        kind[name] = _finite_floats(array, lengths, f"`{name}` in `{path}`")
    return found


def _read_arrays(path: Path, names: Sequence[str]) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {name: _read_array(archive, name, path) for name in names}
    except NetrunError:
        raise  # It is a RuntimeError too, but says nothing of damage.
    except OSError as error:
        raise NetrunError(f"cannot read `{path}`: {error.strerror or error}") from error
    # RuntimeError is zipfile's answer to a password or to an unknown compression.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        message = f"`{path}` is not a NumPy .npz file, or is damaged: {error}"
        raise NetrunError(message, help=_SAVE_HELP) from error


def _read_array(archive: np.lib.npyio.NpzFile, name: str, path: Path) -> np.ndarray:
    if name not in archive.files:
        held = ", ".join(f"`{other}`" for other in archive.files[:10]) or "nothing"
        rule = _SAVE_HELP if name == LENGTHS else "name each top after an array"
        raise NetrunError(
            f"`{path}` has no array `{name}`",
            help=did_you_mean(name, archive.files) or f"it holds {held}; {rule}",
        )
    try:
        array = np.asarray(archive[name])
    except (ValueError, tokenize.TokenError) as error:
        message = f"`{name}` in `{path}` is not a plain array: {error}"
        raise NetrunError(message, help=_SAVE_HELP) from error
    if array.dtype.kind not in "biuf":
        raise NetrunError(
            f"`{name}` in `{path}` holds {array.dtype}, not real numbers",
            help="number classes from 0, as `np.unique(labels, return_inverse=True)[1]` does",
        )
    return array


def _checked_lengths(path: Path, lengths: np.ndarray) -> np.ndarray:
    if lengths.shape[:1] != (lengths.size,) or not lengths.size:
        message = f"`{LENGTHS}` in `{path}` has the shape {lengths.shape}"
        raise NetrunError(message, help="give one number for each sequence")
    lengths = lengths.ravel().astype(float)
    is_valid = (lengths >= 1) & (lengths < 2**31) & (lengths == np.floor(lengths))
    if not is_valid.all():
        number = is_valid.argmin()
        raise NetrunError(
            f"sequence {number} of `{path}` has the length {lengths[number]:g}",
            help="a length is a whole number of steps, at least 1",
        )
    # The shapes could then not tell a step's features from padding, nor steps from sequences.
    if lengths.max() == 1:
        raise NetrunError(f"every sequence in `{path}` has the length 1")
    return lengths.astype(np.int64)


def _finite_floats(array: np.ndarray, lengths: np.ndarray, what: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        floats = array.astype(np.float32, copy=False)
    is_finite = np.isfinite(floats).all(tuple(range(1, array.ndim)))
    if not is_finite.all():
        row = is_finite.argmin()
        number = row if len(array) == len(lengths) else lengths.cumsum().searchsorted(row, "right")
        raise NetrunError(
            f"{what} holds NaN or infinity, first in sequence {number}",
            help="fill the gaps in the data. Only padding may hold such values",
        )
    return floats
