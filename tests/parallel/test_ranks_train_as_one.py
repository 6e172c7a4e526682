"""Real ranks under `mpiexec`, against one process that accumulates as many batches."""

import pickle
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from netrun.backends.cpu.pool import thread_count

SCRIPT = Path(__file__).with_name("jobs.py")
jobs = SimpleNamespace(**runpy.run_path(str(SCRIPT)))

RESUMED = [f"{job}@{job}2_iter_{n}.solverstate" for n in (3, 5) for job in ("random", "stream")]
# This state is saved straight after a `restore`.
RESUMED.insert(2, "random@random2again_iter_3.solverstate")
LENET_FROM_TWO = "lenet@lenet2_iter_3.solverstate"
NAMES = {2: [*jobs.JOBS, *RESUMED], 4: ["lenet", "clipping", LENET_FROM_TWO, *RESUMED[:2]]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path := tmp_path_factory.mktemp("ranks"))
        jobs.write_data()
        yield path


@pytest.fixture(scope="module")
def results(mpiexec, folder):
    """`results(ranks, name)` is what each rank got from that job."""
    found = {}
    for ranks, names in NAMES.items():
        with mpiexec(ranks, SCRIPT, *names, cwd=folder) as job:
            output, _ = job.communicate(timeout=300)
        assert job.returncode == 0, output
        found[ranks] = [pickle.loads(Path(f"{r}of{ranks}").read_bytes()) for r in range(ranks)]
    return lambda ranks, name: [each[name] for each in found[ranks]]


@pytest.mark.parametrize(
    ("ranks", "name"),
    [
        *((2, job) for job in ("lenet", "clipping", "adam", "accumulating", "buckets", "compiled")),
        *((2, job) for job in jobs.ON_RANK_0),
        *((4, job) for job in ("lenet", "clipping", LENET_FROM_TWO)),
    ],
)
def test_ranks_equal_one_process_with_that_iter_size(results, ranks, name):
    alone, together = jobs.run(name, iter_size=ranks), results(ranks, name)[0]
    assert_allclose(together["weights"], alone["weights"], atol=2e-6)
    assert_allclose(together["scores"], alone["scores"], rtol=1e-5)
    # The closing loss is of one batch on each rank, whatever `iter_size` is.
    assert_allclose(together["losses"][:-1], alone["losses"][:-1], rtol=1e-5)


@pytest.mark.parametrize(("ranks", "name"), [(n, name) for n in NAMES for name in NAMES[n]])
def test_ranks_stay_equal_bit_for_bit(results, ranks, name):
    first, *others = results(ranks, name)
    assert np.isfinite(first["weights"]).all()
    for other in others:
        assert_array_equal(other["weights"], first["weights"])
        assert other["scores"] == first["scores"]


@pytest.mark.parametrize("name", RESUMED)
def test_a_resumed_run_equals_an_unbroken_one(results, name):
    unbroken = results(2, name.partition("@")[0])
    assert_array_equal(results(2, name)[0]["weights"], unbroken[0]["weights"])


@pytest.mark.parametrize("ranks", NAMES)
def test_ranks_take_records_in_turn(results, ranks):
    for rank, result in enumerate(results(ranks, "lenet")):
        fifth_batch = rank + ranks * np.arange(4 * jobs.BATCH, 5 * jobs.BATCH)
        assert_array_equal(result["blobs"]["label"], fifth_batch % jobs.RECORDS % 10)


def test_running_statistics_are_of_all_ranks_batches(results):
    # Six iterations and the closing loss make seven passes.
    records = np.arange(7 * 2 * jobs.BATCH).reshape(7, -1) % jobs.RECORDS
    means = 0.004 * jobs.pixels(jobs.RECORDS)[records].reshape(7, -1).mean(axis=1)
    shares = 0.999 ** np.arange(7)[::-1]
    total, _, weight = results(2, "statistics")[0]["weights"][:3]
    assert_allclose([total, weight], [shares @ means, shares.sum()], rtol=1e-5)


def test_streams_stay_whole(results):
    rows = [result["blobs"]["row"].tolist() for result in results(2, "stream")]
    # Of the 11 batches, rank 1 starts at number 5.
    assert rows == [[16, 17, 18, 19], [36, 37, 38, 39]]


@pytest.mark.parametrize(
    ("ranks", "name", "expected"),
    [
        pytest.param(2, "lenet", [[0, 1, 2], [3, 4, 5]], id="whole-set"),
        pytest.param(4, "lenet", [[0, 1], [2, 3], [4, 5], []], id="idle-rank"),
        pytest.param(2, "accumulating", [[0, 1, 2], [3, 4]], id="test_iter"),
        pytest.param(2, "stream", [[0, 1, 2], []], id="streams-are-not-cut"),
    ],
)
def test_each_of_three_tests_is_divided(results, ranks, name, expected):
    assert [result["test_batches"] for result in results(ranks, name)] == [3 * x for x in expected]


@pytest.mark.parametrize(("ranks", "name"), [(2, "random"), (4, RESUMED[0])])
def test_dropout_differs_between_ranks(results, ranks, name):
    masks = {(result["blobs"]["kept"] == 0).tobytes() for result in results(ranks, name)}
    assert len(masks) == ranks


@pytest.mark.parametrize(("name", "cut"), [("lenet", False), ("buckets", True), ("compiled", True)])
def test_only_large_gradients_leave_during_the_backward_pass(results, name, cut):
    assert bool(results(2, name)[0]["early_sums"]) == cut


def test_ranks_share_the_cores(results, monkeypatch):
    monkeypatch.delenv("NETRUN_THREADS", raising=False)
    assert results(2, "threads") == [max(thread_count() // 2, 1)] * 2
