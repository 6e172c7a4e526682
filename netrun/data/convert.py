"""Makes Caffe's databases from other files, and finds their mean image."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from netrun.blob import MAX_COUNT, describe_shape
from netrun.data.image_list import ImageFiles, ListedImage, read_image_list
from netrun.data.resize import resize
from netrun.data.sources import DatabaseSource, blaming
from netrun.errors import NetrunError
from netrun.formats.datum import encode_datum
from netrun.formats.db import Writer, create_database, open_database
from netrun.formats.db.lmdb import MAX_KEY_BYTES
from netrun.formats.diagnostics import Place
from netrun.formats.idx import read_idx
from netrun.formats.image import ENCODINGS, decode_image, encode_image
from netrun.formats.weights import blob_from_array, write_binary

log = logging.getLogger("netrun")

_IMAGES_AT_ONCE = 64
_CIFAR_SHAPE = (3, 32, 32)
CIFAR_RECORD = np.dtype([("label", np.uint8), ("image", np.uint8, _CIFAR_SHAPE)])
CIFAR_FILES = {"train": [f"data_batch_{n}.bin" for n in range(1, 6)], "test": ["test_batch.bin"]}


@dataclass(frozen=True)
class ImageOptions:
    """How `convert_imageset` stores an image."""

    gray: bool = False
    size: tuple[int, int] | None = None
    """The height and width to resize it to."""
    encoded: bool = False
    """Whether to store an image file instead of pixels."""
    encoding: str = ""
    """The extension of that file's format, if not the image's own."""
    check_size: bool = False
    """Whether images of different shapes are an error."""


def convert_imageset(
    root: str,
    listing: Path,
    database: Path,
    backend: str = "lmdb",
    options: ImageOptions = ImageOptions(),
    shuffle_with: np.random.Generator | None = None,
) -> None:
    """Store the listed images with their labels. One that cannot be read is logged and skipped."""
    if options.size and 3 * options.size[0] * options.size[1] > MAX_COUNT:
        raise NetrunError(f"an image of {describe_shape(options.size)} does not fit in a blob")
    listed = read_image_list(listing)
    for image in listed:
        _check_listed(image, listing, options)
    files = ImageFiles(root, listing, listed[0].name, Place.nowhere())
    if shuffle_with is not None:
        log.info("Shuffling data")
        listed = [listed[number] for number in shuffle_with.permutation(len(listed))]
    log.info("A total of %d images.", len(listed))

    with create_database(database, backend) as writer:
        first_shape = None
        for number, result in enumerate(_convert_images(listed, files, options)):
            line, name, _ = listed[number]
            if isinstance(result, NetrunError):
                log.warning("Skipping: %s", result)
                continue
            record, shape = result
            first_shape = first_shape or shape
            if options.check_size and shape != first_shape:
                raise NetrunError(
                    f"{files.describe(name, line)} is {describe_shape(shape)}, "
                    f"but those before it are {describe_shape(first_shape)}",
                    help="give `-resize_height` and `-resize_width`",
                )
            key = f"{number:08}_{name}".encode(errors="surrogateescape")
            writer.put(key[:MAX_KEY_BYTES], record)
            _log_progress(writer.count, every=1000)
        if not writer.count:
            raise NetrunError(f"none of the images that `{listing}` lists can be read")
    _log_progress(writer.count, every=1000, finished=True)
    if skipped := len(listed) - writer.count:
        log.warning("Skipped %d of %d images, which cannot be read.", skipped, len(listed))


def _check_listed(image: ListedImage, listing: Path, options: ImageOptions) -> None:
    if image.label % 1 or not -(2**31) <= image.label < 2**31:
        raise NetrunError(
            f"line {image.line} of `{listing}` has the label {image.label:.12g}, "
            "but a database holds only whole labels of up to 32 bits",
            help="an ImageData layer reads this list as it is, and HDF5Data takes any labels",
        )
    reencoded = options.encoded and (options.size or options.gray or options.encoding)
    if reencoded and (encoding := options.encoding or _extension(image.name)) not in ENCODINGS:
        raise NetrunError(
            f"cannot encode `{image.name}` (line {image.line} of `{listing}`) as `{encoding}`",
            help=f"give an `-encode_type` among {', '.join(ENCODINGS)}",
        )


def _convert_images(
    listed: list[ListedImage], files: ImageFiles, options: ImageOptions
) -> Iterator[tuple[bytes, tuple[int, ...]] | NetrunError]:
    with ThreadPoolExecutor(4) as pool:
        for start in range(0, len(listed), _IMAGES_AT_ONCE):
            some = listed[start : start + _IMAGES_AT_ONCE]
            yield from pool.map(partial(_convert_image, files, options), some)


def _convert_image(
    files: ImageFiles, options: ImageOptions, image: ListedImage
) -> tuple[bytes, tuple[int, ...]] | NetrunError:
    """Return the image's record and its shape, or else why there is none."""
    try:
        with blaming(files.describe(image.name, image.line)):
            content = files.read(image.name)
            pixels = decode_image(content, "gray" if options.gray else "color")
            pixels = resize(pixels, *options.size) if options.size else pixels
            stored = _encoded(content, pixels, image.name, options) if options.encoded else pixels
    except NetrunError as error:
        return error
    return encode_datum(stored, int(image.label)), pixels.shape


def _encoded(content: bytes, pixels: np.ndarray, name: str, options: ImageOptions) -> bytes:
    """Return the file itself, unless it is not what the options ask for."""
    encoding = options.encoding or _extension(name)
    same_format = ENCODINGS.get(encoding) == ENCODINGS.get(_extension(name))
    loses_color = options.gray and len(decode_image(content, "stored")) > 1
    if same_format and not options.size and not loses_color:
        return content
    return encode_image(pixels, encoding)


def _extension(name: str) -> str:
    return name.rpartition(".")[2].lower()


def convert_mnist(images_file: Path, labels_file: Path, database: Path, backend: str) -> None:
    """Store the images and labels of two IDX files, which may be gzipped."""
    images, labels = read_idx(images_file), read_idx(labels_file)
    for path, array, axes, what in (
        (images_file, images, 3, "images"),
        (labels_file, labels, 1, "labels"),
    ):
        if array.ndim != axes or array.dtype != np.uint8:
            raise NetrunError(
                f"`{path}` does not hold {what} like MNIST's: "
                f"it is {describe_shape(array.shape)} of {array.dtype}",
                help="give the file of images first, and then that of labels",
            )
    if len(images) != len(labels):
        raise NetrunError(
            f"`{images_file}` has {len(images):,} images, "
            f"but `{labels_file}` has {len(labels):,} labels"
        )
    log.info("A total of %d items.", len(images))
    log.info("Rows: %d Cols: %d", *images.shape[1:])
    with create_database(database, backend) as writer:
        _put_numbered(writer, images[:, None], labels, digits=8)
    log.info("Processed %d files.", len(images))


def convert_cifar(folder: Path, output_folder: Path, backend: str) -> None:
    """Store CIFAR-10's binary files as `cifar10_train_<backend>` and `cifar10_test_<backend>`."""
    with (
        create_database(output_folder / f"cifar10_train_{backend}", backend) as train,
        create_database(output_folder / f"cifar10_test_{backend}", backend) as test,
    ):
        for writer, split in ((train, "train"), (test, "test")):
            records = np.concatenate([_read_cifar(folder / name) for name in CIFAR_FILES[split]])
            log.info("Writing %sing data", split.title())
            _put_numbered(writer, records["image"], records["label"], digits=5)


def _read_cifar(path: Path) -> np.ndarray:
    advice = "unpack the binary version of CIFAR-10 into this folder"
    try:
        content = path.read_bytes()
    except OSError as error:
        raise NetrunError(f"cannot read `{path}`: {error.strerror}", help=advice) from None
    if not content or len(content) % CIFAR_RECORD.itemsize:
        raise NetrunError(
            f"`{path}` has {len(content):,} bytes, "
            f"which do not make whole records of {CIFAR_RECORD.itemsize:,}",
            help=advice,
        )
    return np.frombuffer(content, CIFAR_RECORD)


def _put_numbered(writer: Writer, images: np.ndarray, labels: np.ndarray, digits: int) -> None:
    digits = max(digits, len(str(len(images) - 1)))
    for number, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        writer.put(b"%0*d" % (digits, number), encode_datum(image, label))


def compute_mean(database: Path, backend: str) -> np.ndarray:
    """Return the mean of a database's images, as (channels, height, width)."""
    source = DatabaseSource(open_database(database, backend), "stored")
    # Caffe sums in float32, which drifts once a sum passes 2**24.
    total, done = np.zeros(source.first.shape, np.float64), 0
    while (end := source.count(done + 50)) > done:
        images, _ = source.read(np.arange(done, end))
        for record, image in enumerate(images, start=done):
            if image.shape != total.shape:
                raise NetrunError(
                    f"{source.describe(record)} is {describe_shape(image.shape)}, "
                    f"but those before it are {describe_shape(total.shape)}",
                    help="a mean image needs images of one size",
                )
            total += image
        done = end
        _log_progress(done, every=10_000)
    _log_progress(done, every=10_000, finished=True)
    return (total / done).astype(np.float32)


def write_mean(path: Path, mean: np.ndarray) -> None:
    """Write a mean file, with the four named axes that Caffe gives it."""
    blob = blob_from_array(mean)
    blob.ClearField("shape")
    blob.num, blob.channels, blob.height, blob.width = 1, *mean.shape
    write_binary(path, blob)


def _log_progress(count: int, every: int, *, finished: bool = False) -> None:
    if (count % every == 0) != finished:
        log.info("Processed %d files.", count)
