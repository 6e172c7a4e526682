"""`init`, `check`, `summary` and `draw`, and the bundled configs for images."""

import itertools
import json
import random
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from netrun.formats.idx import write_idx
from netrun.runs.report.layout import arrange

INPUT = 'layer { name: "in" type: "Input" top: "x" input_param { shape { dim: [2, 4, 9, 9] } } }'
LOST_DATA = """layer {
  name: "lost" type: "Data" top: "x" top: "label" transform_param { crop_size: 8 }
  data_param { source: "nowhere" backend: LMDB batch_size: 5 }
}
layer { type: "InnerProduct" bottom: "x" top: "ip" inner_product_param { num_output: 2 } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "ip" bottom: "label" top: "loss" }"""


def summary(project, text, flags=""):
    Path("net.prototxt").write_text(text)
    return json.loads(project.run(f"summary net.prototxt --json {flags}").stdout)


def drawn_texts(path="net.svg"):
    texts = ElementTree.parse(path).iterfind(".//{*}text")
    return [text.text.replace("\N{MULTIPLICATION SIGN}", "x") for text in texts]


@pytest.mark.parametrize(
    ("kind", "settings", "shape", "params", "products", "others"),
    [
        (
            "Convolution",
            "convolution_param { num_output: 6 kernel_size: 3 stride: 2 group: 2 }",
            *([2, 6, 4, 4], 6 * 2 * 9 + 6, 192 * 2 * 9, 192),
        ),
        (
            "Deconvolution",
            "convolution_param { num_output: 1 kernel_size: 2 stride: 2 bias_term: false }",
            *([2, 1, 18, 18], 4 * 4, 648 * 4, 0),
        ),
        ("InnerProduct", "inner_product_param { num_output: 3 }", [2, 3], 975, 6 * 324, 6),
        ("Pooling", "pooling_param { kernel_size: 3 stride: 3 }", [2, 4, 3, 3], 0, 0, 648),
        ("Flatten", "", [2, 324], 0, 0, 0),
    ],
)
def test_summary_counts_a_layer(project, kind, settings, shape, params, products, others):
    text = f'{INPUT} layer {{ name: "it" type: "{kind}" bottom: "x" top: "y" {settings} }}'
    layer = summary(project, text)["layers"][1]
    assert (layer["tops"], layer["params"]) == ({"y": shape}, params)
    assert (layer["multiply_adds"], layer["flops"]) == (products, 2 * products + others)


def test_summary_counts_every_step_of_a_recurrence(project):
    text = """layer { type: "Input" top: ["x", "cont"]
                      input_param { shape { dim: [7, 2, 3] } shape { dim: [7, 2] } } }
              layer { type: "LSTM" bottom: ["x", "cont"] top: "h"
                      recurrent_param { num_output: 5 } }"""
    assert summary(project, text)["multiply_adds"] == 7 * 2 * 4 * 5 * (3 + 5)


def test_shared_params_and_blobs_count_once(project):
    twin = """layer { type: "InnerProduct" bottom: "x" top: "%s" param { name: "w" lr_mult: 0 }
                      inner_product_param { num_output: 3 bias_term: false } }"""
    relu = 'layer { type: "ReLU" bottom: "a" top: "a" }'
    result = summary(project, INPUT + twin % "a" + twin % "b" + relu)
    assert (result["params"], result["learned_params"], result["param_bytes"]) == (972, 0, 4 * 972)
    assert result["blob_bytes"] == 4 * (648 + 6 + 6)
    assert len(result["layers"]) == 4


def test_summary_prints_a_table_and_takes_settings(project):
    lines = project.run("summary configs/lenet.prototxt ip1.num_output=100").stdout.splitlines()
    assert next(x for x in lines if x.startswith("ip1")).split()[:2] == ["ip1", "InnerProduct"]
    assert f"Params   {520 + 25_050 + 801 * 100 + 101 * 10:,}" in lines


@pytest.mark.parametrize(("flags", "shape"), [("", [5, 3, 8, 8]), ("--shape 1x2x3", [1, 2, 3])])
def test_a_net_without_its_data_has_a_summary(project, flags, shape):
    tops = summary(project, LOST_DATA, flags)["layers"][0]["tops"]
    assert tops == {"x": shape, "label": shape[:1]}


def test_a_shape_that_only_lost_data_could_tell_is_asked_for(project):
    Path("net.prototxt").write_text(LOST_DATA.replace("crop_size: 8", ""))
    assert "--shape" in project.run("summary net.prototxt", status=1).stderr


@pytest.mark.parametrize("name", ["bare", "block", "solver"])
def test_check_writes_nothing(project, name):
    before = sorted(Path().rglob("*"))
    result = json.loads(project.run(f"check {name}.prototxt --json").stdout)
    assert result["ok"]
    assert [(net["phase"], net["params"]) for net in result["nets"]] == [
        ("TRAIN", 10),
        ("TEST", 10),
    ]
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("lost.prototxt", "nowhere"),
        ("block.prototxt lr_policy=stepp", "stepp"),
        ("block.prototxt --weights bare.prototxt", "bare.prototxt"),
        ("solver.prototxt snapshot_prefix=no/where", "cannot write snapshots"),
        ("solver.prototxt --strict", "has warnings"),
    ],
)
def test_check_fails_with_the_cause(project, line, cause):
    Path("lost.prototxt").write_text(LOST_DATA)
    result = project.run(f"check {line} --json", status=1)
    assert cause in result.stderr
    assert cause in json.loads(result.stdout)["error"]


def test_a_run_is_inspected_from_anywhere(project, monkeypatch):
    project.run("train block.prototxt")
    monkeypatch.chdir("..")
    assert "can run" in project.run("check project/runs/001-block").stdout
    project.run("draw project/runs/001-block")
    assert "InnerProduct → 4x2" in drawn_texts("001-block.svg")


def test_the_drawing_folds_layers_in_place_and_leaves_out_splits(project):
    Path("net.prototxt").write_text(
        INPUT
        + """layer { name: "c" type: "Convolution" bottom: "x" top: "c"
                     convolution_param { num_output: 4 kernel_h: 1 kernel_w: 3 pad_w: 1 pad_h: 0 } }
             layer { type: "ReLU" bottom: "c" top: "c" }
             layer { name: "sum" type: "Eltwise" bottom: ["x", "c"] top: "sum" }"""
    )
    project.run("draw net.prototxt")
    assert drawn_texts() == [
        *("in", "Input → 2x4x9x9", "c", "Convolution 1x3 → 2x4x9x9", "ReLU"),
        *("sum", "Eltwise → 2x4x9x9"),
    ]


def test_a_broken_net_is_drawn_and_its_names_stay_text(project):
    Path("net.prototxt").write_text(
        INPUT + r'layer { name: "</text>&\001" type: "ReLU" bottom: "unknown" top: "y" }'
    )
    assert "without shapes" in project.run("draw net.prototxt").stderr
    assert sorted(drawn_texts()) == ["</text>&?", "Input", "ReLU", "in"]


def test_a_picture_cannot_overwrite_a_net(project):
    project.run("draw block.prototxt bare.prototxt", status=2)
    assert Path("bare.prototxt").read_text() == project.net


@pytest.mark.parametrize("seed", range(20))
def test_a_layout_joins_what_is_joined_and_nothing_overlaps(seed):
    rng = random.Random(seed)
    inputs = [rng.sample(range(box), min(box, rng.choice([0, 1, 1, 2, 3]))) for box in range(30)]
    rows = arrange(inputs, width=100)

    def box_above(spot):
        return spot.box if spot.box is not None else box_above(spot.above[0])

    boxes = {spot.box: spot for row in rows for spot in row}
    assert [sorted(map(box_above, boxes[n].above)) for n in range(30)] == [*map(sorted, inputs)]
    for left, right in (pair for row in rows for pair in itertools.pairwise(row)):
        assert right.x - left.x > (left.width + right.width) / 2


def test_init_writes_a_net_that_can_run_and_overwrites_nothing(project):
    project.run("init mine")
    assert "netrun train mine.prototxt" in Path("mine.prototxt").read_text()
    project.run("check mine.prototxt --strict")
    assert "already exists" in project.run("init bare.prototxt", status=1).stderr
    assert "did you mean `resnet`" in project.run("init --from resnt", status=1).stderr
    assert Path("bare.prototxt").read_text() == project.net


@pytest.mark.parametrize("config", ["starter", "resnet", "cifar10", "autoencoder", "finetune"])
def test_a_config_trains(project, config):
    Path("cifar10").mkdir()
    for split in ("train", "test"):
        write_idx(Path(f"cifar10/{split}-images-idx4-ubyte"), np.ones((4, 3, 32, 32), np.uint8))
        write_idx(Path(f"cifar10/{split}-labels-idx1-ubyte"), np.arange(4, dtype=np.uint8))
    small = "max_iter=1 test_iter=1 test_interval=1 train_data.batch_size=2 test_data.batch_size=2"
    project.run(f"train configs/{config}.prototxt {small}")
    assert Path(f"runs/001-{config}/weights.caffemodel").exists()
