"""The tools that write or read databases."""

import logging
from pathlib import Path

import click

import netrun
from netrun import devices, seeds
from netrun.data import convert
from netrun.errors import NetrunError
from netrun.formats.db import BACKENDS
from netrun.net import features

log = logging.getLogger("netrun")

_PATH = click.Path(path_type=Path)
_BACKEND = click.Choice(list(BACKENDS), case_sensitive=False)
_backend_option = click.option(
    "--backend", type=_BACKEND, default="lmdb", show_default=True, help="The database's format."
)


@click.command("convert_imageset")
@click.argument("root_folder")
@click.argument("list_file", type=_PATH)
@click.argument("database", type=_PATH)
@_backend_option
@click.option("--gray", is_flag=True, help="Store one channel instead of three.")
@click.option("--shuffle", is_flag=True, help="Store the images in a random order.")
@click.option("--resize_height", type=int, default=0, help="Resize to this many rows.")
@click.option("--resize_width", type=int, default=0, help="Resize to this many columns.")
@click.option("--check_size", is_flag=True, help="Fail unless all images have one size.")
@click.option("--encoded", is_flag=True, help="Store image files instead of pixels.")
@click.option("--encode_type", default="", help="Store image files of this type, such as png.")
def convert_imageset(
    root_folder: str,
    list_file: Path,
    database: Path,
    backend: str,
    gray: bool,
    shuffle: bool,
    resize_height: int,
    resize_width: int,
    check_size: bool,
    encoded: bool,
    encode_type: str,
) -> None:
    """Store labelled images in a new database.

    Each line of LIST_FILE is a path, a space and a label. ROOT_FOLDER goes before each path as it
    is, so it needs its final slash.

    \b
    Example:
      netrun convert_imageset -shuffle -resize_height 64 -resize_width 64 photos/ train.txt db
    """
    if (resize_height > 0) != (resize_width > 0):
        raise NetrunError("`-resize_height` and `-resize_width` go together", help="give both")
    options = convert.ImageOptions(
        gray=gray,
        size=(resize_height, resize_width) if resize_height > 0 else None,
        encoded=encoded or bool(encode_type),
        encoding=encode_type.lower().lstrip("."),
        check_size=check_size,
    )
    rng = seeds.new_generator() if shuffle else None
    convert.convert_imageset(root_folder, list_file, database, backend, options, rng)


@click.command("compute_image_mean")
@click.argument("database", type=_PATH)
@click.argument("output", type=_PATH, required=False)
@_backend_option
def compute_image_mean(database: Path, output: Path | None, backend: str) -> None:
    """Find the mean image of a database.

    The mean of each channel is logged, and the image is written to OUTPUT for use as `mean_file`.

    \b
    Example:
      netrun compute_image_mean train_lmdb mean.binaryproto
    """
    mean = convert.compute_mean(database, backend)
    log.info("Number of channels: %d", len(mean))
    for channel, plane in enumerate(mean):
        log.info("mean_value channel [%d]: %g", channel, plane.mean(dtype=float))
    if output is not None:
        log.info("Write to %s", output)
        convert.write_mean(output, mean)


@click.command("convert_mnist_data")
@click.argument("images", type=_PATH)
@click.argument("labels", type=_PATH)
@click.argument("database", type=_PATH)
@_backend_option
def convert_mnist_data(images: Path, labels: Path, database: Path, backend: str) -> None:
    """Store MNIST's IDX files in a new database.

    \b
    Example:
      netrun convert_mnist_data train-images-idx3-ubyte.gz train-labels-idx1-ubyte.gz train_lmdb
    """
    convert.convert_mnist(images, labels, database, backend)


@click.command("convert_cifar_data")
@click.argument("input_folder", type=_PATH)
@click.argument("output_folder", type=_PATH)
@click.argument("backend", type=_BACKEND)
def convert_cifar_data(input_folder: Path, output_folder: Path, backend: str) -> None:
    """Store CIFAR-10's files in two new databases.

    \b
    Example, which makes cifar10_train_lmdb and cifar10_test_lmdb:
      netrun convert_cifar_data cifar-10-batches-bin . lmdb
    """
    convert.convert_cifar(input_folder, output_folder, backend)


@click.command("extract_features")
@click.argument("weights", type=_PATH)
@click.argument("net", type=_PATH)
@click.argument("blobs")
@click.argument("databases")
@click.argument("batches", type=click.IntRange(min=1))
@click.argument("backend", type=_BACKEND)
@click.argument("mode", type=click.Choice(["CPU", "GPU"], case_sensitive=False), default="CPU")
@click.argument("device", type=click.IntRange(min=0), default=0)
def extract_features(
    weights: Path,
    net: Path,
    blobs: str,
    databases: str,
    batches: int,
    backend: str,
    mode: str,
    device: int,
) -> None:
    """Store blobs of a trained net in new databases.

    BLOBS and DATABASES are lists, with commas and no spaces. The net runs in the TEST phase, on
    BATCHES batches from its own data layer.

    \b
    Example:
      netrun extract_features lenet.caffemodel lenet.prototxt ip1,ip2 ip1_db,ip2_db 100 lmdb
    """
    if mode == "GPU":
        devices.set_device(device)
        try:
            devices.set_mode_gpu()
        except NetrunError as error:
            raise NetrunError(error.message, help="give `CPU` instead of `GPU`") from None
    trained = netrun.Net(net, netrun.TEST, weights=weights)
    paths = [Path(name) for name in databases.split(",")]
    features.extract_features(trained, blobs.split(","), paths, batches, backend)
    log.info("Successfully extracted the features!")
