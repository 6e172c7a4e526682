import logging
import pickle
from pathlib import Path

import pytest

from netrun.errors import NetrunError, did_you_mean
from netrun.formats.diagnostics import Place
from netrun.formats.prototxt import parse_prototxt, read_prototxt
from netrun.proto.caffe_pb2 import NetParameter

NET = """\
name: "tiny"  # layer { not one }
layer { name: "in{" top: ["a", "b"] top: "c" }
layer {
  name: "conv2"
  bottom: "pol1"
  convolution_param: < kernel_size: 3, kernel_size: 5 >
}
"""


def place_in(text):
    return parse_prototxt(text, NetParameter, name="net.prototxt")[1]


def test_an_error_quotes_the_text():
    bottom = place_in("\n" * 68 + NET).at("layer", 1).at("bottom", 0)
    error = bottom.error(
        "layer `conv2` reads unknown blob `pol1`",
        label="no earlier layer has this top",
        help="did you mean `pool1`?",
    )
    assert str(error).splitlines() == [
        "layer `conv2` reads unknown blob `pol1`",
        "  --> net.prototxt:73:11",
        "   |",
        '73 |   bottom: "pol1"',
        "   |           ^^^^^^ no earlier layer has this top",
        "   = help: did you mean `pool1`?",
    ]


@pytest.mark.parametrize(
    ("steps", "position", "underlined"),
    [
        pytest.param(("name",), "1:7", '"tiny"', id="a-value"),
        pytest.param(("layer", 1), "3:1", "layer", id="a-block"),
        pytest.param(("layer", 0, "top", 1), "2:32", '"b"', id="an-item-of-a-list"),
        pytest.param(("layer", 0, "top", 2), "2:42", '"c"', id="after-a-list"),
        pytest.param(("layer", 0, "top"), "2:27", '"a"', id="no-index-means-the-first"),
        pytest.param(("layer", 1, "convolution_param", "kernel_size", 1), "6:53", "5", id="deep"),
        pytest.param(
            ("layer", 1, "convolution_param", "pad"), "6:3", "convolution_param", id="absent-field"
        ),
        pytest.param(("layer", 1, "relu_param", "name"), "3:1", "layer", id="absent-block"),
        pytest.param(("layer", 1, "bottom", 1), "3:1", "layer", id="absent-index"),
    ],
)
def test_what_a_place_underlines(steps, position, underlined):
    _, arrow, _, quoted, carets = str(place_in(NET).at(*steps).error("wrong")).splitlines()
    assert arrow == f" --> net.prototxt:{position}"
    assert quoted[carets.index("^") : len(carets)] == underlined


@pytest.mark.parametrize(
    ("text", "quoted", "carets"),
    [
        pytest.param('\tname:\t"a"', '    name:    "a"', "             ^^^", id="tabs"),
        pytest.param('name: "a"\r\n', 'name: "a"', "      ^^^", id="crlf"),
        pytest.param('name: "网络"', 'name: "网络"', "      ^^^^^^", id="wide-characters"),
        pytest.param('name: "a" #\x1b[2J', 'name: "a" #?[2J', "      ^^^", id="terminal-escapes"),
        pytest.param(
            " " * 500 + 'name: "a"', "..." + " " * 94 + 'name: "a"', " " * 103 + "^^^", id="long"
        ),
    ],
)
def test_carets_line_up(text, quoted, carets):
    lines = str(place_in(text).at("name").error("wrong")).splitlines()
    assert lines[-2:] == [f"1 | {quoted}", f"  | {carets}"]


@pytest.mark.parametrize(
    ("place", "expected"),
    [
        pytest.param(Place.nowhere().at("layer", 0), "wrong\n  = help: mend it", id="nowhere"),
        pytest.param(place_in(NET), "wrong\n --> net.prototxt\n  = help: mend it", id="whole-file"),
    ],
)
def test_errors_without_a_line(place, expected):
    assert str(place.error("wrong", help="mend it")) == expected


def test_errors_survive_pickling():
    error = place_in(NET).at("name").error("wrong", label="here", help="mend it")
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        pytest.param("Poling", "did you mean `Pooling`?", id="misspelt"),
        pytest.param("relu", "did you mean `ReLU`?", id="letter-case"),
        pytest.param("Embed", None, id="nothing-near"),
    ],
)
def test_did_you_mean(word, expected):
    assert did_you_mean(word, ["Pooling", "ReLU", "ELU"]) == expected


@pytest.fixture
def place_in_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    Path("models/net.prototxt").write_text(NET)
    return read_prototxt("models/net.prototxt", NetParameter)[1].at("name")


def test_find_prefers_the_working_directory(place_in_models):
    Path("mean").touch()
    Path("models/mean").touch()
    assert place_in_models.find("mean", "mean file") == Path("mean")


def test_find_says_when_it_looks_beside_the_prototxt(place_in_models, caplog):
    Path("models/mean").touch()
    with caplog.at_level(logging.INFO, "netrun"):
        assert place_in_models.find("mean", "mean file") == Path("models/mean").absolute()
    assert "beside the prototxt" in caplog.text


def test_find_lists_the_paths_it_tried(place_in_models):
    with pytest.raises(NetrunError, match=r"cannot find the mean file `mean`\n.*:1:7") as caught:
        place_in_models.find("mean", "mean file")
    assert caught.value.help == f"tried {Path.cwd() / 'mean'} and {Path.cwd() / 'models' / 'mean'}"


@pytest.mark.parametrize(
    ("path", "complaint"),
    [
        pytest.param("", "no path is given", id="empty"),
        pytest.param("data\train", "a backslash starts an escape", id="unescaped-windows-path"),
        pytest.param("x" * 5000, "cannot find", id="too-long-for-the-system"),
    ],
)
def test_find_refuses_odd_paths(place_in_models, path, complaint):
    with pytest.raises(NetrunError, match=complaint):
        place_in_models.find(path, "mean file")
