import threading

import pytest

from netrun.runs import Training, autosave, prepare


def snapshots(training):
    files = training.run.folder.glob("*_iter_*")
    return sorted(path.name.partition("_iter_")[2] for path in files)


@pytest.mark.parametrize(("every", "kept"), [(0, [3]), (2, [2, 3])])
def test_only_the_latest_automatic_snapshot_stays(project, every, kept):
    training = Training(prepare("block.prototxt", [f"snapshot={every}"]))
    saver = autosave.Autosave(training.solver)
    with saver:
        for _ in range(3):
            saver.ask()
            training.solver.step(1)
    assert snapshots(training) == [f"{n}.{x}" for n in kept for x in ("caffemodel", "solverstate")]


def test_a_run_that_crashes_resumes_from_the_clocks_snapshot(project, monkeypatch):
    monkeypatch.setattr(autosave, "INTERVAL", 0.001)
    training, asked = Training(prepare("block.prototxt")), threading.Event()
    solver, request = training.solver, training.solver.request_snapshot
    solver.request_snapshot = lambda: (request(), asked.set())

    def crash_later():
        assert asked.wait(30)
        if solver.iter == 2:
            raise MemoryError

    solver.add_callback(crash_later, tuple)
    with pytest.raises(MemoryError):
        training.solve()
    assert "Resuming from" in project.run("train --resume").stderr
