"""The sequence configs, `netrun sample`, and the examples in docs/sequences.md."""

import doctest
import math
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import netrun
from netrun.layers import registry
from netrun.runs import TextModel, read_recipe

GUIDE = Path(__file__).parents[2] / "docs" / "sequences.md"

TEXT = """
layer { name: "text" type: "TextData" top: ["data", "label", "cont"]
        text_data_param { source: "text.txt" holdout: 0.2 steps: 10 batch_size: 4 } }
"""
LOSS = """
layer { name: "loss" type: "SoftmaxWithLoss" bottom: ["scores", "label"] top: "loss"
        softmax_param { axis: 2 } loss_param { ignore_label: -1 } }
"""
BIGRAMS = f"""{TEXT}
layer {{ name: "table" type: "Embed" bottom: "data" top: "scores"
         embed_param {{ input_dim: 256 num_output: 256 bias_term: false }} }}
{LOSS}"""
LSTM = f"""
solver {{ type: "Adam" base_lr: 0.03 momentum: 0.9 lr_policy: "fixed" max_iter: 150 }} {TEXT}
layer {{ name: "embed" type: "Embed" bottom: "data" top: "embed"
         embed_param {{ input_dim: 256 num_output: 8 weight_filler {{ type: "gaussian" }} }} }}
layer {{ name: "lstm" type: "LSTM" bottom: ["embed", "cont"] top: "lstm"
         recurrent_param {{ num_output: 16 weight_filler {{ type: "xavier" }} }} }}
layer {{ name: "scores" type: "InnerProduct" bottom: "lstm" top: "scores"
         inner_product_param {{ num_output: 256 axis: 2 }} }}
layer {{ name: "accuracy" type: "Accuracy" bottom: ["scores", "label"] top: "accuracy"
         accuracy_param {{ axis: 2 ignore_label: -1 }} }}
{LOSS}"""


@pytest.mark.parametrize(
    ("config", "iterations", "accuracy"),
    [
        ("lenet-torch3", 1500, 0.94),
        ("tdnn", 1500, 0.94),
        # Always guessing a space scores about 0.2.
        ("char-lstm", 60, 0.25),
    ],
)
def test_a_config_learns(project, monkeypatch, config, iterations, accuracy):
    monkeypatch.setenv("NETRUN_BACKEND", "compiled")
    project.run(f"train configs/{config}.prototxt --max-iter {iterations}")
    assert project.accuracy() >= accuracy


def test_the_addition_config_learns_two_digits(project, monkeypatch):
    monkeypatch.setenv("NETRUN_BACKEND", "compiled")
    config = read_recipe("configs/addition.prototxt").path.read_text("utf-8")
    Path("two.prototxt").write_text(config.replace("digits: 3", "digits: 2"), "utf-8")
    project.run("train two.prototxt --max-iter 2000")
    assert project.accuracy() >= 0.95


def test_a_run_learns_a_text_and_writes_it_without_the_file(project):
    # What follows an `a` depends on more than that `a`.
    Path("my text.md").write_text("aaé€\n" * 100, "utf-8")
    Path("lstm.prototxt").write_text(LSTM)
    project.run("train lstm.prototxt --data 'my text.md'")
    assert project.accuracy() > 0.9
    Path("my text.md").unlink()
    written = project.run("sample --prime 'aaé€\naa' --length 9 --temperature 0")
    assert written.stdout_bytes.decode() == "aaé€\naaé€\naaé€\na\n"


def test_data_never_lets_a_test_read_what_was_trained_on(project):
    phases = (
        TEXT.replace("holdout: 0.2", "").replace("top:", f"include {{ phase: {phase} }} top:")
        for phase in ("TRAIN", "TEST")
    )
    Path("net.prototxt").write_text(BIGRAMS.replace(TEXT, "".join(phases)))
    Path("other.txt").write_text("a" * 90 + "b" * 10)
    project.run("train net.prototxt --data other.txt --max-iter 200")
    loss = project.run("test").stdout.rpartition("loss = ")[2]
    assert float(loss) >= math.log(256) - 1e-4


def save_bigrams(scores):
    """Save a net that has these scores after every byte, and -100 for all other bytes."""
    Path("text.txt").write_text("any text at all")
    Path("bigrams.prototxt").write_text(BIGRAMS)
    net = netrun.Net("bigrams.prototxt", netrun.TEST)
    table = net.params["table"][0].data
    table[...] = -100
    table[:, list(scores)] = list(scores.values())
    net.save("weights")
    return TextModel(read_recipe("bigrams.prototxt"), ["weights"])


@pytest.mark.parametrize(("temperature", "share"), [(1, 3 / 4), (0.5, 9 / 10), (0, 1), (1e-320, 1)])
def test_temperature_divides_the_scores(project, temperature, share):
    model = save_bigrams({ord("a"): math.log(3), ord("b"): 0})
    counts = Counter(model.sample(600, temperature=temperature, seed=0))
    assert counts["a"] + counts["b"] == 600
    assert counts["a"] / 600 == pytest.approx(share, abs=0.05)


@pytest.mark.parametrize("favourite", [0x00, 0x1B, 0x80, 0xC2, 0xE0, 0xED, 0xF4, 0xFF], ids=hex)
@pytest.mark.parametrize("temperature", [0, 1e9])
def test_whatever_the_net_wants_the_text_is_harmless_utf8(project, favourite, temperature):
    text = "".join(save_bigrams({favourite: 0}).sample(30, temperature=temperature, seed=0))
    assert len(text.encode().decode()) == 30
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", text)


def test_a_seed_repeats_the_text(project):
    save_bigrams(dict.fromkeys(b"abcdefgh", 0))
    first, again, other = (
        project.run(f"sample bigrams.prototxt weights --length 30 --seed {seed}").stdout
        for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("sample", 1, "there is no run"),
        ("sample bigrams.prototxt", 2, "with its weights"),
        ("sample bigrams.prototxt lost", 1, "cannot read `lost`"),
        ("sample bare.prototxt weights", 1, "has no TextData layer"),
        ("sample lossless.prototxt weights", 1, "no SoftmaxWithLoss on `label`"),
        ("sample bigrams.prototxt weights --temperature -1", 1, "at least 0"),
        ("sample bigrams.prototxt weights --temperature nan", 1, "must be finite"),
        ("sample bigrams.prototxt weights --length -1", 2, "--length"),
        ("train bigrams.prototxt --data lost.txt", 1, "cannot find the data file `lost.txt`"),
        ("train bigrams.prototxt --data set", 1, "cannot read `set`"),
        ("train bigrams.prototxt --data weights", 1, "save it as UTF-8"),
    ],
)
def test_a_mistake_gets_one_message_and_no_output(project, line, status, message):
    save_bigrams({0: 0})
    Path("lossless.prototxt").write_text(BIGRAMS.replace(LOSS, ""))
    result = project.run(line, status)
    assert message in result.stderr
    assert not result.stdout
    assert not Path("runs").exists()


@pytest.fixture
def guide(project, monkeypatch):
    """Run the guide's Python, and return its code blocks by language."""
    monkeypatch.setattr(registry, "_TYPES", registry.layer_types())
    blocks = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL):
        blocks.setdefault(language, []).append(code)
    for code in blocks["python"]:
        exec(code, {"__name__": "guide"})
    Path("waves.prototxt").write_text(blocks["protobuf"][1])
    return blocks


@pytest.mark.parametrize("layer", ["GRU", "ReLURNN", "TemporalConvolution"])
def test_the_guides_nets_tell_the_waves_apart(project, guide, layer):
    _, net, temporal = guide["protobuf"]
    if layer == "TemporalConvolution":
        net = re.sub(r'layer {\n  name: "gru".*top: "mean" }', temporal, net, flags=re.DOTALL)
    Path("net.prototxt").write_text(net.replace("GRU", layer))
    Path("waves.npz").rename("mine.npz")
    project.run("train net.prototxt --data mine.npz")
    assert project.accuracy() >= 0.95


def test_the_guides_layer_follows_its_formula(guide, make_net):
    settings = "num_output: 1 weight_filler { value: 0.5 } bias_filler { value: 1 }"
    text = f"""layer {{ type: "ReLURNN" bottom: ["x", "cont"] top: "h"
                        recurrent_param {{ {settings} }} }}"""
    net = make_net(text, x=(4, 1, 1), cont=(4, 1))
    h = net.forward(x=np.reshape([2, 2, 2, -8], (4, 1, 1)), cont=[[0], [1], [0], [1]])["h"]
    assert h.ravel().tolist() == [2, 3, 2, 0]


def test_the_guide_prints_the_subnet(guide):
    session = doctest.DocTestParser().get_doctest(guide["pycon"][0], {}, GUIDE.name, None, 0)
    assert tuple(doctest.DocTestRunner().run(session)) == (0, 3)


def test_a_run_is_not_tested_on_a_text_that_has_changed(project):
    Path("net.prototxt").write_text(BIGRAMS)
    for name in ("text.txt", "other.txt"):
        Path(name).write_text("ab" * 200 + "cd" * 200)
    project.run("train net.prototxt max_iter=2")
    project.run("test")
    Path("text.txt").write_text("ab" * 200)
    for command in ("test", "train --resume max_iter=4"):
        assert "has changed" in project.run(command, 1).stderr
    project.run("test --data other.txt")
