import json
from pathlib import Path

import numpy as np
import pytest

import netrun
from netrun import NetrunError
from netrun.inference import load_model


def layer(kind, bottoms, tops, settings=""):
    name = tops.split()[0] if tops else kind
    wires = [f'bottom: "{x}"' for x in bottoms.split()] + [f'top: "{x}"' for x in tops.split()]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(wires)} {settings} }}\n'


def dense(bottom, top):
    return layer("InnerProduct", bottom, top, "inner_product_param { num_output: 2 }")


SHAPES = "input_param { shape { dim: [4, 2] } shape { dim: 4 } shape { dim: [4, 2] } }"
BODY = layer("Input", "", "data label target", SHAPES) + dense("data", "a")
LOSS = layer("SoftmaxWithLoss", "a label", "loss")
LOST_DATA = 'data_param { source: "gone" batch_size: 8 }'


def write(text):
    Path("train.prototxt").write_text(text)
    return "train.prototxt"


@pytest.mark.parametrize(
    ("head", "layers", "outputs"),
    [
        pytest.param(LOSS + layer("Accuracy", "a label", "right"), "a prob", "prob", id="softmax"),
        pytest.param(layer("Accuracy", "a label", "right"), "a prob", "prob", id="accuracy-alone"),
        pytest.param(
            layer("Softmax", "a", "p") + layer("Accuracy", "p label", "right"),
            "a p",
            "p",
            id="accuracy-of-probabilities",
        ),
        pytest.param(LOSS + layer("Softmax", "a", "p"), "a p", "p", id="no-second-softmax"),
        pytest.param(layer("HingeLoss", "a label", "loss"), "a", "a", id="plain-scores"),
        pytest.param(layer("EuclideanLoss", "target a", "loss"), "a", "a", id="truth-comes-first"),
        pytest.param(
            dense("a", "side")
            + layer("SoftmaxWithLoss", "side label", "side_loss", "loss_weight: 0.3")
            + LOSS,
            "a prob",
            "prob",
            id="side-head-is-dropped",
        ),
        pytest.param(
            LOSS
            + dense("data", "b")
            + layer("EuclideanLoss", "b target", "l2", "loss_weight: 0.5"),
            "a prob b",
            "b prob",
            id="second-task-is-kept",
        ),
        pytest.param(
            layer("Flatten", "label", "flat") + layer("SoftmaxWithLoss", "a flat", "loss"),
            "a prob",
            "prob",
            id="layers-of-labels-are-dropped",
        ),
        pytest.param(
            layer("Dropout", "a", "a", "include { phase: TRAIN }") + LOSS,
            "a prob",
            "prob",
            id="test-phase",
        ),
        pytest.param(
            layer("Slice", "a", "b c")
            + layer("Silence", "c label", "")
            + layer("HingeLoss", "b label", "loss"),
            "a b Silence",
            "b",
            id="spare-top-stays-silent",
        ),
    ],
)
def test_what_a_deploy_net_keeps(desk, head, layers, outputs):
    model = load_model(write(BODY + head))
    net = model.build()
    assert [x.name for x in model.net.spec.layer] == ["data", *layers.split()]
    assert (net.inputs, net.outputs) == (["data"], outputs.split())


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("SoftmaxWithLoss", lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
        ("SigmoidCrossEntropyLoss", lambda x: 1 / (1 + np.exp(-x))),
    ],
)
def test_a_loss_becomes_its_probabilities(desk, loss, expected):
    text = layer("Input", "", "data label target", SHAPES) + layer(loss, "data label", "loss")
    x = np.arange(8, dtype=np.float32).reshape(4, 2) ** 2 / 10
    prob = load_model(write(text)).build().forward(data=x)["prob"]
    np.testing.assert_allclose(prob, expected(x), rtol=1e-5)


def test_batch_norm_uses_its_stored_statistics(desk):
    norm = layer("BatchNorm", "a", "a", "batch_norm_param { use_global_stats: false }")
    net = load_model(write(BODY + norm.replace('name: "a"', 'name: "bn"') + LOSS)).build()
    for blob, value in zip(net.params["bn"], ([-2, 0], 1, 1), strict=True):
        blob.data[...] = value
    np.testing.assert_allclose(net.forward(["a"])["a"], [[2, 0]] * 4, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "inputs", "prob"),
    [
        ("lenet", {"data": [1, 1, 28, 28]}, [1, 10]),
        ("addition", {"data": [11, 1], "cont": [11, 1]}, [11, 1, 10]),
    ],
)
def test_the_written_net_builds(desk, config, inputs, prob):
    facts = json.loads(desk.run(f"deploy configs/{config}.prototxt -o out.prototxt --json").stdout)
    assert (facts["inputs"], facts["outputs"]) == (inputs, {"prob": prob})
    result = netrun.Net("out.prototxt", netrun.TEST).forward()["prob"]
    np.testing.assert_allclose(result.sum(-1), 1, rtol=1e-5)


def test_without_its_data_a_net_needs_a_crop_or_a_shape(desk):
    head = dense("data", "a") + LOSS
    write(layer("Data", "", "data label", LOST_DATA) + head)
    assert "--shape" in desk.run("deploy train.prototxt", status=1).stderr
    assert "dim: 7" in desk.run("deploy train.prototxt --shape 1x1x7x5").stdout
    crop = 'transform_param { crop_size: 6 mean_file: "gone.binaryproto" }'
    write(layer("Data", "", "data label", LOST_DATA + crop) + head)
    assert load_model("train.prototxt").build().blobs["data"].shape == (1, 3, 6, 6)


def test_the_training_net_is_not_overwritten(desk):
    desk.run(f"deploy {write(BODY + LOSS)} -o ./train.prototxt", status=1)
    assert Path("train.prototxt").read_text() == BODY + LOSS


@pytest.mark.parametrize(
    "text",
    [
        BODY + layer("Accuracy", "a label", "right") + layer("InnerProduct", "a", "b"),
        'input: "data" input_shape { dim: [1, 2] }\n'
        'layers { name: "a" type: RELU bottom: "data" top: "a" include { phase: TRAIN } }\n'
        '\nlayers { name: "b" type: INNER_PRODUCT bottom: "data" top: "b" }',
    ],
)
def test_errors_point_into_the_training_net(desk, text):
    with pytest.raises(NetrunError, match=r"train\.prototxt:4:"):
        load_model(write(text)).build()
