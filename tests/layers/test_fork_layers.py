"""What the table of examples cannot show about the forks' layers."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from netrun import TEST, NetrunError, get_solver
from netrun.layers.forks import boxes
from netrun.net.plan import Plan

from . import fork_references as fork
from .fork_examples import BOXES, IMAGES, MAPS, PRIORS, ROWS
from .one_layer import Example as E
from .test_layer_errors import X0, X1, X2, underlined

MANY_PRIORS = fork.prior_boxes((4, 5), (40, 50), [12], [24], [2], [0.1, 0.1, 0.2, 0.2])


def detection(settings, classes=3):
    return f"detection_output_param {{ num_classes: {classes} {settings} }}"


# fmt: off
DETECTIONS = [
    ("", {}),
    ("code_type: CORNER_SIZE clip: true", {"code": "CORNER_SIZE", "clip": True}),
    ("code_type: CENTER_SIZE variance_encoded_in_target: true",
     {"code": "CENTER_SIZE", "encoded": True}),
    ("share_location: false background_label_id: -1", {"background": None}),
    ("background_label_id: 2 confidence_threshold: 0.6", {"background": 2, "floor": 0.6}),
    ("keep_top_k: 25 nms_param { nms_threshold: 0.2 }", {"keep_top_k": 25, "threshold": 0.2}),
    ("keep_top_k: 15 nms_param { top_k: 12 }", {"keep_top_k": 15, "top_k": 12}),
    ("keep_top_k: 50 nms_param { nms_threshold: 0.8 eta: 0.9 }",
     {"keep_top_k": 50, "threshold": 0.8, "eta": 0.9}),
    ("confidence_threshold: 1", {"floor": 1}),
    ("nms_param { top_k: 0 }", {"top_k": 0}),
    ("keep_top_k: 0", {"keep_top_k": 0}),
]
# fmt: on


@pytest.mark.parametrize(("settings", "formula"), DETECTIONS)
@pytest.mark.parametrize("block", [7, boxes.BLOCK])
def test_detections_are_those_of_greedy_suppression(settings, formula, block, monkeypatch):
    monkeypatch.setattr(boxes, "BLOCK", block)
    random, count = np.random.default_rng(0), MANY_PRIORS.shape[2]
    offsets = random.normal(0, 0.4, (2, count * (3 if "share" in settings else 1)))
    scores = random.random((2, count // 4 * 3))
    net = E("DetectionOutput", detection(settings), offsets, scores, MANY_PRIORS).net()
    expected = fork.detections(offsets, scores, MANY_PRIORS, 3, **formula)
    assert_allclose(net.forward()["y0"], expected, atol=1e-5)


def test_of_equal_scores_the_first_prior_wins():
    settings, scores = detection("nms_param { top_k: 5 }", classes=2), np.ones((1, 24))
    net = E("DetectionOutput", settings, np.zeros((1, 48)), scores, PRIORS).net()
    expected = fork.detections(np.zeros((1, 48)), scores, PRIORS, 2, top_k=5)
    assert_allclose(net.forward()["y0"], expected, atol=1e-6)


def test_a_detector_follows_the_size_of_its_image(make_net, backend):
    net = make_net(
        f"""layer {{ name: "p" type: "PriorBox" bottom: "map" bottom: "image" top: "priors"
                     prior_box_param {{ min_size: 8 }} }}
            layer {{ name: "d" type: "DetectionOutput" top: "found" {detection("", classes=2)}
                     bottom: "offsets" bottom: "scores" bottom: "priors" }}""",
        TEST,
        map=(1, 1, 1, 2),
        image=(1, 3, 20, 20),
        offsets=(1, 8),
        scores=(1, 4),
    )
    for size in (20, 20), (10, 40), (20, 20):
        net.blobs["image"].reshape(1, 3, *size)
        corners = fork.prior_boxes((1, 2), size, [8])[0, 0].reshape(2, 4)
        assert_allclose(net.forward()["found"][0, 0, :, 3:], corners, atol=1e-6)


def test_the_first_pass_of_a_detector_needs_no_replay(make_net, monkeypatch):
    monkeypatch.delattr(Plan, "pay")
    net = make_net(
        f"""layer {{ name: "p" type: "PriorBox" bottom: "x" bottom: "x" top: "priors"
                     prior_box_param {{ min_size: 1 }} }}
            layer {{ name: "s" type: "Sigmoid" bottom: "x" top: "s" }}
            layer {{ name: "f" type: "Flatten" bottom: "s" top: "f" }}
            layer {{ name: "d" type: "DetectionOutput" top: "found" {detection("", classes=4)}
                     bottom: "f" bottom: "f" bottom: "priors" }}""",
        x=(1, 4, 1, 1),
    )
    assert net.forward()["found"][0, 0, :, 1].tolist() == [1, 2, 3]


def random_boxes(count):
    random = np.random.default_rng(3)
    corners = random.integers(-40, 300, (count, 2))
    sizes = random.integers(0, 400, (count, 2))
    return np.column_stack([random.integers(0, 2, count), corners, corners + sizes])


@pytest.mark.parametrize("bins", [(1, 1), (7, 7), (2, 5)])
def test_roi_pooling_and_its_gradient(bins):
    settings = f"pooled_h: {bins[0]} pooled_w: {bins[1]} spatial_scale: 0.0625"
    # Whole numbers, for ties: the gradient goes to the first maximum.
    x, rois = np.random.default_rng(4).integers(-9, 3, (2, 3, 17, 21)), random_boxes(30)
    example = E("ROIPooling", f"roi_pooling_param {{ {settings} }}", x, rois)
    results = example.run(net := example.net())
    assert_array_equal(results["y0"], fork.roi_pooling(x, rois, bins, 0.0625))
    expected, positions = np.zeros(x.size), np.arange(x.size).reshape(x.shape)
    for n, c in np.ndindex(len(rois), 3):
        for place, cells in fork.roi_bins(rois[n], bins, 0.0625):
            if (inside := positions[rois[n, 0], c][cells].ravel()).size:
                expected[inside[x.flat[inside].argmax()]] += net.blobs["y0"].diff[n, c][place]
    assert_allclose(results["x0.diff"].ravel(), expected, atol=1e-5)


def test_position_sensitive_bins_have_the_forks_edges(backend):
    settings = "psroi_pooling_param { output_dim: 1 group_size: 7 spatial_scale: 0.0625 }"
    net = E("PSROIPooling", settings, (2, 49, 17, 21), rois := random_boxes(40)).net()
    expected = fork.psroi_pooling(net.blobs["x0"].data, rois, 7, 0.0625)
    assert_allclose(net.forward()["y0"], expected, atol=1e-5)


def roi(rois=BOXES, settings="pooled_h: 2 pooled_w: 2"):
    return E("ROIPooling", f"roi_pooling_param {{ {settings} }}", MAPS, rois)


def psroi(rois=BOXES, settings="output_dim: 2 group_size: 2 spatial_scale: 1"):
    return E("PSROIPooling", f"psroi_pooling_param {{ {settings} }}", MAPS, rois)


@pytest.mark.parametrize("pooling", [roi, psroi])
def test_no_boxes_give_an_empty_top(pooling):
    results = pooling(np.zeros((0, 5))).run()
    assert results["y0"].shape[0] == 0
    assert not results["x0.diff"].any()


def test_a_box_may_be_as_large_as_floats_are():
    net = roi([[0, -3e38, -3e38, 3e38, 3e38]], "pooled_h: 1 pooled_w: 1 spatial_scale: 4").net()
    assert_array_equal(net.forward()["y0"].ravel(), net.blobs["x0"].data[0].max((1, 2)))


def test_a_net_of_fork_layers_learns(tmp_path, backend):
    (file := tmp_path / "net.prototxt").write_text("""
        solver { base_lr: 0.02 momentum: 0.9 lr_policy: "fixed" max_iter: 40 }
        input: ["x", "rois", "goal"]
        input_shape { dim: [2, 4, 6, 6] } input_shape { dim: [3, 5] } input_shape { dim: [3, 16] }
        layer { name: "a" type: "ConvolutionDepthwise" bottom: "x" top: "a"
                convolution_param { kernel_size: 3 weight_filler { type: "msra" } } }
        layer { name: "b" type: "BN" bottom: "a" top: "a" bn_param { momentum: 0.9 } }
        layer { name: "c" type: "ReLU6" bottom: "a" top: "a" }
        layer { name: "d" type: "Interp" bottom: "a" top: "d" interp_param { zoom_factor: 2 } }
        layer { name: "e" type: "ROIPooling" bottom: "d" bottom: "rois" top: "e"
                roi_pooling_param { pooled_h: 2 pooled_w: 2 } }
        layer { name: "loss" type: "SmoothL1Loss" bottom: "e" bottom: "goal" top: "loss" }""")
    solver = get_solver(file)
    blobs = solver.net.blobs
    blobs["x"].data[...] = np.random.default_rng(0).normal(size=blobs["x"].shape)
    blobs["rois"].data[...] = [[0, 0, 0, 6, 6], [1, 1, 2, 5, 6], [1, 0, 0, 3, 3]]
    blobs["goal"].data[...] = 3
    before = float(solver.net.forward()["loss"])
    solver.step(40)
    assert blobs["loss"].data < before / 10


def test_unpooling_puts_maxima_back(make_net, backend):
    net = make_net(
        """layer { name: "p" type: "Pooling" bottom: "x" top: "p" top: "mask"
                   pooling_param { kernel_size: 2 stride: 2 } }
           layer { name: "u" type: "Upsample" bottom: "p" bottom: "mask" top: "y"
                   upsample_param { scale: 2 pad_out_w: true } }""",
        x=(1, 1, 2, 3),
    )
    assert net.forward(x=[[[[1, 2, 6], [4, 3, 5]]]])["y"].tolist() == [[[[0, 0, 6], [4, 0, 0]]]]


def test_relu6_saturates_and_leaks():
    results = E("ReLU6", "relu6_param { negative_slope: 0.5 }", [-14, 1, 5.5, 7]).run()
    assert results["y0"].tolist() == [-7, 1, 5.5, 6]
    assert (results["x0.diff"] != 0).tolist() == [True, True, True, False]


@pytest.mark.parametrize("settings", ["momentum: 0.75", "moving_average: true decay: 0.25"])
def test_bn_keeps_running_statistics(settings):
    net = E("BN", f"bn_param {{ {settings} }}", IMAGES).net()
    x, stored = net.blobs["x0"].data, net.params["layer"][2:]
    before = [blob.data.copy() for blob in stored]
    net.forward()
    for blob, old, new in zip(stored, before, (np.mean, np.var), strict=True):
        assert_allclose(blob.data, 0.75 * old + 0.25 * new(x, (0, 2, 3), keepdims=True), 1e-5)


def test_a_frozen_bn_learns_nothing():
    results = E("BN", "bn_param { frozen: true }", IMAGES).run()
    assert results["x0.diff"].all()
    assert not any(results[f"w{n}.diff"].any() for n in range(4))


@pytest.mark.parametrize(
    ("settings", "phase", "survivor"),
    [("scale_train: false", 0, 1), ("sample_weights_test: true", TEST, 2)],
)
def test_the_forks_dropouts(settings, phase, survivor):
    net = E("Dropout", f"dropout_param {{ {settings} }}", np.ones(99), phase=phase).net()
    assert set(net.forward()["y0"]) == {0, survivor}


def priors(settings):
    return E("PriorBox", f"prior_box_param {{ {settings} }}", IMAGES, IMAGES)


def detector(settings="", offsets=(2, 48), scores=(2, 36), priors=PRIORS):
    return E("DetectionOutput", detection(settings), offsets, scores, priors)


# fmt: off
ERRORS = [
    (priors(""), "needs a `min_size`", "prior_box_param"),
    (priors("min_size: [4, nan]"), "`min_size` of nan", "nan"),
    (priors("min_size: [4, 5] max_size: 9"), "once for each `min_size`", "9"),
    (priors("min_size: 4 max_size: 3"), "below its `min_size`", "3"),
    (priors("min_size: 4 aspect_ratio: 0"), "`aspect_ratio` of 0", "0"),
    (priors("min_size: 4 variance: [1, 2]"), "once or four times", "1"),
    (priors("min_size: 4 step: 2 step_h: 3"), "both `step` and `step_h`", "3"),
    (priors("min_size: 4 img_w: 3"), "needs both `img_h` and `img_w`", "3"),
    (E("PriorBox", "", IMAGES, ROWS), "four axes", X1),
    (detector(offsets=(2, 44)), "4 offsets for each of 12 priors", X0),
    (detector(scores=(2, 24)), "3 scores for each of 12 priors", X1),
    (detector(scores=(1, 36)), "in each of 2 images", X1),
    (detector(priors=(1, 48)), "priors of shape", X2),
    (detector("nms_param { eta: 2 }"), "`eta` above 0 and up to 1", "2"),
    (E("Normalize", "", (5,)), "channels on axis 1", X0),
    (E("BN", "bn_param { bn_mode: LEARN frozen: true }", IMAGES), "mixes", "bn_param"),
    (E("ConvolutionDepthwise", "convolution_param { kernel_size: 1 group: 2 }", IMAGES),
     "one channel for each of its 2 groups", X0),
    (E("Axpy", "", IMAGES, IMAGES, IMAGES), "a factor for each plane", X0),
    (E("Axpy", "", (2, 4), IMAGES, MAPS), "in both addends", X2),
    (E("SmoothL1Loss", "", ROWS, ROWS, IMAGES), "element count", X2),
    (E("SmoothL1Loss", "smooth_l1_loss_param { sigma: 0 }", ROWS, ROWS), "`sigma` of 0", "0"),
    (E("ShuffleChannel", "shuffle_channel_param { group: 3 }", IMAGES), "into 3 groups", X0),
    (E("Upsample", "upsample_param { scale: 0 }", IMAGES), "`scale` of at least 1", "0"),
    (E("Upsample", "upsample_param { scale: 99999 }", IMAGES), "cannot make its top", '"y0"'),
    (E("Upsample", "upsample_param { pad_out_h: true }", IMAGES), "a Pooling's mask", "true"),
    (E("Upsample", "", (1, 1, 1, 1), [[[[4]]]]), "only 0 to 3", X1),
    (E("Upsample", "", (1, 1, 1, 3), [[[[2, 5, 2]]]]), "position 2 from windows", X1),
    (E("Interp", "interp_param { }", IMAGES), "needs `height` and `width`", "interp_param"),
    (E("Interp", "interp_param { height: 3 }", IMAGES), "`width` of at least 1", "interp_param"),
    (E("Interp", "interp_param { zoom_factor: 2 pad_end: 1 }", IMAGES), "cannot crop", "1"),
    (roi(settings="pooled_h: 2"), "`pooled_w` of at least 1", "roi_pooling_param"),
    (roi([[0, 1, 2, 3]]), "a row for each box", X1),
    (roi([[2, 0, 0, 1, 1]]), "a box in image 2", X1),
    (roi([[0, 0, 0, np.inf, 1]]), "not finite", X1),
    (psroi([[-1, 0, 0, 1, 1]]), "a box in image -1", X1),
    (psroi([[0, 0, 0, np.nan, 1]]), "not finite", X1),
    (psroi(settings="output_dim: 2 group_size: 3 spatial_scale: 1"), "18 channels", X0),
    (psroi(settings="output_dim: 2 group_size: 2"), "`spatial_scale`", "psroi_pooling_param"),
    (E("Pooling", "pooling_param { kernel_size: 2 ceil_mode: true round_mode: FLOOR }", IMAGES),
     "contradicts", "true"),
]
# fmt: on


@pytest.mark.parametrize(("example", "words", "culprit"), ERRORS, ids=str)
def test_error(example, words, culprit):
    with pytest.raises(NetrunError, match=re.escape(words)) as caught:
        example.net().forward()
    assert underlined(caught.value) == culprit
