"""The expected values are OpenCV 4.14's, or follow from a formula."""

from pathlib import Path

import numpy as np
import pytest

from netrun import NetrunError, dnn
from netrun.backends.array import ArrayBackend

NET = """input: "data"
layer { name: "a" type: "Power" bottom: "data" top: "x" power_param { shift: -1 } }
layer { name: "a" type: "ReLU" bottom: "x" top: "x" }
layer { name: "halves" type: "Slice" bottom: "x" top: "left" top: "right" slice_param { axis: 3 } }
layer { name: "conv" type: "Convolution" bottom: "x" top: "y"
        convolution_param { num_output: 2 kernel_size: 1 } }
"""
X = np.float32([[[[-3, 5]]]])
PIXEL = np.uint8([[[10, 20, 30]]])
RAMP = np.uint8([[0, 50, 100, 150, 200], [10, 60, 110, 160, 210], [20, 70, 120, 170, 220]])
BOXES = [[0, 0, 10, 10], [1, 0, 10, 10], [4, 0, 10, 10], [30, 30, 5, 5]]
SCORES = [0.8, 0.9, 0.7, 0.5]


@pytest.fixture
def net():
    net = dnn.readNetFromCaffe(np.frombuffer(NET.encode(), np.uint8))
    net.getLayer(net.getLayerId("y")).blobs = [np.reshape([2, 3], (2, 1, 1, 1)), [[10, 20]]]
    net.setInput(X)
    return net


def flat(arrays):
    return [array.ravel().tolist() for array in arrays]


def test_layers_have_opencvs_names_and_numbers(net):
    assert net.getLayerNames() == ("a", "a_1", "halves", "y")
    assert net.getUnconnectedOutLayers().tolist() == [3, 4]
    assert net.getUnconnectedOutLayersNames() == ("halves", "y")
    assert [net.getLayerId(name) for name in ("_input", "a_1", "nobody")] == [0, 2, -1]
    assert (net.getLayer(2).type, net.getLayersCount("Slice"), net.empty()) == ("ReLU", 1, False)


def test_forward_gives_each_layers_own_top(net, backend):
    assert flat([net.forward()]) == [[10, 18, 20, 32]]
    assert flat(net.forward(["a", "a_1", "halves"])) == [[-4, 4], [0, 4], [0]]


def test_forward_and_retrieve_gives_all_tops(net):
    assert flat(net.forwardAndRetrieve(["halves"])[0]) == [[0], [4]]


def test_results_and_inputs_are_copies_and_shapes_may_change(net):
    first, blob = net.forward("a"), np.float32([[[[4, 4]]]])
    net.setInput(blob, "data", 2.0, (1,))
    blob[...] = 0
    assert flat([net.forward("a"), first]) == [[5, 5], [-4, 4]]
    net.setInput(np.zeros((2, 1, 3, 4), np.uint8))
    assert net.forward().shape == (2, 2, 3, 4)


def test_params_may_change_between_passes(net):
    net.forward()
    net.setParam("y", 1, np.zeros(2))
    assert flat([net.forward(), net.getParam("y")]) == [[0, 8, 0, 12], [2, 3]]


def test_detections_are_filled_up_with_zeros(desk):
    prototxt, weights = desk.model(desk.detector)
    buffers = (Path(name).read_bytes() for name in (prototxt, weights))
    nets = [dnn.readNet(weights, prototxt), dnn.readNet(prototxt, weights)]
    nets.append(dnn.readNetFromCaffe(*buffers))
    Path(weights).unlink()
    rows = [[0, 1, 0.25, 0.25, 0.25, 0.75, 0.75], [0, 2, 0.75, 0.25, 0.25, 0.75, 0.75]]
    for net in nets:
        net.setInput(np.zeros((1, 3, 8, 8)))
        assert net.forward().tolist() == [[[*rows, [0] * 7, [0] * 7]]]


@pytest.mark.parametrize(
    ("image", "settings", "expected"),
    [
        pytest.param(PIXEL, {"scalefactor": 2, "mean": 5}, [10, 40, 60], id="one-mean-is-blues"),
        pytest.param(PIXEL, {"mean": (1, 2, 3), "swapRB": True}, [29, 18, 7], id="swap-then-mean"),
        pytest.param(PIXEL[..., 0], {"mean": (1, 2, 3), "swapRB": True}, [9], id="grey"),
        pytest.param(RAMP, {"size": (2, 1)}, [48, 173], id="bytes"),
        pytest.param(np.float32(RAMP), {"size": (2, 1)}, [47.5, 172.5], id="floats"),
        pytest.param(RAMP, {"size": (2, 2), "crop": True}, [15, 90, 30, 105], id="crop"),
    ],
)
def test_blob_from_image(image, settings, expected):
    blob = dnn.blobFromImage(image, **settings)
    assert (blob.dtype, blob.ndim, blob.ravel().tolist()) == (np.float32, 4, expected)


def test_images_survive_a_blob():
    images = np.random.default_rng(0).integers(0, 256, (2, 4, 5, 3), np.uint8)
    np.testing.assert_array_equal(dnn.imagesFromBlob(dnn.blobFromImages(images)), images)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ((0.1, 0.6), [1, 2, 3]),
        ((0.1, 0.5), [1, 3]),
        ((0.5, 0.9), [1, 0, 2]),
        ((0.1, 0.6, 0.8), [1, 3]),
        ((0.1, 0.6, 1, 2), [1]),
        ((0.9, 0.6), []),
    ],
)
def test_suppression(settings, expected):
    assert list(dnn.NMSBoxes(BOXES, SCORES, *settings)) == expected


def test_suppression_within_classes():
    assert list(dnn.NMSBoxesBatched(BOXES, SCORES, [0, 1, 1, 1], 0.1, 0.5)) == [1, 0, 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: net.forward("left"), "that is a top of layer `halves`"),
        (lambda net: net.getLayer(9), "no layer `9`"),
        (lambda net: net.setInput(X, "image"), "no input `image`"),
        (lambda net: dnn.readNetFromCaffe(NET.encode()).forward(), "call `setInput` first"),
        (lambda net: dnn.readNet("model.onnx"), "not a Caffe model"),
        (lambda net: dnn.blobFromImage(None), "the image is None"),
        (lambda net: dnn.NMSBoxes(BOXES, [1], 0, 0), "one score"),
    ],
)
def test_mistakes_are_named(net, call, message):
    with pytest.raises(NetrunError, match=message):
        call(net)


def test_a_detector_stops_compiling_after_its_first_passes(desk, monkeypatch):
    flatten = 'layer { name: "flat" type: "Flatten" bottom: "conf" top: "flat" }'
    layers = desk.detector.replace('layer { name: "priors"', flatten + 'layer { name: "priors"')
    net = dnn.readNetFromCaffe(
        *desk.model(layers.replace('"loc" bottom: "conf"', '"loc" bottom: "flat"'))
    )
    net.setInput(np.zeros((1, 3, 8, 8)))
    for _ in range(3):
        net.forward()
    monkeypatch.delattr(ArrayBackend, "compile")
    assert net.forward()[0, 0, :, 2].tolist() == [0.25, 0.75, 0, 0]


def test_a_scripts_class_replaces_a_type_until_it_is_unregistered():
    class CentreCrop:
        def __init__(self, params, blobs):
            assert (params, blobs) == ({"axis": 2}, ())

        def getMemoryShapes(self, inputs):
            self.margin = (inputs[0][3] - inputs[1][3]) // 2
            return [inputs[1]]

        def forward(self, inputs):
            return [inputs[0][..., self.margin : -self.margin]]

    def crops(net):
        for width in (4, 6):
            net.setInput(np.arange(width).reshape(1, 1, 1, -1), "wide")
            net.setInput(X, "narrow")
            yield net.forward().ravel().tolist()

    text = b"""input: "wide" input: "narrow"
    layer { name: "c" type: "Crop" bottom: "wide" bottom: "narrow" top: "c" crop_param { axis: 2 } }
    """
    dnn.dnn_registerLayer("Crop", CentreCrop)
    try:
        net = dnn.readNetFromCaffe(text)
    finally:
        dnn.dnn_unregisterLayer("Crop")
    assert list(crops(net)) == [[1, 2], [2, 3]]
    assert list(crops(dnn.readNetFromCaffe(text))) == [[0, 1], [0, 1]]
