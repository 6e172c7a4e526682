"""A damaged file gives a result or a clear error, within a cap on memory and time."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

# For a longer hunt: NETRUN_TEST_MUTATIONS=10000 pytest tests/safety/test_mutated_files.py -rP
COUNT = int(os.environ.get("NETRUN_TEST_MUTATIONS", "40"))
SCRIPT = Path(__file__).with_name("mutations.py")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")


def outcomes(kind, folders):
    """Return the outcome of each seed. After a crash, a new process goes on with the next."""
    found = []
    while len(found) < COUNT:
        child = subprocess.run(
            [sys.executable, SCRIPT, kind, str(len(found)), str(COUNT)],
            cwd=folders.mktemp(kind),
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )
        assert child.stdout, child.stderr
        results = [line.partition(" ")[2] for line in child.stdout.splitlines()]
        found += [result or f"ended with status {child.returncode}" for result in results]
    return found


@pytest.mark.parametrize("kind", ["prototxts", "caffemodels", "solver_states", "databases"])
def test_a_mutated_file_runs_or_is_refused(kind, tmp_path_factory):
    found = outcomes(kind, tmp_path_factory)
    print(Counter(found))
    assert {seed: x for seed, x in enumerate(found) if x not in ("ran", "refused")} == {}
    assert set(found) == {"ran", "refused"}
