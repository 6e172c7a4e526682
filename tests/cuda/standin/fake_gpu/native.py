"""Compiles C++ with g++, once for each text."""

import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from fake_gpu import require

HERE = Path(__file__).parent
FLAGS = (
    "-shared -fPIC -pipe -w -fno-exceptions -fcf-protection=none -U_FORTIFY_SOURCE -nodefaultlibs"
)
LIBRARIES = ["-lm", "-lc", "-lgcc"]


class CompileException(Exception):
    pass


def build(source, *options):
    """Return the path of a shared library."""
    folder = Path(tempfile.gettempdir(), f"netrun-standin-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    require(folder.lstat().st_uid == os.getuid(), f"{folder} belongs to another user")
    command = ["g++", *FLAGS.split(), "-x", "c++", "-", "-x", "none", *options, *LIBRARIES]
    library = folder / f"{hashlib.sha256(repr([source, command]).encode()).hexdigest()[:32]}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch, library.name)
            run = subprocess.run(
                [*command, "-o", built], input=source.encode(), capture_output=True
            )
            if run.returncode:
                raise CompileException(run.stderr.decode())
            built.replace(library)
    return str(library)
