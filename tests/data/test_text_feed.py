import re
from pathlib import Path

import numpy as np
import pytest

from netrun import TEST, TRAIN, NetrunError
from netrun.solver.scores import evaluate

LETTERS = "abcdefghijklmnopqrstuvwxyz"


@pytest.fixture
def text_net(tmp_path, monkeypatch, make_net):
    monkeypatch.chdir(tmp_path)

    def make(content, settings="steps: 3 batch_size: 2", phase=TRAIN, more=""):
        Path("text").write_bytes(content.encode() if isinstance(content, str) else content)
        source = "" if "source" in settings else 'source: "text"'
        layer = f"""layer {{ name: "text" type: "TextData" top: ["data", "label", "cont"]
                    text_data_param {{ {source} {settings} }} }}"""
        return make_net(layer + more, phase)

    return make


def streams(net, batches):
    """Return each top as one string for each stream. A `.` stands for no label."""
    passes = [{name: top.copy() for name, top in net.forward().items()} for _ in range(batches)]
    data, label, cont = (
        np.concatenate([tops[name] for tops in passes]).T for name in ("data", "label", "cont")
    )
    rows = (data, np.where(label == -1, ord("."), label), cont + ord("0"))
    return [[row.astype(np.uint8).tobytes().decode() for row in top] for top in rows]


def whole_text(net):
    return net.forward()["label"].astype(np.uint8).tobytes()[: net.layers[0].feed.size]


def test_streams_go_on_from_batch_to_batch_and_around_the_end(text_net):
    assert streams(text_net(LETTERS[:9]), 2) == [
        ["\nabcde", "efgh\na"],
        ["abcdef", "fghiab"],
        ["011111", "011101"],
    ]


@pytest.mark.parametrize(("phase", "text"), [(TRAIN, LETTERS[:15]), (TEST, LETTERS[15:20])])
def test_the_end_is_held_out(text_net, phase, text):
    net = text_net(LETTERS[:20], "steps: 20 batch_size: 1 holdout: 0.25", phase)
    assert streams(net, 1)[1] == [(text * 4)[:20]]


@pytest.mark.parametrize("size", [1, 5, 12, 23, 24, 26])
@pytest.mark.parametrize(("steps", "batch_size"), [(3, 4), (1, 1), (2, 7), (30, 1)])
def test_a_test_has_each_byte_once_and_keeps_its_shape(text_net, size, steps, batch_size):
    net, seen = text_net(LETTERS[:size], f"steps: {steps} batch_size: {batch_size}"), []
    evaluate(net.assembly, after_batch=lambda _: seen.append(net.blobs["label"].data.copy()))
    assert {labels.shape for labels in seen} == {(steps, batch_size)}
    labels = np.concatenate(seen).T
    assert labels[labels >= 0].tolist() == list(LETTERS[:size].encode())


def test_a_test_weighs_all_bytes_alike(text_net):
    says_a = """
        layer { name: "a" type: "Embed" bottom: "data" top: "scores"
                embed_param { input_dim: 256 num_output: 256 } }
        layer { name: "right" type: "Accuracy" bottom: ["scores", "label"] top: "right"
                accuracy_param { axis: 2 ignore_label: -1 } }
        layer { name: "quiet" type: "Silence" bottom: "cont" }"""
    net = text_net("bbbabba", more=says_a)
    net.params["a"][1].data[ord("a")] = 1
    assert evaluate(net.assembly).scores[0].value == pytest.approx(2 / 7)


CLEAN = "café\n\n\t“x”\n"


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        pytest.param(CLEAN, "", id="clean"),
        pytest.param("\ufeff" + CLEAN, "", id="bom"),
        pytest.param(CLEAN.replace("\n", "\r\n"), "", id="crlf"),
        pytest.param(CLEAN.replace("\n", "\r"), "", id="cr"),
        pytest.param(CLEAN.replace("é", "e\u0301"), "", id="decomposed"),
        pytest.param(CLEAN.encode("cp1252"), 'encoding: "cp1252"', id="windows"),
        pytest.param(CLEAN.encode("utf-16"), 'encoding: "UTF-16"', id="utf-16"),
    ],
)
def test_a_text_is_the_same_however_it_was_saved(text_net, content, settings):
    assert whole_text(text_net(content, f"steps: 50 batch_size: 1 {settings}")) == CLEAN.encode()


def test_no_paragraph_of_pythons_reference_is_both_learned_and_tested(text_net):
    settings = 'source: "python:reference" holdout: 0.1 steps: 1000000 batch_size: 1'
    train, test = (
        set(whole_text(text_net("", settings, phase)).split(b"\n\n")) for phase in (TRAIN, TEST)
    )
    assert len(train) > len(test) > 100
    assert train.isdisjoint(test)


@pytest.mark.parametrize(
    ("content", "settings", "words"),
    [
        ("", "", "`text` is empty"),
        ("\ufeff", "", "`text` is empty"),
        (CLEAN.encode("cp1252"), "", "byte 0xe9 in position 3"),
        (CLEAN.encode("utf-16"), "", "save it as UTF-8"),
        ("ab".encode("utf-16-le"), "", "binary data, or text in UTF-16"),
        ("ab", 'encoding: "utf-9"', "`utf-9` is not a text encoding"),
        ("ab", 'encoding: "hex"', "`hex` is not a text encoding"),
        ("ab", 'source: "lost"', "cannot find the text file `lost`"),
        ("ab", 'source: "."', "cannot read `.`"),
        ("ab", "holdout: 0.1", "cannot hold out 0.1 of only 2 bytes"),
        ("ab", "holdout: 10", "`holdout` must be from 0"),
        ("ab", "holdout: nan", "`holdout` must be from 0"),
        ("ab", "steps: 0", "`steps` must be at least 1"),
        ("ab", "steps: 4000000000", "more than a blob's limit"),
    ],
)
def test_error(text_net, content, settings, words):
    with pytest.raises(NetrunError, match=re.escape(words)) as caught:
        text_net(content, f"batch_size: 1 {settings}")
    assert "--> net.prototxt:2:" in str(caught.value)
