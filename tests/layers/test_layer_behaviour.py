"""The corners: ties, kinks, extreme values, padding, statistics and randomness."""

import numpy as np
import pytest

import netrun
from netrun.formats.weights import blob_from_array, write_binary

from . import references as ref
from .examples import EXAMPLES, IMAGES, LENGTHS, MATRIX, SEQUENCES
from .one_layer import Example as E

NAN, INF = np.nan, np.inf
assert_close = np.testing.assert_allclose

# fmt: off
CORNERS = {
    "relu-at-0": (E("ReLU", "", [0]), [0], [[0]]),
    "leaky-relu-at-0": (E("ReLU", "relu_param { negative_slope: 0.5 }", [0]), [0], [[0.5]]),
    "abs-at-0": (E("AbsVal", "", [0]), [0], [[0]]),
    "elu-at-0-and-far-out": (E("ELU", "", [0, 200, -200]), [0, 200, -1], [[1, 1, 0]]),
    "bnll-far-out": (E("BNLL", "", [0, 200, -200]), [np.log(2), 200, 0], [[0.5, 1, 0]]),
    "swish-far-out": (E("Swish", "", [200, -200]), [200, 0], [[1, 0]]),
    "cube-at-0": (E("Power", "power_param { power: 3 }", [0, -2]), [0, -8], [[0, 12]]),
    "clip-limits-are-inside": (
        E("Clip", "clip_param { min: 0 max: 1 }", [-1, 0, 1, 2]), [0, 0, 1, 1], [[0, 1, 1, 0]]),
    "softmax-far-out": (E("Softmax", "", [[1e4, -INF, 1e4]]), [[0.5, 0, 0.5]], [[[0, 0, 0]]]),
    "eltwise-tie-goes-to-the-second": (
        E("Eltwise", "eltwise_param { operation: MAX }", [1], [1], [1]), [1], [[0], [1], [0]]),
    "product-with-a-zero": (
        E("Eltwise", "eltwise_param { operation: PROD stable_prod_grad: false }", [0], [3]),
        [0], [[3], [0]]),
    "pooling-tie-goes-to-the-first": (
        E("Pooling", "pooling_param { kernel_size: 2 }", [[[[0, 1], [1, 1]]]]),
        [[[[1]]]], [[[[[0, 1], [0, 0]]]]]),
    "pooling-window-outside-is-0": (
        E("Pooling", "pooling_param { kernel_size: 1 stride: 2 }", [[[[-3, -4]]]]),
        [[[[-3, 0]]]], [[[[[1, 0]]]]]),
    "mvn-of-a-flat-plane": (E("MVN", "", [[[[2, 2]]]]), [[[[0, 0]]]], [[[[[0, 0]]]]]),
    "argmax-tie-goes-to-the-last": (
        E("ArgMax", "argmax_param { top_k: 3 }", [[5, 5, 0, 5]]), [[[3, 1, 0]]], []),
    "argmax-of-infinities": (
        E("ArgMax", "argmax_param { top_k: 4 }", [[-INF, NAN, -INF, 1]]), [[[1, 3, 2, 0]]], []),
    "accuracy-tie-is-wrong": (E("Accuracy", "", [[1, 1], [1, 0]], [0, 0]), 0.5, []),
    "accuracy-nan-is-wrong": (E("Accuracy", "", [[NAN, 0], [1, NAN]], [0, 0]), 0, []),
    "accuracy-of-nothing": (
        E("Accuracy", "accuracy_param { ignore_label: 0 }", [[1, 0]], [0]), 0, []),
    "softmax-loss-floor-keeps-the-gradient": (
        E("SoftmaxWithLoss", "", [[0, 1000]], [0]), 87.3365, [[[-1, 1]]]),
    "softmax-loss-of-nothing": (
        E("SoftmaxWithLoss", "loss_param { ignore_label: 7 }", [[0, 1]], [7]), 0, [[[0, 0]]]),
    "labels-are-truncated": (E("SoftmaxWithLoss", "", [[0, 0]], [1.9]), np.log(2), [[[0.5, -0.5]]]),
    "multinomial-floor": (
        E("MultinomialLogisticLoss", "", [[0, 1]], [0]), -np.log(1e-20), [[[-1e20, 0]]]),
    "cross-entropy-far-out": (
        E("SigmoidCrossEntropyLoss", "", [[500, -500, 500]], [[0, 0, 1]]), 500, [[[1, 0, 0]]]),
    "contrastive-pair-coincides": (
        E("ContrastiveLoss", "", [[1, 2]], [[1, 2]], [0]), 0.5, [[[0, 0]], [[0, 0]]]),
}
# fmt: on


@pytest.mark.parametrize(("example", "top", "diffs"), CORNERS.values(), ids=CORNERS)
def test_corner(example, top, diffs, backend):
    net = example.net()
    assert_close(net.forward()["y0"], top, rtol=1e-5, atol=1e-30)
    net.blobs["y0"].diff[...] = 1
    net.backward()
    for name, diff in zip(example.bottom_names, diffs, strict=False):
        assert_close(net.blobs[name].diff, diff, rtol=1e-5, atol=1e-30)


TEMPORAL = [e for e in EXAMPLES if e.type.startswith("Temporal") and len(e.bottoms) == 2]


@pytest.mark.parametrize("example", TEMPORAL, ids=str)
@pytest.mark.parametrize("padding", [NAN, INF])
def test_padding_reaches_no_result_and_no_gradient(example, padding, backend):
    net = example.net()
    net.blobs["x0"].data[np.arange(SEQUENCES[0])[:, None] >= LENGTHS] = padding
    np.testing.assert_equal(example.run(net), example.run())


@pytest.mark.parametrize(
    ("example", "fan_in"),
    [
        (E("TemporalConvolution", "temporal_convolution_param { num_output: 300 }", (5, 1, 4)), 20),
        (E("TemporalSubSampling", "subsampling_param { kernel_size: 3 }", (5, 1, 300)), 3),
        (E("SpatialConvolution", "convolution_param { num_output: 300 }", IMAGES), 100),
        (E("SpatialSubSampling", "", (1, 300, 2, 2)), 4),
    ],
    ids=str,
)
def test_torch3_params_start_uniform(example, fan_in):
    for blob in example.net(random_params=False).params["layer"]:
        scaled = blob.data * np.sqrt(fan_in)
        assert -1 <= scaled.min() < -0.9 < 0.9 < scaled.max() <= 1


@pytest.mark.parametrize(
    ("example", "values"),
    [
        (E("InnerProduct", "inner_product_param { num_output: 2 }", IMAGES), [0, 0]),
        (E("Scale", "scale_param { bias_term: true }", IMAGES), [1, 0]),
        (E("Scale", "scale_param { filler { } }", IMAGES), [0]),
        (E("PReLU", "", IMAGES), [0.25]),
        (E("BatchNorm", "", IMAGES), [0, 0, 0]),
        (E("Bias", "blobs { shape { dim: 2 } data: [7, 7] }", (1, 2)), [7]),
        (
            E(
                "SpatialSubSampling",
                "subsampling_param { weight_filler { value: 2 } bias_filler { value: 3 } }",
                IMAGES,
            ),
            [2, 3],
        ),
    ],
    ids=str,
)
def test_constant_starting_values(example, values):
    params = example.net(random_params=False).params["layer"]
    assert [set(blob.data.flat) for blob in params] == [{value} for value in values]


def filled(filler, shape=(40, 30, 3, 3)):
    planes, channels, size, _ = shape
    settings = f"num_output: {planes} kernel_size: {size} weight_filler {{ {filler} }}"
    example = E("Convolution", f"convolution_param {{ {settings} }}", (1, channels, size, size))
    return example.net(random_params=False).params["layer"][0].data


@pytest.mark.parametrize(
    ("filler", "mean", "variance"),
    [
        ('type: "uniform" min: 1 max: 4', 2.5, 9 / 12),
        ('type: "gaussian" mean: 2 std: 3', 2, 9),
        ('type: "gaussian" sparse: 20', 0, 20 / 40),
        ('type: "xavier"', 0, 1 / 270),
        ('type: "xavier" variance_norm: FAN_OUT', 0, 1 / 360),
        ('type: "msra" variance_norm: AVERAGE', 0, 2 / 315),
        ('type: "positive_unitball"', 1 / 270, 1 / (3 * 270**2)),
    ],
)
def test_random_fillers(filler, mean, variance):
    weights = filled(filler)
    assert weights.mean() == pytest.approx(mean, abs=0.05 * np.sqrt(variance))
    assert weights.var() == pytest.approx(variance, rel=0.07)


@pytest.mark.parametrize("ramp", [[0.5, 1, 0.5], [0.25, 0.75, 0.75, 0.25]])
def test_bilinear_filler(ramp):
    weights = filled('type: "bilinear"', (2, 1, len(ramp), len(ramp)))
    assert_close(weights[:, 0], [np.outer(ramp, ramp)] * 2)


def test_batch_norm_keeps_running_sums(backend):
    example = E("BatchNorm", "batch_norm_param { moving_average_fraction: 0.5 }", IMAGES)
    net = example.net(random_params=False)
    x = net.blobs["x0"].data.copy()
    net.forward()
    net.forward(x0=3 * x)
    expected = [3.5 * x.mean((0, 2, 3)), 9.5 * x.var((0, 2, 3), ddof=1), [1.5]]
    for blob, sums in zip(net.params["layer"], expected, strict=True):
        assert_close(blob.data, sums, rtol=1e-4)


@pytest.mark.parametrize(("kind", "axes"), [("BatchNorm", (0, 2, 3)), ("MVN", (2, 3))])
def test_variance_survives_a_large_mean(kind, axes, backend):
    net = E(kind, "", IMAGES).net()
    net.blobs["x0"].data[...] += 3000
    assert_close(net.forward()["y0"], ref.standardize(net.blobs["x0"].data * 1.0, axes), atol=0.01)


def test_dropout_keeps_the_mean_and_sends_the_gradient_through_the_same_mask(backend):
    net = E("Dropout", "dropout_param { dropout_ratio: 0.75 }", np.ones((100, 100))).net()
    first, second = (net.forward()["y0"].copy() for _ in range(2))
    assert set(first.flat) == {0, 4}
    assert first.mean() == pytest.approx(1, abs=0.07)
    assert (first * second).mean() == pytest.approx(1, abs=0.15)
    assert_close(net.backward(y0=np.ones((100, 100)))["x0"], second)


def test_stochastic_pooling_picks_in_proportion(backend):
    windows = np.tile([[0, 1], [3, 4]], (100, 100, 1, 1))
    net = E("Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 2 }", windows).net()
    picks = net.forward()["y0"]
    assert_close([(picks == n).mean() for n in (0, 1, 3, 4)], [0, 1 / 8, 3 / 8, 4 / 8], rtol=0.1)


def test_infogain_matrix_from_a_file(tmp_path, monkeypatch, backend):
    monkeypatch.chdir(tmp_path)
    write_binary("gain", blob_from_array(MATRIX.reshape(1, 1, 3, 3)))
    settings, labels = 'infogain_loss_param { source: "gain" }', np.array([2, 0])
    net = E("InfogainLoss", settings, (2, 3), labels).net()
    assert_close(net.forward()["y0"], ref.infogain(net.blobs["x0"].data, labels, MATRIX) / 2, 1e-5)
    assert not net.params
    with pytest.raises(netrun.NetrunError, match="needs a 4x4 matrix"):
        E("InfogainLoss", settings, (2, 4), labels).net()


def test_filter_follows_its_selector_from_pass_to_pass(make_net, backend):
    net = make_net(
        """
        force_backward: true
        layer { name: "f" type: "Filter" bottom: "x" bottom: "keep" top: "y" }
        layer { name: "loss" type: "Reduction" bottom: "y" top: "loss" loss_weight: 1 }
        """,
        x=(3, 2),
        keep=(3, 1),
    )
    assert net.blobs["y"].shape == (3, 2)
    x = np.arange(6).reshape(3, 2)
    for keep in np.array([[1, 0, 1], [0, 0, 0], [0, 1, 0]])[..., None]:
        assert net.forward(x=x, keep=keep)["loss"] == (x * keep).sum()
        assert_close(net.backward()["x"], np.broadcast_to(keep, x.shape))


@pytest.mark.parametrize(
    "example",
    [
        E("BatchNorm", "", (0, 3, 2, 2)),
        E("Convolution", "convolution_param { num_output: 2 kernel_size: 2 }", (0, 3, 2, 2)),
        E("SPP", "spp_param { pyramid_height: 2 }", (0, 3, 2, 2)),
        E("Reshape", "reshape_param { shape { dim: [-1, 2] } }", (0, 4)),
        E("EuclideanLoss", "", (0, 3), (0, 3)),
        E("HingeLoss", "", (0, 3), (0,)),
        E("SoftmaxWithLoss", "", (0, 3), (0,)),
    ],
    ids=str,
)
def test_an_empty_batch_as_from_filter_changes_nothing(example, backend):
    results = example.run(example.net(random_params=False))
    assert not any(array.any() for array in results.values())


def test_flatten_shares_its_diff_with_a_blob_that_was_changed_in_place(make_net, backend):
    net = make_net(
        """
        force_backward: true
        layer { name: "relu" type: "ReLU" bottom: "x" top: "x" }
        layer { name: "flat" type: "Flatten" bottom: "x" top: "y" }
        """,
        x=(1, 2, 1),
    )
    net.forward(x=[[[-1], [1]]])
    net.backward(y=[[5, 5]])
    assert net.blobs["y"].diff.tolist() == [[0, 5]]
