import io

import numpy as np
import pytest
from netrun.io import Transformer, load_image, oversample, resize_image
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import netrun
from netrun.proto import caffe_pb2

IMAGE = np.arange(24, dtype="float32").reshape(2, 4, 3) / 24


@pytest.mark.parametrize(
    ("mode", "pixel", "rgb"),
    [
        ("RGB", (255, 51, 0), [1, 0.2, 0]),
        ("RGBA", (255, 51, 0, 9), [1, 0.2, 0]),
        ("P", (255, 51, 0), [1, 0.2, 0]),
        ("CMYK", (0, 204, 255, 0), [1, 0.2, 0]),
        ("L", 51, [0.2] * 3),
        ("LA", (51, 9), [0.2] * 3),
        ("1", 1, [1] * 3),
        ("I;16", 13107, [0.2] * 3),
        ("F", 0.2, [0.2] * 3),
    ],
)
def test_load_image_gives_rgb_from_0_to_1(tmp_path, mode, pixel, rgb):
    Image.new(mode, (4, 2), pixel).save(tmp_path / "image.tiff")
    colour, grey = (load_image(tmp_path / "image.tiff", color) for color in (True, False))
    assert (colour.dtype, grey.dtype) == (np.float32, np.float32)
    assert_allclose(colour, np.full((2, 4, 3), rgb), 1e-6)
    assert grey.shape == (2, 4, 1)
    assert_allclose(grey, np.dot(rgb, [0.2125, 0.7154, 0.0721]), 1e-6)


@pytest.mark.parametrize("kept", [None, 0, 20, 60], ids=["missing", "empty", "header", "cut-short"])
def test_an_unreadable_image_is_named(tmp_path, kept):
    whole = io.BytesIO()
    Image.effect_noise((20, 20), 50).save(whole, "png")
    if kept is not None:
        (tmp_path / "cat.png").write_bytes(whole.getvalue()[:kept])
    with pytest.raises(OSError, match=r"cannot read the image `.*cat\.png`") as caught:
        load_image(tmp_path / "cat.png")
    assert isinstance(caught.value, netrun.NetrunError)


# Recorded from scikit-image 0.26 (three channels) and SciPy 1.17 (two).
@pytest.mark.parametrize(
    ("channels", "order", "expected"),
    [
        (3, 0, [0, 8, 8, 2, 5, 5, 9, 1, 1]),
        (3, 1, [1.3333, 4, 7, 3, 3.5, 5.6667, 8.3333, 5, 2.3333]),
        (3, 1, [4.1066, 4.0328, 5.213]),
        (3, 2, [0.9454, 3.323, 6.5217, 1.8907]),
        (3, 3, [0.5298, 3.6609, 7.9819, 3.0688, 1.9318, 6.3007, 9, 4.3846, 1.4786]),
        (3, 5, [4.4269, 5.6941]),
        (2, 1, [0, 4, 6.3333, 1]),
        (2, 3, [0, 4.4753, 7.5416, 1]),
    ],
)
@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2)], ids=["width", "height"])
def test_resize_image(channels, order, expected, axes):
    def image(row):
        return np.tile(np.reshape(row, (1, -1, 1)), (2, 1, channels)).transpose(axes)

    resized = resize_image(image([0, 8, 2, 5, 9, 1]), image(expected).shape[:2], order)
    assert resized.dtype == np.float32
    assert_allclose(resized, image(expected), atol=1e-4)


def test_oversample_takes_the_corners_the_centre_and_their_mirror_images():
    image = np.arange(20).reshape(4, 5, 1)
    crops = oversample([image, image + 100], (1, 2))
    five = [[0, 1], [3, 4], [15, 16], [18, 19], [6, 7]]
    assert crops.shape == (20, 1, 2, 1)
    assert crops[:10].squeeze().tolist() == five + [pair[::-1] for pair in five]
    assert_array_equal(crops[10:], crops[:10] + 100)


def full_transformer(mean):
    transformer = Transformer({"x": (1, 3, 2, 4)})
    transformer.set_input_scale("x", 0.5)
    transformer.set_mean("x", mean)
    transformer.set_raw_scale("x", 24)
    transformer.set_channel_swap("x", (1, 2, 0))
    transformer.set_transpose("x", (2, 0, 1))
    return transformer


@pytest.mark.parametrize(
    "mean",
    [
        pytest.param(np.array([1, 2, 3]), id="by-channel"),
        pytest.param(np.full((3, 2, 4), [[[1]], [[2]], [[3]]]), id="image"),
        pytest.param(np.full((3, 9, 7), [[[1]], [[2]], [[3]]]), id="image-of-another-size"),
    ],
)
def test_preprocess_keeps_its_order_and_deprocess_undoes_it(mean):
    transformer = full_transformer(mean)
    result = transformer.preprocess("x", IMAGE)
    expected = [(24 * IMAGE[..., source] - less) / 2 for source, less in [(1, 1), (2, 2), (0, 3)]]
    assert result.dtype == np.float32
    assert_allclose(result, expected, atol=1e-5)
    assert_allclose(transformer.deprocess("x", result[None]), IMAGE, atol=1e-6)


def test_preprocess_resizes():
    result = full_transformer(np.zeros(3)).preprocess("x", np.full((9, 3, 3), 0.5))
    assert_allclose(result, np.full((3, 2, 4), 6), 1e-6)


@pytest.mark.parametrize("shape", [(2, 4), (2, 4, 1)])
def test_preprocess_leaves_its_argument_alone(shape):
    transformer = Transformer({"x": [1, 1, 2, 4]})
    transformer.set_transpose("x", (2, 0, 1))
    transformer.set_raw_scale("x", 255)
    image = np.ones(shape, "float32")
    result = transformer.preprocess("x", image)
    assert (result.shape, result.min(), image.max()) == ((1, 2, 4), 255, 1)
    assert transformer.deprocess("x", result).shape == (2, 4, 1)


@pytest.mark.parametrize(
    ("blob", "shape"),
    [
        ({"shape": {"dim": [2, 1]}, "data": [1, 2]}, (2, 1)),
        ({"shape": {"dim": [2]}, "double_data": [1, 2]}, (2,)),
        ({"num": 1, "channels": 1, "height": 2, "width": 1, "data": [1, 2]}, (1, 1, 2, 1)),
    ],
)
def test_blobproto_to_array(blob, shape):
    array = netrun.io.blobproto_to_array(caffe_pb2.BlobProto(**blob))
    assert (array.dtype, array.shape, array.ravel().tolist()) == (np.float64, shape, [1, 2])


def test_arrays_survive_blobs_and_vectors_of_them():
    blob = netrun.io.array_to_blobproto(IMAGE.T, -IMAGE.T)
    assert (blob.shape.dim, blob.data) == ([3, 4, 2], IMAGE.T.ravel().tolist())
    assert_array_equal(netrun.io.blobproto_to_array(blob, return_diff=True), -IMAGE.T)
    encoded = netrun.io.arraylist_to_blobprotovector_str([IMAGE, np.array(3)])
    arrays = netrun.io.blobprotovector_str_to_arraylist(encoded)
    assert [array.tolist() for array in arrays] == [IMAGE.tolist(), 3]


@pytest.mark.parametrize(
    ("dtype", "label", "fields", "returned"),
    [
        ("uint8", np.int64(7), {"data": b"\0\2\1\3", "label": 7}, "uint8"),
        ("int16", None, {"float_data": [0, 2, 1, 3]}, "float64"),
    ],
)
def test_arrays_survive_a_datum(dtype, label, fields, returned):
    array = np.arange(4, dtype=dtype).reshape(2, 2, 1).T
    datum = netrun.io.array_to_datum(array, label)
    assert datum == caffe_pb2.Datum(channels=1, height=2, width=2, **fields)
    back = netrun.io.datum_to_array(datum)
    assert (back.dtype, back.tolist(), back.flags.writeable) == (returned, array.tolist(), True)


def without_a_transposition(transformer):
    transformer.set_channel_swap("x", (2, 1, 0))
    transformer.preprocess("x", IMAGE)


MISTAKES = {
    "no input `X`.*did you mean `x`": lambda t: t.set_raw_scale("X", 1),
    "must name the 3 axes": lambda t: t.set_transpose("x", (1, 0)),
    "must name the 3 channels": lambda t: t.set_channel_swap("x", (0,)),
    "a mean of 2 does not fit": lambda t: t.set_mean("x", np.ones(2)),
    "a mean of 1x3x2x4 does not fit": lambda t: t.set_mean("x", np.ones((1, 3, 2, 4))),
    "channels first, but the image is 2x4x3.*set_transpose": without_a_transposition,
    "the image is 1x2x4": lambda t: full_transformer([1, 2, 3]).preprocess("x", IMAGE[..., :1]),
    "cannot resize an array of 0x4x3": lambda t: resize_image(IMAGE[:0], (2, 2)),
    "`interp_order` is 6": lambda t: resize_image(IMAGE, (2, 2), 6),
    "cannot crop 3x3 from an image of 2x4x3": lambda t: oversample([IMAGE], (3, 3)),
    "channels x height x width, not 4x3": lambda t: netrun.io.array_to_datum(IMAGE[0]),
    "a whole number, not 1.9": lambda t: netrun.io.array_to_datum(IMAGE, 1.9),
    "holds an image file": lambda t: netrun.io.datum_to_array(caffe_pb2.Datum(encoded=True)),
    "holds 2 values": lambda t: netrun.io.blobproto_to_array(caffe_pb2.BlobProto(data=[1, 2])),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_value_errors_that_explain(message):
    with pytest.raises(ValueError, match=f"(?s){message}") as caught:
        MISTAKES[message](Transformer({"x": (1, 3, 2, 4)}))
    assert isinstance(caught.value, netrun.NetrunError)
