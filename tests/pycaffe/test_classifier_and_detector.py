import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import netrun

PIXELS = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype="uint8")
SETTINGS = {"mean": np.array([1, 2, 3]), "raw_scale": 255, "channel_swap": (2, 1, 0)}


@pytest.fixture
def files(tmp_path):
    """A net that returns its input, flattened."""
    net, weights = tmp_path / "net.prototxt", tmp_path / "net.caffemodel"
    net.write_text("""input: "x" input_shape { dim: [3, 3, 4, 4] }
        layer { name: "y" type: "Flatten" bottom: "x" top: "y" }""")
    netrun.Net(net, netrun.TEST).save(weights)
    Image.fromarray(PIXELS).save(tmp_path / "image.png")
    return net, weights


def as_the_net_sees(pixels):
    return (pixels[..., ::-1] - np.array([1, 2, 3])).transpose(2, 0, 1).ravel()


def test_the_classifier_takes_the_centre(files):
    classifier = netrun.Classifier(*files, image_dims=(8, 8), input_scale=2, **SETTINGS)
    scores = classifier.predict([PIXELS / 255] * 4, oversample=False)
    assert_allclose(scores, [2 * as_the_net_sees(PIXELS[2:6, 2:6])] * 4, atol=1e-3)


def test_the_classifier_averages_ten_crops(files):
    scores = netrun.Classifier(*files, image_dims=(8, 8), **SETTINGS).predict([PIXELS / 255])
    five = [PIXELS[y : y + 4, x : x + 4] for y, x in [(0, 0), (0, 4), (4, 0), (4, 4), (2, 2)]]
    mean = np.mean(five + [crop[:, ::-1] for crop in five], 0)
    assert_allclose(scores, [as_the_net_sees(mean)], atol=1e-3)


def test_the_classifier_resizes_to_its_input_by_default(files):
    scores = netrun.Classifier(*files).predict([np.full((9, 5, 3), 2), np.full((1, 1, 3), 3)])
    assert_allclose(scores, np.full((2, 48), [[2], [3]]), 1e-6)


def test_the_detector_scores_each_window(files):
    path, windows = files[0].with_name("image.png"), [[0, 1, 4, 5], [3.0, 4.0, 7.0, 8.0]]
    found = netrun.Detector(*files, **SETTINGS).detect_windows(zip([path], [windows], strict=True))
    assert [(d["filename"], d["window"]) for d in found] == [(path, w) for w in windows]
    expected = [as_the_net_sees(PIXELS[:4, 1:5]), as_the_net_sees(PIXELS[3:7, 4:])]
    assert_allclose([d["prediction"] for d in found], expected, atol=1e-3)


def test_context_outside_the_image_is_the_mean(files):
    detector = netrun.Detector(*files, context_pad=1, **SETTINGS)
    crop = detector.crop(np.ones((8, 8, 3)), [0, 0, 3, 3])
    expected = np.full((4, 4, 3), np.array([3, 2, 1]) / 255)
    expected[1:, 1:] = 1
    assert_allclose(crop, expected, 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda files: netrun.Detector(*files, context_pad=2), "does not fit in 4x4"),
        (lambda files: netrun.Detector(*files).crop(PIXELS, [9, 0, 12, 4]), "holds no pixel"),
        (lambda files: netrun.Detector(*files).detect_selective_search([]), "`detect_windows`"),
        (lambda files: netrun.Classifier(*files, (3, 3)).predict([PIXELS]), "cannot crop 4x4"),
    ],
)
def test_mistakes_are_explained(files, call, message):
    with pytest.raises(netrun.NetrunError, match=message):
        call(files)
