"""Each layer's model against the layer itself, which other tests hold to its formula."""

import math

import numpy as np
import pytest

import netrun
from netrun import compiler as ops

from ..layers import test_own_recurrent_layers as own
from ..layers.examples import CONT, EXAMPLES, FIVE, IMAGES, ROWS, SEQUENCES
from ..layers.one_layer import Example as E
from ..layers.test_fork_layers import DETECTIONS, MANY_PRIORS, detection


def is_exportable(example):
    draws = example.type == "Dropout" or "STOCHASTIC" in example.settings
    is_empty = any(isinstance(bottom, tuple) and 0 in bottom for bottom in example.bottoms)
    return example.top_names and not is_empty and not (draws and example.phase == netrun.TRAIN)


@pytest.mark.parametrize("example", list(filter(is_exportable, EXAMPLES)), ids=str)
def test_a_layer_gives_its_tops_at_any_batch_size(example, exported):
    model = exported(example.net())
    model.assert_agrees()
    model.assert_agrees(picks=[0, 1, 2, 3, 4, 0, 1])


# fmt: off
OPERATORS = [
    (E("Convolution", "convolution_param { num_output: 2 group: 2 kernel_size: 3 }", IMAGES),
     "Conv"),
    (E("Convolution", "convolution_param { num_output: 1 kernel_size: 1 }", (1, 1, 1, 1)), "Conv"),
    (E("Convolution", "convolution_param { num_output: 2 kernel_size: 3 stride: 4 pad: 1 }",
       (1, 2, 3, 4)), "Conv"),
    (E("ConvolutionDepthwise", "convolution_param { kernel_size: 3 }", IMAGES), "Conv"),
    (E("SpatialConvolution", "convolution_param { num_output: 3 }", IMAGES), "Conv"),
    (E("Deconvolution", "convolution_param { num_output: 2 kernel_size: 4 stride: 2 }", IMAGES),
     "ConvTranspose"),
    (E("Deconvolution", "convolution_param { num_output: 2 kernel_size: 4 stride: 2 pad: 1 }",
       (2, 3, 1, 1)), "ConvTranspose"),
    (E("Pooling", "pooling_param { kernel_size: 3 stride: 2 }", IMAGES), "MaxPool"),
    (E("Pooling", "pooling_param { pool: AVE kernel_size: 3 }", IMAGES), "AveragePool"),
    (E("Pooling", "pooling_param { pool: AVE global_pooling: true }", IMAGES), "GlobalAveragePool"),
    (E("InnerProduct", "inner_product_param { num_output: 3 }", IMAGES), "Reshape Gemm"),
    (E("ReLU", "", ROWS), "Relu"),
    (E("Softmax", "", ROWS), "Softmax"),
    (E("BatchNorm", "", IMAGES, phase=netrun.TEST), "BatchNormalization"),
    (E("Permute", "permute_param { order: [0, 2, 3, 1] }", (1, 3, 1, 2)), "Transpose"),
    (E("Upsample", "upsample_param { scale: 2 }", IMAGES), "Resize"),
    (E("PriorBox", "prior_box_param { min_size: 2 }", IMAGES, IMAGES), "Identity"),
]
# fmt: on


@pytest.mark.parametrize(("example", "operators"), OPERATORS, ids=str)
def test_a_common_layer_is_an_ordinary_operator(example, operators, exported):
    model = exported(example.net())
    assert model.operators == operators.split()
    assert model.inputs["x0"][0] == "batch"
    model.assert_agrees()


@pytest.mark.parametrize("method", ["MAX", "AVE"])
@pytest.mark.parametrize("mode", ["CEIL", "FLOOR"])
@pytest.mark.parametrize(("kernel", "stride", "pad"), [(1, 3, 0), (2, 3, 0), (2, 2, 1), (4, 3, 2)])
def test_pooling_rounds_as_caffe_does(method, mode, kernel, stride, pad, exported):
    window = f"kernel_size: {kernel} stride: {stride} pad: {pad} round_mode: {mode}"
    exported(
        E("Pooling", f"pooling_param {{ pool: {method} {window} }}", IMAGES).net()
    ).assert_agrees()


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_unbroken_streams_take_the_recurrent_operator(kind, exported):
    example = E(kind, FIVE, SEQUENCES, CONT.clip(np.arange(9)[:, None] > 0), (3, 2))
    model = exported(example.net())
    branch = next(x for node in model.nodes for x in node.attribute if x.name == "then_branch")
    assert kind in [node.op_type for node in branch.g.node]
    assert model.inputs == {"x0": [9, "batch", 4], "x1": [9, "batch"], "x2": ["batch", 2]}
    model.assert_agrees()


def test_a_carried_state_goes_on_from_run_to_run(exported):
    net = E("LSTM", FIVE, (1, 3, 4), np.ones((1, 3))).net()
    model = exported(net, carry_state=True)
    states = {f"layer.state{n}": np.zeros((1, 3, 5)) for n in (0, 1)}
    for _ in range(3):
        results = model.run(x0=net.blobs["x0"].data, x1=net.blobs["x1"].data, **states)
        np.testing.assert_allclose(results["y0"], net.forward()["y0"], atol=1e-5)
        states = {name: results[f"{name}.next"] for name in states}


@pytest.mark.parametrize("kind", [*own.ROLLED, own.Forgetful, own.Skip, own.FeedsBackItsChoice])
def test_a_users_recurrent_layer_exports(kind, exported):
    x = own.INDICES if issubclass(kind, own.Lookup) else SEQUENCES
    model = exported(own.example(kind, x, phase=netrun.TEST).net())
    assert model.inputs["x0"][1] == "batch"
    model.assert_agrees(picks=[0, 1])


def diagonal(layer, x):
    n, i = ops.axes(x.shape[0], 4)
    return ops.view(x, (n, i, 3 - i, i + 4), (x.shape[0], 4), fill=7)


def overlap_add(layer, x):
    n, c, y, k = ops.axes(*x.shape)
    w = layer.weights((6,))
    return ops.contract(x.at(n, c, y, k), w.at(k), (n, 2 * y + k - 1), (x.shape[0], 12))


def gram(layer, x):
    n, a, b, y, z = ops.axes(x.shape[0], 4, 4, 5, 6)
    return ops.contract(x.at(n, a, y, z), x.at(n, b, y, z), (n, a, b))


def almost_a_convolution(layer, x):
    n, k, c, y, z, r, s = ops.axes(x.shape[0], 2, 4, 3, 4, 3, 3)
    w = layer.weights((2, 4, 3, 3))
    return ops.contract(x.at(n, c, y + r, z + s), w.at(k, c, s, r), (n, k, y, z))


def running_sum(layer, x):
    rows = ops.transpose(x, (1, 0, 2, 3))
    start = ops.full(rows.shape[1:], 1)
    _, (before,) = ops.scan(
        lambda states, entries: ([states[0] + entries[0]], states), [start], [rows]
    )
    return before


def share_of_the_batch(layer, x):
    return ops.where(ops.where(x > 0, x < 1, x < -1), x / x.shape[0], x * (1 / x.size))


OWN = [diagonal, overlap_add, gram, almost_a_convolution, running_sum, share_of_the_batch]


@pytest.mark.parametrize("forward", OWN)
@pytest.mark.parametrize("name", ["Own", "Softmax"])
def test_a_users_layer_exports_under_any_name(forward, name, exported):
    netrun.register_layer(name)(forward)
    model = exported(E(name, "", IMAGES).net())
    assert model.inputs["x0"] == ["batch", 4, 5, 6]
    model.assert_agrees()
    model.assert_agrees(picks=[1])


def test_a_batch_size_that_cannot_be_followed_stays_fixed(exported, caplog):
    netrun.register_layer("Own")(lambda layer, x: x * math.sqrt(x.shape[0]))
    model = exported(E("Own", "", ROWS).net())
    assert model.inputs["x0"] == [5, 7]
    assert "fixes the batch size of `x0`" in caplog.text
    model.assert_agrees()


@pytest.mark.parametrize("settings", [text for text, _ in DETECTIONS if "eta" not in text])
@pytest.mark.parametrize("levels", [4, 10**6], ids=["ties", "no-ties"])
def test_detections_are_the_layers(settings, levels, exported):
    random, count = np.random.default_rng(0), MANY_PRIORS.shape[2]
    offsets = random.normal(0, 0.9, (2, count * (3 if "share" in settings else 1)))
    scores = random.integers(levels, size=(2, count // 4 * 3)) / levels
    model = exported(E("DetectionOutput", detection(settings), offsets, scores, MANY_PRIORS).net())
    assert model.outputs == {"y0": [1, 1, "y0_rows", 7]}
    model.assert_agrees(picks=[1, 0, 1])
