import os
import shutil
import subprocess
import sys
import sysconfig
from contextlib import contextmanager

import pytest

from netrun import parallel


@pytest.fixture(scope="session")
def mpiexec():
    """Start Python with these arguments as `ranks` processes, and end them with the block."""
    pytest.importorskip("mpi4py")
    program = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    if program is None:
        pytest.skip("there is no mpiexec")

    @contextmanager
    def start(ranks, *arguments, cwd):
        command = [program, "-n", str(ranks), sys.executable, *map(str, arguments)]
        env = {"NETRUN_BACKEND": "array", "NETRUN_THREADS": "", "OPENBLAS_NUM_THREADS": "1"}
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        with subprocess.Popen(command, cwd=cwd, env=os.environ | env, text=True, **pipes) as job:
            try:
                yield job
            finally:
                # The launcher's helpers end the ranks when they lose it.
                job.kill()

    return start


@pytest.fixture(autouse=True)
def _alone_afterwards(monkeypatch):
    monkeypatch.setattr(parallel.launch, "_team", None)
    yield
    parallel.adopt(parallel.ALONE)
