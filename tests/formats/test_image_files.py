import io

import numpy as np
import pytest
from PIL import Image

from netrun.errors import NetrunError
from netrun.formats.image import decode_image, encode_image

RGB = (200, 100, 53)


def saved(image, kind="PNG", **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def palette_image():
    image = Image.new("P", (1, 1))
    image.putpalette(RGB)
    return image


@pytest.mark.parametrize(
    ("content", "color", "gray", "stored"),
    [
        pytest.param(saved(Image.new("RGB", (1, 1), RGB)), RGB[::-1], 124, RGB[::-1], id="png"),
        pytest.param(
            saved(Image.new("RGB", (1, 1), RGB), "BMP"), RGB[::-1], 125, RGB[::-1], id="bmp-rounds"
        ),
        pytest.param(saved(Image.new("L", (1, 1), 9)), (9, 9, 9), 9, (9,), id="grey"),
        pytest.param(saved(Image.new("1", (1, 1), 1)), (255,) * 3, 255, (255,), id="one-bit"),
        pytest.param(saved(Image.new("I;16", (1, 1), 0x12FF)), (18,) * 3, 18, (18,), id="16-bit"),
        pytest.param(
            saved(Image.new("RGBA", (1, 1), (*RGB, 7))), RGB[::-1], 124, (*RGB[::-1], 7), id="alpha"
        ),
        pytest.param(
            saved(palette_image(), transparency=b"\7"),
            RGB[::-1],
            124,
            (*RGB[::-1], 7),
            id="palette-with-alpha",
        ),
    ],
)
def test_channels_are_opencvs(content, color, gray, stored):
    found = [tuple(decode_image(content, kind).ravel()) for kind in ("color", "gray", "stored")]
    assert found == [color, (gray,), stored]


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    content = saved(Image.new("RGB", (5, 2)), "JPEG", exif=exif)
    assert decode_image(content, "color").shape == (3, 5, 2)
    assert decode_image(content, "stored").shape == (3, 2, 5)


@pytest.mark.parametrize("extension", ["png", "bmp", "ppm", "tif"])
def test_lossless_round_trip(extension):
    pixels = np.arange(60, dtype=np.uint8).reshape(3, 4, 5)
    np.testing.assert_array_equal(decode_image(encode_image(pixels, extension), "color"), pixels)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(b"", "is empty", id="empty"),
        pytest.param(b"<html>", "not an image", id="web-page"),
        pytest.param(saved(Image.linear_gradient("L"), "JPEG")[:-300], "truncated", id="cut-short"),
    ],
)
def test_refuses(content, message):
    with pytest.raises(NetrunError, match=message):
        decode_image(content, "color")
