"""Weights and solver states in Caffe's HDF5 layout. Importing this imports h5py, which is slow."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from netrun.errors import NetrunError
from netrun.formats.atomic import atomic_write
from netrun.formats.stored import Arrays, StoredBlob, Unread, Weights, change_detector
from netrun.formats.weights import array_from_blob, blob_from_array
from netrun.proto.caffe_pb2 import SolverState

log = logging.getLogger("netrun")

_BLOB_NUMBER = re.compile(r"0|[1-9][0-9]{0,4}")
# The attribute that holds the name of a layer whose group cannot bear it.
_LAYER_NAME = "layer_name"
# A little over what gzip can reach. Past it, a dataset only claims its size.
_MOST_COMPRESSION = 1100


def write_hdf5_weights(
    path: str | os.PathLike[str], layers: Mapping[str, Mapping[int, Arrays]]
) -> None:
    """Write each layer's params, by their numbers, as `data/<layer>/<number>` and `diff/...`."""
    with atomic_write(path) as stream, h5py.File(stream, "w") as file:
        file.create_group("data")
        for position, (name, params) in enumerate(layers.items()):
            plain = _is_group_name(name)
            group = name if plain else f"netrun layer {position}"
            file["data"].create_group(group)
            if not plain:
                file["data"][group].attrs[_LAYER_NAME] = np.bytes_(name.encode())
            for number, (data, diff) in params.items():
                file[f"data/{group}/{number}"] = data
                if diff is not None:
                    file[f"diff/{group}/{number}"] = diff
    if odd := [name for name, params in layers.items() if params and not _is_group_name(name)]:
        log.warning("Only netrun can load layers with names like `%s` from HDF5", odd[0])


def read_hdf5_weights(path: Path) -> Weights:
    """Return the blobs of each layer, by the layer's name."""
    weights: Weights = {}
    read_values = partial(_read_values, path.absolute(), change_detector(path))

    def stored(blob: h5py.Dataset) -> StoredBlob:
        return StoredBlob(Unread(blob.shape, partial(read_values, blob.name)))

    def add_layer(name: str, group: h5py.Group | h5py.Dataset) -> None:
        if isinstance(group, h5py.Group):
            name = bytes(group.attrs.get(_LAYER_NAME, name.encode())).decode()
            weights[name] = [None if x is None else stored(x) for x in _numbered_blobs(group)]

    with _opened(path, "HDF5 caffemodel") as file:
        # Caffe writes the layer `conv1/bn` as a group inside that of `conv1`.
        _member(file, "data", h5py.Group).visititems(add_layer)
    return weights


def write_solver_state(path: str | os.PathLike[str], state: SolverState) -> None:
    """Write a `.solverstate.h5`, atomically."""
    with atomic_write(path) as stream, h5py.File(stream, "w") as file:
        file["iter"] = np.array([state.iter], np.int32)
        file["current_step"] = np.array([state.current_step], np.int32)
        # Caffe reads a C string, so the terminator must be stored.
        learned_net = state.learned_net.encode()
        file["learned_net"] = np.array(learned_net, f"S{len(learned_net) + 1}")
        history = file.create_group("history")
        for number, blob in enumerate(state.history):
            history[str(number)] = array_from_blob(blob)
        if state.HasField("progress"):
            file["progress"] = np.frombuffer(state.progress, np.uint8)
            file["progress_version"] = np.array([state.progress_version], np.int32)


def read_solver_state(path: str | os.PathLike[str]) -> SolverState:
    """Return the state in a `.solverstate.h5`."""
    with _opened(Path(path), "HDF5 solver state") as file:
        state = SolverState(
            iter=_member(file, "iter", h5py.Dataset)[()].item(),
            current_step=_member(file, "current_step", h5py.Dataset)[()].item(),
        )
        if "learned_net" in file:
            state.learned_net = _member(file, "learned_net", h5py.Dataset).asstr("utf-8")[()]
        for number, blob in enumerate(_numbered_blobs(_member(file, "history", h5py.Group))):
            if blob is None:
                raise ValueError(f"it has no `history/{number}`")
            state.history.append(blob_from_array(blob[()]))
        if "progress" in file:
            state.progress = _member(file, "progress", h5py.Dataset)[()].tobytes()
            state.progress_version = _member(file, "progress_version", h5py.Dataset)[()].item()
    return state


def _is_group_name(name: str) -> bool:
    return name not in ("", ".") and "/" not in name and "\0" not in name


@contextmanager
def _opened(path: Path, what: str) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r") as file:
            yield file
    except NetrunError:
        raise
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, AttributeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise NetrunError(f"cannot read `{path}`: {os.strerror(error.errno)}") from None
        raise NetrunError(f"`{path}` is not a valid {what}: {error}") from None


def _member(file: h5py.File, name: str, kind: type) -> h5py.HLObject:
    if not isinstance(member := file.get(name), kind):
        raise ValueError(f"it has no {kind.__name__.lower()} `{name}`; it holds {list(file)}")
    _check_contained(member, file)
    return member


def _check_contained(member: h5py.HLObject, parent: h5py.Group) -> None:
    """HDF5 lets a dataset stand for any other file, which would then end up in the weights."""
    is_dataset = isinstance(member, h5py.Dataset)
    if member.id.fileno != parent.id.fileno or (
        is_dataset and (member.external or member.is_virtual)
    ):
        raise ValueError(f"`{member.name}` refers to another file")
    if is_dataset and member.nbytes > _MOST_COMPRESSION * (member.id.get_storage_size() + 1024):
        raise ValueError(f"`{member.name}` lacks the values of its shape {member.shape}")


def _numbered_blobs(group: h5py.Group) -> list[h5py.Dataset | None]:
    blobs = {
        int(name): member
        for name, member in group.items()
        if isinstance(member, h5py.Dataset) and _BLOB_NUMBER.fullmatch(name)
    }
    for blob in blobs.values():
        if blob.dtype.kind not in "iuf" or blob.shape is None:
            raise ValueError(f"`{blob.name}` is not an array of real numbers")
        _check_contained(blob, group)
    return [blobs.get(number) for number in range(max(blobs, default=-1) + 1)]


def _read_values(
    path: Path, check_unchanged: Callable[[], None], name: str, out: np.ndarray
) -> None:
    check_unchanged()
    with _opened(path, "HDF5 caffemodel") as file:
        if out.size:
            file[name].read_direct(out.reshape(file[name].shape))
