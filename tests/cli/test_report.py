"""What a run records: metrics, the best weights, the report and TensorBoard's events."""

import base64
import csv
import io
import json
import re
import struct
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from netrun.formats.idx import write_idx
from netrun.runs.report import answers, best, charts, metrics, page

RUN = Path("runs/001-block")
LEARNING = "train block.prototxt base_lr=0.3 momentum=0.5 display=1 test_interval=2"


class Report(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags, self.texts, self.html = [], [], (RUN / "report.html").read_text("utf-8")
        self.feed(self.html)

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def matrix(self):
        table = re.search(r'<table class="matrix.*?</table>', self.html)[0]
        rows = [re.findall(r"<td[^>]*>(\d*)", row) for row in table.split("<tr>")[2:]]
        return [[int(cell or 0) for cell in row] for row in rows]


def rows(run=RUN):
    return list(csv.DictReader(io.StringIO((run / "metrics.csv").read_text("utf-8"))))


def test_the_metrics_are_those_of_the_log(project):
    log = project.run(LEARNING).stderr
    assert [row["iteration"] for row in rows()] == ["0", "1", "2", "3", "4"]
    for column, pattern in {
        "train_loss": r"Iteration .*, loss = (\S+)",
        "test_loss": r"Test net output #1: loss = (\S+)",
        "test_accuracy": r"accuracy = (\S+)",
    }.items():
        assert [row[column] for row in rows() if row[column]] == re.findall(pattern, log)


def test_the_report_shows_the_answers_and_fetches_nothing(project, backend):
    images = np.zeros((10, 2, 2), np.uint8)
    images[:, 0, 1] = 9
    write_idx(Path("set/t10k-images-idx3-ubyte"), images)
    project.run("train block.prototxt test_interval=2")
    report = Report()
    assert report.matrix() == [[7, 0], [3, 0]]
    assert "3 of 10 answers were wrong." in report.texts
    assert report.texts.count(f"→ 0 {np.e / (np.e + 1):.0%}") == 3
    pictures = [attributes for name, attributes in report.tags if name == "img"]
    assert [re.search(r"\d+", picture["alt"])[0] for picture in pictures] == ["7", "8", "9"]
    png = base64.b64decode(pictures[0]["src"].removeprefix("data:image/png;base64,"))
    assert np.array(Image.open(io.BytesIO(png))).tolist() == [[0, 255], [0, 0]]
    assert not {"script", "link"} & {name for name, _ in report.tags}


def test_the_worst_mistakes_are_the_surest(project, monkeypatch):
    monkeypatch.setattr(answers, "MISTAKES_KEPT", 2)
    brightness = np.array([5, 9, 1, 1, 1, 1, 7, 1, 1, 99], np.uint8)
    write_idx(Path("set/t10k-images-idx3-ubyte"), np.tile(brightness[:, None, None], (2, 2)))
    write_idx(Path("set/t10k-labels-idx1-ubyte"), np.array([1] * 9 + [0], np.uint8))
    net = project.net.replace("data: [0, 0, 0", "data: [1, 0, 0")
    Path("block.prototxt").write_text(f"solver {{ {project.settings} }} {net}")
    project.run("train block.prototxt")
    origins = [attributes["alt"] for name, attributes in Report().tags if name == "img"]
    assert [re.search(r"\d+", origin)[0] for origin in origins] == ["1", "6"]


def test_names_stay_text(project):
    name = '=<img src=x>"&,</style></title>'
    net = project.net
    for word in ("tiny", "accuracy", "score"):
        net = net.replace(f'"{word}"', json.dumps(name + word))
    Path("block.prototxt").write_text(f"solver {{ {project.settings} }} {net}")
    Path("set/classes.txt").write_text(f"{name}\nother\n")
    project.run("train block.prototxt --data set")
    report = Report()
    assert {f"{name}tiny", f"{name}score"} <= set(report.texts)
    assert ("th", {"title": name}) in report.tags
    assert all(attributes["src"] != "x" for tag, attributes in report.tags if tag == "img")
    assert f"test_{name}accuracy" in rows()[0]


def test_without_an_accuracy_the_best_weights_have_the_lowest_loss(project):
    net = re.sub(r'layer {\n  name: "accuracy".*?\n}', "", project.net, flags=re.DOTALL)
    Path("block.prototxt").write_text(f"solver {{ {project.settings} }} {net}")
    project.run(f"{LEARNING} snapshot=2")
    # The net learns to call everything 0, which costs ever more on the test set.
    assert float(rows()[2]["test_loss"]) < float(rows()[4]["test_loss"])
    assert json.loads((RUN / "best.json").read_text())["iteration"] == 2
    assert (RUN / "best.caffemodel").read_bytes() == (RUN / "block_iter_2.caffemodel").read_bytes()


def test_a_resumed_run_records_what_an_unbroken_one_does(project):
    project.run(f"{LEARNING} test_iter=1 max_iter=8 snapshot=4")
    whole = {name: (RUN / name).read_bytes() for name in ("metrics.csv", "best.json")}
    # As if it had been killed in the middle of a row, some time after the first snapshot.
    for path in RUN.glob("*_iter_8.*"):
        path.unlink()
    (RUN / "metrics.csv").write_bytes(whole["metrics.csv"][:-30])
    project.run("train --resume")
    assert {name: (RUN / name).read_bytes() for name in whole} == whole
    assert "001-block · Finished at iteration 8 of 8" in Report().texts


def test_an_edited_table_is_kept_aside(project):
    project.run(LEARNING)
    (RUN / "metrics.csv").write_text("my notes\n1\n")
    assert "has been edited" in project.run("train --resume max_iter=6").stderr
    assert (RUN / "metrics.old.csv").read_text() == "my notes\n1\n"
    assert [row["iteration"] for row in rows()] == ["4", "5", "6"]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (page, "write"),
        (metrics.Metrics, "add"),
        (best.Best, "consider"),
        (answers.Examiner, "watch"),
    ],
)
def test_a_failure_in_recording_costs_one_warning(project, monkeypatch, owner, name):
    project.run(f"{LEARNING} test_iter=1")
    monkeypatch.setattr(owner, name, lambda *arguments: 1 / 0)
    assert project.run(f"{LEARNING} test_iter=1").stderr.count("cannot record") == 1
    first, second = (path.read_bytes() for path in Path("runs").glob("*/weights.caffemodel"))
    assert first == second


def test_a_run_that_diverges_has_a_report_with_the_cause(project):
    error = project.run("train block.prototxt base_lr=1e38 weight_decay=1e9", status=1).stderr
    assert re.search(r"error: (.*)", error)[1] in Report().texts


@pytest.mark.parametrize(
    "values", [[0], [0.5, 0.5], [-3, 1e38], [1e-45, 1], [float("nan"), 2], [*range(5000)]]
)
def test_a_curve_stays_inside_its_chart(values):
    figure = charts.chart("", {"": [*enumerate(values)]}, may_be_logarithmic=True)
    points = np.array(re.split("[ ,]", figure.find("svg/polyline").get("points")), float)
    size = [float(figure.find("svg").get(side)) for side in ("width", "height")]
    assert ((points.reshape(-1, 2) > 0) & (points.reshape(-1, 2) < size)).all()


def test_tensorboard_gets_the_metrics(project):
    event_pb2 = pytest.importorskip("tensorboardX.proto.event_pb2")
    project.run(LEARNING)
    (path,) = (RUN / "tensorboard").iterdir()
    file, losses = io.BytesIO(path.read_bytes()), {}
    while header := file.read(12):
        event = event_pb2.Event.FromString(file.read(struct.unpack("<QI", header)[0] + 4)[:-4])
        losses.update((event.step, x.simple_value) for x in event.summary.value if "train" in x.tag)
    expected = {int(row["iteration"]): float(row["train_loss"]) for row in rows()}
    assert losses == pytest.approx(expected, rel=1e-5)
