"""Image files as OpenCV, and so Caffe, sees them: bytes in (channel, row, column) order, BGR."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from netrun.errors import NetrunError

if TYPE_CHECKING:
    from PIL.Image import Image

Channels = Literal["color", "gray", "stored"]
"""Three channels, one, or those of the file, which are four if it has transparency."""

ENCODINGS = {
    "bmp": "BMP",
    "jpeg": "JPEG",
    "jpg": "JPEG",
    "pgm": "PPM",
    "png": "PNG",
    "ppm": "PPM",
    "tif": "TIFF",
    "tiff": "TIFF",
    "webp": "WEBP",
}
"""Pillow's name for each file extension that can be written."""

# Pillow knows more, but hands some of them to other programs.
_DECODERS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "GIF", "JPEG2000", "SUN")
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|BM|P[1-6]\s|II[*+]\0|MM\0[*+]|RIFF....WEBP|GIF8|\0\0\0\x0cjP|\xffO\xffQ"
    rb"|Y\xa6j\x95",
    re.DOTALL,
)
_OPENCV_SAVES_WITH: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95},
    "WEBP": {"lossless": True},
}


def starts_like_image(start: bytes) -> bool:
    """Whether a file with these first 12 bytes is of a format that can be decoded."""
    return bool(_SIGNATURE.match(start))


def decode_image(content: bytes, channels: Channels) -> np.ndarray:
    """Return the pixels of an image file. Errors speak of the file as "it"."""
    from PIL import ImageOps

    with _opened(content) as image:
        if channels == "gray":
            # A JPEG holds its grey values as they are.
            image.draft("L", None)
        image.load()
        if channels != "stored":
            ImageOps.exif_transpose(image, in_place=True)
        return _pixels(image, channels)


def decode_fitted(content: bytes, shape: tuple[int, ...]) -> np.ndarray:
    """Return an image file as a person sees it, upright and on white, squeezed into `shape`.

    Unlike OpenCV's, this resizing averages all the pixels, so large photos do not turn to noise.
    """
    from PIL import Image, ImageOps

    channels, height, width = shape
    mode = "L" if channels == 1 else "RGB"
    with _opened(content) as opened:
        # libjpeg can decode at 1/2, 1/4 or 1/8 of the size. The image may yet be turned.
        opened.draft(mode, (max(height, width),) * 2)
        ImageOps.exif_transpose(opened, in_place=True)
        image: Image.Image = opened
        if image.mode.startswith(("I", "F")):
            image = Image.fromarray(_pixels(image, "gray")[0])
        elif image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        if image.mode != mode:
            image = image.convert(mode)
        return _pixels(image.resize((width, height), Image.Resampling.BILINEAR), "stored")


def fit_pixels(pixels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a decoded image in `shape`, resized as by `decode_fitted`. Bytes stay bytes."""
    from PIL import Image

    channels, height, width = shape
    if len(pixels) != channels and not {len(pixels), channels} <= {1, 3}:
        raise NetrunError(f"it has {len(pixels)} channels, and the net takes {channels}")
    dtype = np.uint8 if pixels.dtype == np.uint8 else np.float32
    if len(pixels) > channels:
        gray = np.tensordot([0.114, 0.587, 0.299], pixels, 1)[None]
        pixels = gray.round() if dtype is np.uint8 else gray
    planes = (Image.fromarray(plane) for plane in pixels.astype(dtype))
    resized = [np.asarray(x.resize((width, height), Image.Resampling.BILINEAR)) for x in planes]
    return np.broadcast_to(np.stack(resized), shape)


def stored_shape(content: bytes) -> tuple[int, int, int]:
    """Return an image file's channels (1 or 3), height and width, without decoding it."""
    from PIL import Image

    with _opened(content) as image:
        is_gray = image.mode != "P" and Image.getmodebase(image.mode) == "L"
        return 1 if is_gray else 3, image.height, image.width


@contextmanager
def _opened(content: bytes) -> Iterator[Image]:
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(content), formats=_DECODERS) as image:
            yield image
    except UnidentifiedImageError:
        raise NetrunError("it is not an image" if content else "it is empty") from None
    # Pillow's decoders raise exceptions of all kinds on damaged files.
    except Exception as error:
        raise NetrunError(f"it cannot be decoded: {error}") from None


def encode_image(pixels: np.ndarray, extension: str) -> bytes:
    """Return a file of a grey or a BGR image, in the format of one of `ENCODINGS`."""
    from PIL import Image

    image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels[::-1].transpose(1, 2, 0))
    kind, content = ENCODINGS[extension], io.BytesIO()
    try:
        image.save(content, kind, **_OPENCV_SAVES_WITH.get(kind, {}))
    except (OSError, ValueError) as error:
        raise NetrunError(f"it cannot be encoded as {kind}: {error}") from None
    return content.getvalue()


def _pixels(image: Image, channels: Channels) -> np.ndarray:
    planes: np.ndarray
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers")
    if image.mode.startswith("I"):
        planes = (np.asarray(image) >> 8).astype(np.uint8)[None]
    elif image.mode in ("1", "L"):
        planes = _planes(image, "L", "L")
    elif channels == "stored" and image.has_transparency_data:
        planes = _planes(image, "RGBA", "BGRA")
    else:
        planes = _planes(image, "RGB", "BGR")
    if channels == "gray" and len(planes) == 3:
        return _to_gray(planes, image.format)
    if channels == "color" and len(planes) == 1:
        return np.broadcast_to(planes, (3, *planes.shape[1:]))
    return planes


def _planes(image: Image, mode: str, bands: str) -> np.ndarray:
    if image.mode == "P" and mode != "L":
        # Pillow warns if a palette with transparency goes straight to RGB.
        image = image.convert("RGBA")
    if image.mode != mode:
        image = image.convert(mode)
    planes = b"".join([image.tobytes("raw", band) for band in bands])
    return np.frombuffer(planes, np.uint8).reshape(len(bands), image.height, image.width)


def _to_gray(planes: np.ndarray, kind: str | None) -> np.ndarray:
    blue, green, red = planes.astype(np.int32)
    if kind == "PNG":  # OpenCV leaves these to libpng, which rounds down.
        gray = (3737 * blue + 19234 * green + 9797 * red) >> 15
    else:
        gray = (1868 * blue + 9617 * green + 4899 * red + 8192) >> 14
    return np.asarray(gray, np.uint8)[None]
