"""Fetches well-known data sets, each into a folder of IDX files with a `classes.txt`."""

from __future__ import annotations

import hashlib
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netrun.data.convert import CIFAR_FILES, CIFAR_RECORD
from netrun.errors import NetrunError
from netrun.formats.atomic import atomic_folder
from netrun.formats.idx import write_idx

_PIECE_BYTES, _TIMEOUT_SECONDS = 1 << 16, 60


class File(NamedTuple):
    name: str
    size: int
    sha256: str


@dataclass(frozen=True)
class DataSet:
    url: str
    """Of the folder that holds the files."""
    files: Sequence[File]
    classes: str
    """Their names, with commas."""
    unpack: Callable[[Path], None] = lambda file: None


def _unpack_cifar(archive: Path) -> None:
    with tarfile.open(archive) as tar:
        # Members are only read, so no name in the archive decides where anything is written.
        batches = {
            Path(member.name).name: file.read()
            for member in tar
            if member.isfile() and (file := tar.extractfile(member))
        }
    for split, names in CIFAR_FILES.items():
        records = np.frombuffer(b"".join(batches[name] for name in names), CIFAR_RECORD)
        # As BGR, which is how Caffe reads photos.
        write_idx(archive.with_name(f"{split}-images-idx4-ubyte"), records["image"][:, ::-1])
        write_idx(archive.with_name(f"{split}-labels-idx1-ubyte"), records["label"])
    archive.unlink()


def _files(table: str) -> list[File]:
    rows = (line.split() for line in table.strip().splitlines())
    return [File(name, int(size), sha256) for name, size, sha256 in rows]


# The sizes and checksums are those that TensorFlow Datasets publishes in its `url_checksums`.
DATA_SETS = {
    "mnist": DataSet(
        "https://storage.googleapis.com/cvdf-datasets/mnist",
        _files("""
train-images-idx3-ubyte.gz  9912422 440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609
train-labels-idx1-ubyte.gz    28881 3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c
t10k-images-idx3-ubyte.gz   1648877 8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6
t10k-labels-idx1-ubyte.gz      4542 f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6
"""),
        "0,1,2,3,4,5,6,7,8,9",
    ),
    "fashion-mnist": DataSet(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        _files("""
train-images-idx3-ubyte.gz 26421880 3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84
train-labels-idx1-ubyte.gz    29515 a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845
t10k-images-idx3-ubyte.gz   4422102 346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073
t10k-labels-idx1-ubyte.gz      5148 67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5
"""),
        "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot",
    ),
    "cifar10": DataSet(
        "https://www.cs.toronto.edu/~kriz",
        _files("""
cifar-10-binary.tar.gz    170052171 c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd
"""),
        "airplane,automobile,bird,cat,deer,dog,frog,horse,ship,truck",
        _unpack_cifar,
    ),
}


def how_to_fetch(missing: Path) -> str | None:
    """Return advice for a folder that was not found, if it is named like a known set."""
    return f"fetch it with `netrun data get {missing}`" if str(missing) in DATA_SETS else None


def download(
    data_set: DataSet,
    folder: Path,
    mirror: str | None = None,
    on_bytes: Callable[[int], object] = lambda count: None,
) -> bool:
    """Make `folder`, whole or not at all. Return False if it holds the set already.

    `mirror` is the URL of another folder with the same files.
    """
    classes = "".join(f"{name}\n" for name in data_set.classes.split(",")).encode()
    marker = folder / "classes.txt"
    if marker.is_file() and marker.read_bytes() == classes and len([*folder.glob("*-idx*")]) >= 4:
        return False
    with atomic_folder(folder) as draft:
        for file in data_set.files:
            url = f"{(mirror or data_set.url).rstrip('/')}/{file.name}"
            (draft / file.name).write_bytes(_fetch(url, file, on_bytes))
            data_set.unpack(draft / file.name)
        (draft / marker.name).write_bytes(classes)
    return True


def _fetch(url: str, file: File, on_bytes: Callable[[int], object]) -> bytearray:
    from http.client import HTTPException
    from urllib.request import urlopen

    advice = "try again, or name another server with `--mirror URL`"
    content = bytearray()
    try:
        with urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            while len(content) <= file.size and (piece := response.read(_PIECE_BYTES)):
                content += piece
                on_bytes(len(piece))
    except (OSError, ValueError, HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise NetrunError(f"cannot download {url}: {cause}", help=advice) from None
    if len(content) != file.size:
        sent = f"{len(content):,}" if len(content) < file.size else "more"
        raise NetrunError(f"{url} should have {file.size:,} bytes, but has {sent}", help=advice)
    if (digest := hashlib.sha256(content).hexdigest()) != file.sha256:
        raise NetrunError(f"the checksum of {url} is {digest}, not {file.sha256}", help=advice)
    return content
