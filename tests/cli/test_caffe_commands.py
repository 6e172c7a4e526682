"""Caffe's shell commands: their flags, their log lines and their signals."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from netrun.cli import main

GLOG_LINE = re.compile(r"[IWEF]\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ \S+:\d+\] (.*)")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and terminals")


def messages(log):
    return [GLOG_LINE.fullmatch(line)[1] for line in log.splitlines()]


def start(line, **streams):
    return subprocess.Popen([sys.executable, "-m", "netrun", *line.split()], text=True, **streams)


@pytest.mark.parametrize(
    "line",
    [
        "train -solver solver.prototxt",
        "train -solver=solver.prototxt",
        "train --solver solver.prototxt",
        "--solver=solver.prototxt train",
        "-stage test -solver solver.prototxt train",
        "train -solver solver.prototxt --sigint_effect=none -sighup-effect stop",
        "train -solver solver.prototxt -weights= -snapshot '' -gpu=",
        "train -solver solver.prototxt -iterations 5 -model unused",
        "-alsologtostderr train -solver solver.prototxt -nocolorlogtostderr -v 1",
        "train --logtostderr=1 -log_prefix=true -alsologtostderr=false -- solver.prototxt",
    ],
)
def test_spellings_of_flags(project, line):
    assert "Solving tiny" in messages(project.run(line).stderr)


def test_log_has_its_values_where_parse_log_looks(project):
    rows = [line.split() for line in project.run("train solver.prototxt").stderr.splitlines()]
    assert [row[8] for row in rows if "lr" in row] == ["1e-06", "1e-06"]
    assert [row[10] for row in rows if "accuracy" in row] == ["1", "0.75", "0.5"]
    kept = messages(Path("runs/001-solver/train.log").read_text())
    assert "Iteration 4, Testing net (#0)" in kept


@pytest.mark.parametrize(("level", "letters"), [("0", {"I", "W"}), ("1", {"W"}), ("2", set())])
def test_minloglevel(project, level, letters):
    log = project.run("train solver.prototxt", GLOG_minloglevel=level).stderr
    assert {line[0] for line in log.splitlines()} == letters


def test_an_error_is_shown_at_any_minloglevel(project):
    assert project.run("train lost", 1, GLOG_minloglevel="3").stderr.startswith("error: ")


def test_log_dir_gets_a_copy(project):
    log = project.run("train solver.prototxt -log_dir set").stderr
    (copy,) = Path("set").glob("caffe.log.INFO.*")
    assert copy.read_text() == log


@pytest.mark.parametrize(("mode", "noted"), [("solver_mode: GPU", True), ("", False)])
def test_a_file_that_asks_for_a_missing_gpu_runs_on_the_cpu(project, mode, noted):
    project.write_solver(f"{mode} device_id: 99")
    assert ("runs on the CPU" in project.run("train solver.prototxt").stderr) == noted


def test_caffes_test_logs_fifty_batches_and_their_means(project):
    project.run("train solver.prototxt")
    result = project.run("test -model bare.prototxt -weights solver_iter_4.caffemodel")
    *batches, total, accuracy, loss = messages(result.stderr)[2:]
    assert batches[:6:2] == [f"Batch {n}, accuracy = {a}" for n, a in enumerate([1, 0.75, 0.5])]
    assert len(batches) == 100
    # The loss is log(1 + e) - 1 for the label 0, and 1 more for the label 1.
    assert float(total.removeprefix("Loss: ")) == pytest.approx(0.31326 + 0.3, 1e-3)
    assert accuracy == result.stdout.splitlines()[0] == "accuracy = 0.7"
    assert re.fullmatch(r"loss = (0\.613\d*) \(\* 1 = \1 loss\)", loss)


def test_joined_streams_hold_only_log_lines(project):
    project.run("train solver.prototxt")
    line = "test -model bare.prototxt -weights solver_iter_4.caffemodel"
    output, _ = start(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).communicate()
    assert messages(output)[-2] == "accuracy = 0.7"


@pytest.mark.parametrize(
    ("flags", "layers"),
    [
        ("", ["train", "score", "loss"]),
        ("-phase TEST", ["test", "score", "accuracy", "loss"]),
    ],
)
def test_time_reports_each_layer_and_each_whole_pass(project, backend, flags, layers):
    log = "\n".join(messages(project.run(f"time -model bare.prototxt {flags}").stderr))
    for direction in ("forward", "backward"):
        names = re.findall(rf"(\w+)\t{direction}: \S+ ms\.", log)
        assert [name for name in names if not name.endswith("split")] == layers
    totals = dict(re.findall(r"^([\w -]+): (\S+) ms\.", log, re.MULTILINE))
    passes = ["Forward pass", "Backward pass", "Forward-Backward"]
    assert list(totals) == [*(f"Average {name}" for name in passes), "Total Time"]
    each = float(totals["Average Forward-Backward"])
    assert float(totals["Total Time"]) == pytest.approx(50 * each, 1e-4)


def test_device_query_describes_the_cpu(project):
    assert re.search(r"Threads: +3\n", project.run("device_query", NETRUN_THREADS="3").stdout)


@pytest.mark.parametrize("command", ["", *main.commands])
def test_help_has_examples(project, command):
    assert f"  netrun {command}" in project.run(f"{command} -help").stdout.partition("Example")[2]


@posix_only
@pytest.mark.parametrize(
    ("flags", "signals", "status"),
    [
        ("", ["SIGHUP", "SIGINT"], 0),
        ("-sigint_effect snapshot", ["SIGINT", "SIGTERM"], 128 + 15),
    ],
)
def test_one_signal_snapshots_and_another_stops(project, flags, signals, status):
    with start(f"train solver.prototxt -max_iter 99999999 {flags}", stderr=subprocess.PIPE) as job:
        try:
            for name, cue in zip(signals, [", lr = ", "Snapshotting solver"], strict=True):
                next(line for line in job.stderr if cue in line)
                next(line for line in job.stderr if ", lr = " in line)
                job.send_signal(getattr(signal, name))
            assert "Optimization stopped early." in job.stderr.read()
            assert job.wait() == status
        finally:
            job.kill()
    assert len(list(Path().glob("*.solverstate"))) == 2
    assert project.accuracy() == 0.7


@posix_only
def test_a_terminal_gets_a_bar_and_no_log_lines(project, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    ours, theirs = os.openpty()
    chunks = []
    with start("train solver.prototxt", stdout=theirs, stderr=theirs):
        os.close(theirs)
        # Linux ends a terminal's output with an error, and macOS with an empty read.
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                chunks.append(chunk)
    os.close(ours)
    screen = b"".join(chunks).decode()
    for part in ("4/4", "loss 0.313", "accuracy 0.5000", "images/s", "runs/001-solver"):
        assert part in screen
    assert "Iteration" not in screen
