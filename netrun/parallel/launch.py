"""Finds out whether this process is one of several, and starts one for each GPU."""

from __future__ import annotations

import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from typing import NoReturn

from netrun import devices, seeds
from netrun.errors import NetrunError
from netrun.logs import log
from netrun.parallel.team import ALONE, Team

# Slurm is last, because `mpiexec` inside a job starts its processes under a step of another size.
_SIZE_VARIABLES = "PMI_SIZE OMPI_COMM_WORLD_SIZE MV2_COMM_WORLD_SIZE SLURM_STEP_NUM_TASKS"
_INSTALL = "`pip install 'netrun-caffe[all]'` brings mpi4py and, on Linux and macOS, an MPI"

_team: Team | None = None


def launched_ranks() -> int:
    """Return how many processes the launcher has started, this one included."""
    sizes = (os.environ.get(name, "") for name in _SIZE_VARIABLES.split())
    return next((int(size) for size in sizes if size.isdecimal()), 1)


def current_team() -> Team:
    """Return the ranks that new solvers train with. The first call joins those of a launcher."""
    if _team is not None:
        return _team
    if (size := launched_ranks()) <= 1:
        return ALONE
    try:
        from netrun.parallel.mpi import MpiTeam
    # mpi4py raises RuntimeError if it finds no MPI library.
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        message = f"netrun was started as {size} processes, but cannot join them: {cause}"
        raise NetrunError(message, help=_INSTALL) from None
    return adopt(MpiTeam(size))


def adopt(team: Team) -> Team:
    """Make this process a member of `team`."""
    global _team
    _team = team
    seeds.set_rank(team.rank)
    log.disabled = not team.leads
    return team


def report_failure(message: str) -> None:
    """Call this before printing a fatal error, so that all ranks end and only one prints."""
    if _team is not None:
        _team.report_failure(message)


def use_gpus(numbers: Sequence[int]) -> None:
    """Give each rank on this host one of these GPUs. With no launcher, start a rank for each."""
    if len(set(numbers)) < len(numbers):
        raise NetrunError("a GPU is named twice", help="each rank needs its own, as in `-gpu 0,1`")
    if len(numbers) > 1 and launched_ranks() == 1:
        for number in numbers:
            devices.use_gpu(number)
        _start_again(len(numbers))
    local_rank = current_team().local_rank
    # A scheduler may show each rank nothing but its own GPU.
    if len(numbers) > 1 and local_rank >= len(numbers):
        raise NetrunError(f"this host has more ranks than the {len(numbers)} GPUs of `-gpu`")
    devices.use_gpu(numbers[local_rank % len(numbers)])


def _start_again(ranks: int) -> NoReturn:
    """Become `mpiexec`, running this command."""
    # The one that came with mpi4py's MPI is beside Python, perhaps off the PATH.
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if (mpiexec := shutil.which("mpiexec", path=folders)) is None:
        raise NetrunError(f"training on {ranks} GPUs needs `mpiexec`", help=_INSTALL)
    os.execv(mpiexec, [mpiexec, "-n", str(ranks), sys.executable, "-m", "netrun", *sys.argv[1:]])
