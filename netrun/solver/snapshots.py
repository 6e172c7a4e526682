"""Caffe's pairs of caffemodel and solverstate."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path, PureWindowsPath

from netrun.blob import describe_shape
from netrun.cell import Cell
from netrun.errors import NetrunError
from netrun.formats.atomic import written_together
from netrun.formats.diagnostics import Place
from netrun.formats.weights import array_from_blob, blob_from_array, read_binary, write_binary
from netrun.formats.wire import MAX_MESSAGE_BYTES
from netrun.logs import log
from netrun.net import Net, progress
from netrun.net import weights as weight_io
from netrun.parallel import Team
from netrun.proto.caffe_pb2 import SolverParameter, SolverState


def resolve_prefix(param: SolverParameter, solver_file: Path) -> str:
    """Return what the snapshots' names start with. The solver's name fills in what is missing."""
    if not param.HasField("snapshot_prefix"):
        return str(solver_file.with_suffix(""))
    # Unlike Path.is_dir, os.path.isdir never raises, and does not take "" for ".".
    if os.path.isdir(param.snapshot_prefix):  # noqa: PTH112
        return str(Path(param.snapshot_prefix, solver_file.stem))
    return param.snapshot_prefix


def check_writable(prefix: str, place: Place) -> None:
    probe = Path(f"{prefix}_iter_")
    try:
        tempfile.TemporaryFile(prefix=probe.name, dir=probe.parent).close()
    except (OSError, ValueError) as error:
        missing = isinstance(error, FileNotFoundError)
        raise place.at("snapshot_prefix").error(
            f"cannot write snapshots in `{probe.parent}`: {getattr(error, 'strerror', error)}",
            help=f"{'create the folder, or ' * missing}set `snapshot_prefix` to another place",
        ) from None


def write(
    nets: list[Net],
    param: SolverParameter,
    state: SolverState,
    history: list[Cell],
    other_ranks: list[progress.Saved],
) -> str:
    """Write the first net's weights and the state, both or neither. Return the state's path."""
    progress.store([progress.collect([net.assembly for net in nets], 0), *other_ranks], state)
    with written_together():
        return _write_pair(nets[0], param, state, history)


def _write_pair(net: Net, param: SolverParameter, state: SolverState, history: list[Cell]) -> str:
    # The weights come first, so that a state never lacks them.
    stem = f"{param.snapshot_prefix}_iter_{state.iter}"
    hdf5 = param.snapshot_format == SolverParameter.HDF5
    if not hdf5 and not _fits_binary(net, param.snapshot_diff, state, history):
        log.warning("The snapshot is written as HDF5, because a binary one cannot exceed 2 GB.")
        hdf5 = True
    suffix, kind = (".h5", "HDF5") if hdf5 else ("", "binary proto")
    state.learned_net = f"{stem}.caffemodel{suffix}"
    log.info("Snapshotting to %s file %s", kind, state.learned_net)
    save = weight_io.save_hdf5 if hdf5 else weight_io.save
    save(net.assembly, state.learned_net, param.snapshot_diff)

    path = f"{stem}.solverstate{suffix}"
    log.info("Snapshotting solver state to %s file %s", kind, path)
    state.history.extend(blob_from_array(cell.read()) for cell in history)
    if hdf5:
        from netrun.formats.hdf5_weights import write_solver_state

        write_solver_state(path, state)
    else:
        write_binary(path, state)
    return path


def restore(path: Path, nets: list[Net], history: list[Cell], team: Team) -> SolverState:
    """Load a state's history, weights and progress. If it does not fit, nothing changes."""
    state = _read_state(path)
    if len(state.history) != len(history):
        raise NetrunError(
            f"`{path}` has {len(state.history)} history blobs, but this solver has {len(history)}",
            help="resume with the net and the solver `type` that wrote it, "
            "or start from its caffemodel as `weights`",
        )
    arrays = [array_from_blob(blob) for blob in state.history]
    for number, (array, cell) in enumerate(zip(arrays, history, strict=True)):
        # Old files pad every shape to four axes.
        if array.squeeze().shape != tuple(size for size in cell.shape if size != 1):
            raise NetrunError(
                f"history blob {number} in `{path}` is {describe_shape(array.shape)}, "
                f"but its param is {describe_shape(cell.shape)}",
                help="resume with the net that wrote it",
            )
    saved = progress.unpack(state, path)
    if state.learned_net:
        nets[0].copy_from(_find_weights(state.learned_net, path))
    for array, cell in zip(arrays, history, strict=True):
        cell.overwrite()[...] = array.reshape(cell.shape)
    if saved is not None:
        progress.resume([net.assembly for net in nets], saved, team.rank, team.size)
    return state


def _fits_binary(net: Net, diffs: bool, state: SolverState, history: list[Cell]) -> bool:
    # The allowance is for the blobs' shapes and the path of the weights.
    size = sum(cell.read().nbytes for cell in history) + 1024 * (len(history) + 8)
    size += state.ByteSize()
    return size <= MAX_MESSAGE_BYTES and weight_io.fits_caffemodel(net.assembly, diffs)


def _read_state(path: Path) -> SolverState:
    if ".caffemodel" in path.suffixes[-2:]:
        raise NetrunError(
            f"`{path}` holds weights, not a solver state",
            help="resume from the .solverstate beside it, or start from it as `weights`",
        )
    if path.suffix == ".h5":
        from netrun.formats.hdf5_weights import read_solver_state

        state = read_solver_state(path)
    else:
        state = read_binary(path, SolverState)
    if not state.HasField("iter") or min(state.iter, state.current_step) < 0:
        raise NetrunError(f"`{path}` is not a solver state: it has no valid iteration")
    # Protobuf hands back bytes for a string that is not UTF-8.
    if not isinstance(state.learned_net, str):
        raise NetrunError(f"`{path}` is not a solver state: it has no valid name for its weights")
    return state


def _find_weights(learned_net: str, state_path: Path) -> Path:
    # The file beside the state comes first: if the pair was moved, the path that it was written
    # to may by now hold the weights of another run. A Windows path splits at both kinds of slash.
    beside = state_path.parent / PureWindowsPath(learned_net).name
    for path in (beside, Path(learned_net)):
        if os.path.isfile(path):  # noqa: PTH113
            return path
    raise NetrunError(
        f"cannot find `{learned_net}`, the weights that belong to `{state_path}`",
        help="put that file in the same folder as the solver state",
    )
