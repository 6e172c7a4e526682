"""Whole nets, the check, the errors and the command."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import netrun
from netrun.cli import main
from netrun.export import export_onnx
from netrun.inference import load_model
from netrun.runs import Run, read_recipe

runtime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnx")

from netrun.export import model as assembling  # noqa: E402
from netrun.export import translator  # noqa: E402

CONFIGS = Path(__file__).parents[2] / "configs"


def layer(kind, bottoms, tops, settings=""):
    ends = [f'bottom: "{x}"' for x in bottoms.split()] + [f'top: "{x}"' for x in tops.split()]
    return f'layer {{ name: "{kind.lower()}" type: "{kind}" {" ".join(ends)} {settings} }}\n'


CONVOLUTION = 'convolution_param { num_output: 2 kernel_size: 3 weight_filler { type: "msra" } }'
NET = (
    'input: "data" input_shape { dim: [10, 3, 5, 5] }\n'
    + layer("Convolution", "data", "conv/1", CONVOLUTION)
    + layer("ReLU", "conv/1", "conv/1")
    + layer("Softmax", "conv/1", "prob")
)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.prototxt").write_text(NET)
    netrun.Net("net.prototxt", netrun.TEST).save("net.caffemodel")
    return "net.prototxt", "net.caffemodel"


def run(line, status=0):
    result = CliRunner().invoke(main, line, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_the_command_writes_a_model_of_the_given_shape(files):
    text = run("export net.prototxt net.caffemodel --shape 1x3x6x8 -o m.onnx").stdout
    assert "input   data  batch x 3 x 6 x 8" in text
    assert "output  prob  batch x 2 x 4 x 6" in text
    assert "on batches of 1 and 2" in text
    x = np.random.default_rng(0).standard_normal((3, 3, 6, 8), np.float32)
    net = netrun.Net(files[0], netrun.TEST, weights=files[1])
    net.blobs["data"].reshape(*x.shape)
    (got,) = runtime.InferenceSession("m.onnx").run(["prob"], {"data": x})
    np.testing.assert_allclose(got, net.forward(data=x)["prob"], atol=1e-6)


@pytest.mark.parametrize(("config", "batch_axis"), [("lenet", 0), ("addition", 1)])
def test_the_latest_run_exports(config, batch_axis, files):
    file = CONFIGS / f"{config}.prototxt"
    Run.create(read_recipe(file)).save_weights(load_model(file).build())
    facts = json.loads(run("export --json").stdout)
    assert {sizes[batch_axis] for sizes in facts["inputs"].values()} == {"batch"}
    assert list(facts["differences"]) == ["1", "2"]
    assert [x.name for x in runtime.InferenceSession("model.onnx").get_outputs()] == ["prob"]


@pytest.mark.parametrize("carry_state", [False, True])
def test_the_check_starts_each_batch_from_the_first_state(carry_state, files):
    @netrun.register_layer("Total")
    def total(layer, x):
        before = layer.state((), start=lambda: 5)
        layer.update(before, before + 1)
        return x + before

    Path("net.prototxt").write_text(NET + layer("Total", "prob", "y"))
    assert list(export_onnx(*files, carry_state=carry_state).differences) == [1, 2]


def test_tensors_are_named_as_their_blobs_are_when_the_pass_ends(files):
    nodes = export_onnx(*files).model.graph.node
    assert [(x.op_type, *x.output) for x in nodes][1:] == [("Relu", "conv/1"), ("Softmax", "prob")]


def test_an_input_that_is_changed_in_place_gets_a_second_name(make_net, exported):
    model = exported(make_net(layer("ReLU", "x", "x"), x=(2, 3)))
    assert model.run(x=[[-1, 0, 2]])["x_out"].tolist() == [[0, 0, 2]]


def test_the_layers_after_a_filter_take_any_number_of_rows(make_net, exported):
    text = layer("Filter", "x keep", "kept") + layer("Flatten", "kept", "y")
    model = exported(make_net(text, x=(4, 1, 2), keep=(4,)))
    assert model.outputs == {"y": ["kept_rows", 2]}
    x = np.arange(6).reshape(3, 1, 2)
    assert model.run(x=x, keep=[1, 0, 2])["y"].tolist() == [[0, 1], [4, 5]]
    assert model.run(x=x, keep=[0, 0, 0])["y"].shape == (0, 2)


def test_boxes_and_images_are_counted_apart(make_net, exported):
    text = layer("ROIPooling", "x rois", "y", "roi_pooling_param { pooled_h: 1 pooled_w: 1 }")
    model = exported(make_net(text, x=(1, 2, 4, 4), rois=(1, 5)))
    assert model.inputs == {"x": ["batch", 2, 4, 4], "rois": ["rois_batch", 5]}


def test_a_net_with_huge_blobs_still_takes_any_batch(make_net, exported):
    net = make_net(layer("Interp", "x", "y", "interp_param { zoom_factor: 8 }"), x=(1, 150, 60, 60))
    assert exported(net).outputs == {"y": ["batch", 150, 473, 473]}


class Twice(netrun.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)


PYTHON = layer("Python", "prob", "y", 'python_param { module: "own_layers" layer: "Twice" }')
RANDOM = layer("Dropout", "prob", "y", "dropout_param { sample_weights_test: true }")


@pytest.mark.parametrize(("extra", "words"), [(PYTHON, "runs as Python"), (RANDOM, "random")])
def test_a_layer_that_cannot_be_exported_is_named(extra, words, files, monkeypatch):
    monkeypatch.setitem(sys.modules, "own_layers", sys.modules[Twice.__module__])
    Path("net.prototxt").write_text(NET + extra)
    text = run("export net.prototxt net.caffemodel", status=1).stderr
    assert words in text
    assert "net.prototxt:5" in text
    assert "output  prob" in run("export net.prototxt net.caffemodel --output-blob prob").stdout


# fmt: off
FAULTS = [
    (lambda patch: patch.setitem(translator.OPERATORS, "relu", "Abs"), {}, "`prob` is off by"),
    (lambda patch: patch.setitem(translator.OPERATORS, "relu", "Not"), {}, "the model fails"),
    (lambda patch: patch.setattr(assembling, "MAX_MESSAGE_BYTES", 200), {}, "at most 2 GB"),
    (lambda patch: patch.setitem(sys.modules, "onnx", None), {}, r"netrun-caffe\[all\]"),
    (lambda patch: None, {"blobs": ["porb"]}, "did you mean `prob`"),
    (lambda patch: None, {"weights": None}, "no weights"),
    (lambda patch: None, {"output": "net.caffemodel"}, "what is being exported"),
    (lambda patch: None, {"output": "nowhere/m.onnx"}, "does not exist"),
]
# fmt: on


@pytest.mark.parametrize(("cause", "options", "words"), FAULTS)
def test_a_failure_leaves_every_file_as_it_was(cause, options, words, files, monkeypatch):
    Path("model.onnx").write_text("old")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    cause(monkeypatch)
    with pytest.raises(netrun.NetrunError, match=words):
        export_onnx(files[0], **{"weights": files[1], **options})
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_without_onnx_runtime_the_model_is_written_unchecked(files, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert export_onnx(*files).differences == {}
    assert "not checked" in caplog.text
    assert Path("model.onnx").exists()
