import shutil
from pathlib import Path

import pytest

from netrun.formats.prototxt import read_prototxt
from netrun.proto.caffe_pb2 import NetParameter
from netrun.runs import inputs


def files(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.parametrize(
    ("name", "snapshots"),
    [("bare", "runs/001-bare"), ("block", "runs/001-block"), ("solver", ".")],
)
def test_each_kind_of_file_trains_and_is_scored_on_its_whole_test_set(project, name, snapshots):
    assert project.run(f"train {name}.prototxt --max-iter 3").stdout == ""
    assert Path(snapshots, f"{name}_iter_3.solverstate").is_file()
    kept = {"directory.txt", "net.prototxt", "train.log", "weights.caffemodel"}
    assert kept <= set(files(f"runs/001-{name}"))
    assert project.accuracy() == 0.7


def test_compiled_lenet_learns_from_any_directory(project, monkeypatch):
    monkeypatch.setenv("NETRUN_BACKEND", "compiled")
    log = project.run("train configs/lenet.prototxt --max-iter 20").stderr
    assert "uses the bundled one" in log
    assert "beside the prototxt" not in log
    assert str(inputs.BUNDLED) not in Path("runs/001-lenet/net.prototxt").read_text()
    assert project.accuracy() > 0.6


def test_a_copy_of_a_bundled_config_finds_the_sample(project):
    shutil.copy(inputs.BUNDLED / "lenet.prototxt", "mine.prototxt")
    layer = inputs.read_recipe("mine.prototxt").train.spec.layer[0]
    assert Path(layer.data_param.source).parent == inputs.BUNDLED / "mnist-sample"


def test_own_config_wins_over_the_bundled_one(project):
    Path("configs").mkdir()
    shutil.copy("block.prototxt", "configs/lenet.prototxt")
    assert "Solving tiny" in project.run("train configs/lenet.prototxt").stderr


def test_a_bare_net_states_its_defaults(project):
    log = project.run("train bare.prototxt --max-iter 1").stderr
    assert 'base_lr: 0.01 display: 100 max_iter: 1 lr_policy: "fixed" momentum: 0.9' in log


def test_the_latest_run_is_scored_on_the_data_it_was_given(project):
    project.write_set("other set", zeros=2)
    Path("runs/2024-of-another-tool").mkdir(parents=True)
    project.run("train solver.prototxt")
    project.run("train block.prototxt --data 'other set'")
    assert project.accuracy() == 0.2
    assert project.accuracy("test runs/001-solver") == 0.7
    assert project.accuracy("test runs/002-block --data set") == 0.7


@pytest.mark.parametrize(
    ("moved", "run"),
    [
        pytest.param("project/runs/001-solver", "moved", id="the-run-alone"),
        pytest.param("project", "moved/runs/001-solver", id="the-whole-project"),
    ],
)
def test_a_run_is_scored_after_a_move_and_without_its_sources(
    project, tmp_path, monkeypatch, moved, run
):
    project.run("train solver.prototxt")
    for path in [*Path().glob("*.prototxt"), *Path().glob("solver_iter_*")]:
        path.unlink()
    monkeypatch.chdir(tmp_path)
    Path(moved).rename("moved")
    assert project.accuracy(f"test {run}") == 0.7
    assert Path.cwd() == tmp_path


def test_data_beside_the_prototxt_is_found_again(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project.run("train project/solver.prototxt")
    assert project.accuracy() == 0.7


def test_a_run_keeps_separate_test_nets(project):
    project.write_set("second", zeros=4)
    Path("second.prototxt").write_text(project.net.replace('"set/', '"second/'))
    project.write_solver('test_net: "second.prototxt" test_iter: [1, 1] test_interval: 9')
    project.run("train solver.prototxt")
    lines = [line for line in project.run("test").stdout.splitlines() if "loss" not in line]
    assert lines == ["test net #0", "accuracy = 0.4", "test net #1", "accuracy = 0.7"]


def test_a_run_has_weights_even_without_snapshots(project):
    project.write_solver("snapshot_after_train: false")
    project.run("train solver.prototxt")
    assert not list(Path().rglob("*_iter_*"))
    assert project.accuracy() == 0.7


def test_training_a_runs_net_again_repeats_it_in_a_new_folder(project):
    project.run("train solver.prototxt")
    project.run("train runs/001-solver/net.prototxt")
    first, second = Path("solver_iter_4.caffemodel"), Path("runs/002-net/net_iter_4.caffemodel")
    assert first.read_bytes() == second.read_bytes()


def test_a_solver_file_trains_where_no_run_can_be_kept(project):
    Path("runs").write_text("a file of the user's")
    assert "will need the net and its weights" in project.run("train solver.prototxt").stderr
    assert Path("solver_iter_4.caffemodel").is_file()
    assert "cannot make a folder" in project.run("train block.prototxt", status=1).stderr


def test_a_failed_run_is_not_passed_over_in_silence(project):
    project.run("train block.prototxt")
    Path("wild.prototxt").write_text(project.net.replace("data: [1, 0]", "data: [nan, 0]"))
    assert "starting from layer `score`" in project.run("train wild.prototxt", status=1).stderr
    message = project.run("test", status=1).stderr
    assert "002-wild` has no weights" in message
    assert "001-block" in message


def test_net_and_weights_are_scored_whole_or_by_batches(project):
    project.run("train solver.prototxt")
    weights = "solver_iter_4.caffemodel"
    assert project.accuracy(f"test bare.prototxt {weights}") == 0.7
    assert project.accuracy(f"test solver.prototxt --weights {weights}") == 0.7
    assert project.accuracy(f"test bare.prototxt {weights} --iterations 2") == 7 / 8


def test_snapshot_and_weights_displace_the_solvers_weights(project):
    project.run("train solver.prototxt")
    project.write_solver('weights: "lost.caffemodel"')
    log = project.run(
        "train solver.prototxt -snapshot solver_iter_4.solverstate -max_iter 6"
    ).stderr
    assert "Iteration 4, lr" in log
    assert "Iteration 0" not in log
    log = project.run("train solver.prototxt -weights solver_iter_4.caffemodel").stderr
    assert "Finetuning from solver_iter_4.caffemodel" in log


@pytest.mark.parametrize(
    ("flags", "stages", "level"),
    [("", ["own"], 3), ("-stage a,b", ["own", "a", "b"], 3), ("-level -2", ["own"], -2)],
)
def test_stage_and_level_reach_the_train_net(project, flags, stages, level):
    rules = "".join(f'stage: "{stage}" ' for stage in stages)
    extra = (
        'layer { name: "extra" type: "Accuracy" bottom: "score" bottom: "label" top: "extra" '
        f"include {{ {rules} min_level: {level} max_level: {level} }} }}"
    )
    Path("bare.prototxt").write_text(project.net + extra)
    project.write_solver('train_state { stage: "own" level: 3 }')
    assert "#0: extra = 1" in project.run(f"train solver.prototxt {flags}").stderr
    saved = read_prototxt("runs/001-solver/net.prototxt", NetParameter)[0].solver.train_state
    assert (saved.stage, saved.level) == (stages, level)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("train", 2, "Give one FILE"),
        ("train bare.prototxt -solver solver.prototxt", 2, "Give one FILE"),
        ("train -solver", 2, "requires an argument"),
        ("train -sovler solver.prototxt", 2, "--solver"),
        ("trian", 2, "No such command"),
        ("train block.prototxt -weights a -snapshot b", 2, "not both"),
        ("train block.prototxt -sigint_effect pause", 2, "'stop', 'snapshot', 'none'"),
        ("train blok.prototxt", 1, "did you mean `block.prototxt`"),
        ("train configs/lenet", 1, "did you mean `configs/lenet.prototxt`"),
        ("train lenet", 1, "comes with netrun is `configs/lenet.prototxt`"),
        ("train tdnn.prototxt", 1, "comes with netrun is `configs/tdnn.prototxt`"),
        ("train set", 1, "`set` is a folder"),
        ("train block.prototxt --data lost", 1, "cannot find the data `lost`"),
        ("train block.prototxt -weights lost", 1, "cannot find the weights file `lost`"),
        ("train block.prototxt -snapshot lost", 1, "cannot read `lost`"),
        ("train deploy.prototxt --data set", 1, "has no Data layer"),
        ("train deploy.prototxt", 1, "no data layer"),
        ("test", 1, "there is no run"),
        ("test set", 1, "is not a run's folder"),
        ("test bare.prototxt", 2, "with its weights"),
        ("test -model bare.prototxt", 2, "Give the weights"),
        ("test deploy.prototxt any.caffemodel", 1, "no data layer"),
        ("time -model solver.prototxt", 1, "describes a solver, not a net"),
        ("time bare.prototxt -iterations 0", 2, "--iterations"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing_behind(project, line, status, message):
    Path("deploy.prototxt").write_text('input: "data" input_shape { dim: 1 }')
    before = files(".")
    assert message in project.run(line, status).stderr
    assert files(".") == before


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("train runs/001-block", "runs/001-block/net.prototxt"),
        ("time runs/001-block", "runs/001-block/net.prototxt"),
        (
            "train block.prototxt -snapshot runs/001-block",
            "runs/001-block/block_iter_4.solverstate",
        ),
        ("train block.prototxt -weights runs/001-block", ".caffemodel`?"),
        ("test runs/001", "runs/001-block`?"),
        ("sample runs/001", "runs/001-block`?"),
    ],
)
def test_a_run_given_in_the_wrong_form_gets_the_right_one(project, line, meant):
    project.run("train block.prototxt")
    assert str(Path(meant)) in project.run(line, status=1).stderr.partition("did you mean")[2]


@pytest.mark.parametrize(("max_iter", "is_idle"), [(3, True), (4, True), (5, False)])
def test_resuming_a_finished_run_says_that_nothing_is_left(project, max_iter, is_idle):
    project.run("train solver.prototxt")
    line = f"train solver.prototxt -snapshot solver_iter_4.solverstate -max_iter {max_iter}"
    assert ("has reached `max_iter`" in project.run(line).stderr) == is_idle
