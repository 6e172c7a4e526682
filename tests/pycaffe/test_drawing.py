import shutil
from xml.etree import ElementTree

import pytest
from google.protobuf import text_format

import netrun
from netrun import draw
from netrun.proto import caffe_pb2

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")

NET = """
layer { name: "train" type: "Data" top: "x" include { phase: TRAIN } data_param { batch_size: 8 } }
layer { name: "test" type: "Input" top: "x" exclude { phase: TRAIN } }
layer { name: "conv" type: "Convolution" bottom: "x" top: "conv" param { lr_mult: 0.01 }
        convolution_param { num_output: 6 kernel_h: 3 kernel_w: 5 stride: 2 } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" include { stage: "a" } }
layer { name: "pool" type: "Pooling" bottom: "conv" top: "pool"
        pooling_param { pool: AVE global_pooling: true } }
"""


def parse(text=NET):
    return text_format.Parse(text, caffe_pb2.NetParameter())


def labels(items):
    return [item.get("label").strip('"') for item in items if item.get("label")]


def test_labels_give_the_geometry():
    graph = draw.get_pydot_graph(parse(), "TB", phase=netrun.TRAIN, display_lrm=True)
    assert labels(graph.get_nodes()) == [
        *("train (Data)", "x"),
        "conv (Convolution) kernel size: 3x5 stride: 2 pad: 0 lr mult: 0.01, 1",
        *("conv", "relu (ReLU)", "pool (Pooling AVE) global", "pool"),
    ]
    assert labels(graph.get_edges()) == ["Batch 8", "6", "", ""]
    assert len(graph.get_edges()) == 7


@pytest.mark.parametrize(
    ("phase", "sources"),
    [(None, ["train", "test"]), (netrun.TRAIN, ["train"]), (netrun.TEST, ["test"])],
)
def test_a_phase_chooses_the_layers(phase, sources):
    text = draw.draw_net(parse(), "TB", "raw", phase).decode()
    assert [name for name in ("train", "test") if f"{name} (" in text] == sources


def test_an_old_net_is_drawn_too():
    graph = draw.get_pydot_graph(parse('layers { name: "r" type: RELU top: "y" }'), "TB")
    assert labels(graph.get_nodes()) == ["r (ReLU)", "y"]


@needs_graphviz
@pytest.mark.parametrize(
    "name", ['a"]; b [x="', "a\\", "\\N\\l", "<b>x</b>", "a|{b}", "a:b", "&lt;", "node", "卷积"]
)
def test_names_stay_text(name):
    net = caffe_pb2.NetParameter(name=name)
    net.layer.add(name=name, type="T", top=[name])
    picture = ElementTree.fromstring(draw.draw_net(net, "LR", "svg"))
    assert [text.text for text in picture.iterfind(".//{*}text")] == [name, "(T)", name]


@needs_graphviz
def test_the_extension_chooses_the_format(tmp_path):
    draw.draw_net_to_file(parse(), tmp_path / "net.PNG")
    assert (tmp_path / "net.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "rankdir", "message"),
    [
        pytest.param("net.pgn", "LR", "cannot draw the net as `pgn`", marks=needs_graphviz),
        ("net", "LR", "has no format"),
        ("net.png", "up", "`up` is not a direction"),
    ],
)
def test_a_failure_leaves_no_file(tmp_path, name, rankdir, message):
    with pytest.raises(netrun.NetrunError, match=message):
        draw.draw_net_to_file(parse(), tmp_path / name, rankdir)
    assert not list(tmp_path.iterdir())


def test_without_graphviz_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(netrun.NetrunError, match="install the package `graphviz`"):
        draw.draw_net(parse(), "LR")
