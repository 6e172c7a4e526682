import json
from pathlib import Path

import pytest
from google.protobuf import text_format

from netrun.runs import prepare


@pytest.mark.parametrize(
    ("setting", "text", "count"),
    [
        ("base_lr=0.5", "base_lr: 0.5", 1),
        ("solver.max_iter=1e4", "max_iter: 10000", 1),
        ("type=Adam", 'type: "Adam"', 1),
        ("stepvalue=[3, 5]", "stepvalue: 3 stepvalue: 5", 1),
        ("snapshot_format=hdf5", "snapshot_format: HDF5", 1),
        ("display=", "display", 0),
        ("batch_size=9", "batch_size: 9", 2),
        ("test.batch_size=9", "batch_size: 9", 1),
        ("t*.shuffle=True", "shuffle: true", 2),
        ("mirror=true", "transform_param { mirror: true }", 2),
        ("score.inner_product_param.num_output=7", "num_output: 7", 1),
        ("score.weight_filler.type=msra", 'weight_filler { type: "msra" }', 1),
        ("score.bias_filler={value: 2}", "bias_filler { value: 2", 1),
        ("score.param.0.lr_mult=0", "param { lr_mult: 0", 1),
        ("loss.ignore_label=-1", "loss_param { ignore_label: -1 }", 1),
        ("top_k=2", "accuracy_param { top_k: 2 }", 1),
        ('train.source=a" batch_size: "9', r'source: "a\" batch_size: \"9"', 1),
    ],
)
def test_a_setting_reaches_its_field(project, setting, text, count):
    recipe = prepare("solver.prototxt", [setting])
    messages = (recipe.param, recipe.train.spec)
    found = " ".join(text_format.MessageToString(x, as_one_line=True) for x in messages)
    assert found.count(text) == count


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("lr=0.1", "did you mean `base_lr`"),
        ("scor.num_output=3", "did you mean `score`"),
        ("score.num_outputs=3", "did you mean `num_output`"),
        ("base_lr=fast", "takes a number"),
        ("max_iter=1.5", "takes a whole number"),
        ("batch_size=-1", "from 0"),
        ("'base_lr=1 momentum: 2'", "takes a number"),
        ("backend=sql", "one of LEVELDB"),
        ("score.param.lr_mult=0", "`param.0.lr_mult`"),
        ("holdout=0.2", "needs `backend: AUTO`"),
        ("base_lr.x=1", "no settings inside"),
        ("lr_policy=fxied", "did you mean `fixed`"),
    ],
)
def test_a_wrong_setting_is_explained(project, setting, message):
    assert message in project.run(f"train block.prototxt {setting}", 1).stderr


@pytest.mark.parametrize(("interval", "tests"), [(0, 0), (1, 5)])
def test_settings_decide_which_tests_run(project, interval, tests):
    log = project.run(f"train solver.prototxt test_interval={interval}").stderr
    assert log.count("Testing net") == tests


def test_a_solver_files_run_resumes_from_its_own_snapshot_only(project, tmp_path, monkeypatch):
    project.run("train solver.prototxt")
    monkeypatch.chdir(tmp_path)
    project.run("train --resume project/runs/001-solver max_iter=6")
    monkeypatch.chdir("project")
    assert Path("solver_iter_6.solverstate").is_file()
    assert Path("runs/001-solver/train.log").read_text().count("Starting Optimization") == 2
    project.run("train solver.prototxt max_iter=6")
    assert "overwritten" in project.run("train --resume runs/001-solver", 1).stderr


def test_a_run_that_was_killed_before_any_snapshot_starts_again(project):
    project.run("train block.prototxt snapshot_after_train=false")
    log = project.run("train --resume").stderr
    assert "has no snapshot" in log
    assert "Iteration 0, lr" in log


def test_a_failed_resume_leaves_the_run_as_it_was(project):
    project.run("train block.prototxt --data set")
    project.write_set("other", zeros=1)
    before = Path("runs/001-block/net.prototxt").read_text()
    assert "history blobs" in project.run("train --resume type=Adam", 1).stderr
    assert "not trained on" in project.run("train --resume --data other", 1).stderr
    assert Path("runs/001-block/net.prototxt").read_text() == before


def test_a_run_of_only_the_four_basic_files_is_scored_and_resumed(project):
    project.run("train solver.prototxt snapshot_prefix=early")
    run = Path("runs/007-block")
    run.mkdir()
    (run / "net.prototxt").write_text(Path("block.prototxt").read_text())
    (run / "directory.txt").write_text(f"{Path.cwd()}\n")
    (run / "weights.caffemodel").write_bytes(Path("early_iter_4.caffemodel").read_bytes())
    for path in Path().glob("early_iter_4.*"):
        path.rename(run / path.name)
    assert project.accuracy() == project.accuracy("test --data set") == 0.7
    assert "Iteration 4, lr" in project.run("train --resume max_iter=5").stderr


def test_results_as_json(project):
    trained = json.loads(project.run("train block.prototxt --json").stdout)
    assert (trained["iteration"], trained["finished"]) == (4, True)
    assert Path(trained["weights"]).parent.samefile("runs/001-block")
    tested = json.loads(project.run("test --json --best batch_size=3").stdout)
    assert Path(tested["weights"][0]).name == "best.caffemodel"
    assert [x["tests"][0]["accuracy"] for x in (trained, tested)] == pytest.approx([0.7, 0.7])
    timed = json.loads(project.run("time bare.prototxt -iterations 1 --json").stdout)
    assert [layer["name"] for layer in timed["layers"]] == ["train", "score", "loss"]
