"""`netrun data get`, against a server on the loopback address."""

import hashlib
import io
import json
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest

from netrun.data.downloads import DATA_SETS, File
from netrun.formats.idx import read_idx


@pytest.fixture
def publish(project, tmp_path, monkeypatch):
    """Give a function that makes some files a data set. No set keeps its real address."""
    (served := tmp_path / "served").mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("NETRUN_DATA_MIRROR", raising=False)
    url = f"http://127.0.0.1:{server.server_port}"
    for name, data_set in DATA_SETS.items():
        monkeypatch.setitem(DATA_SETS, name, replace(data_set, url=url))

    def publish(name, contents):
        for file, content in contents.items():
            (served / file).write_bytes(content)
        files = [File(n, len(x), hashlib.sha256(x).hexdigest()) for n, x in contents.items()]
        DATA_SETS[name] = replace(DATA_SETS[name], files=files)
        return served

    yield publish
    server.shutdown()
    server.server_close()


def tiny_set():
    return {path.name: path.read_bytes() for path in sorted(Path("set").iterdir())}


def test_a_set_is_fetched_once_and_can_be_trained_on(project, publish):
    served = publish("fashion-mnist", tiny_set())
    assert json.loads(project.run("data get fashion-mnist --json").stdout)["downloaded"]
    assert Path("fashion-mnist/classes.txt").read_text().splitlines()[9] == "Ankle boot"
    served.rename(served.with_name("gone"))
    assert "already" in project.run("data get fashion-mnist").stdout
    project.run("train block.prototxt --data fashion-mnist")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[::-1]), "checksum"),
        (lambda path: path.write_bytes(b"abc"), "should have 16 bytes, but has 3"),
        (lambda path: path.write_bytes(bytes(99)), "but has more"),
        (Path.unlink, "cannot download"),
    ],
)
def test_a_bad_download_leaves_nothing(project, publish, spoil, cause):
    spoil(publish("mnist", tiny_set()) / "train-labels-idx1-ubyte")
    before = sorted(Path().iterdir())
    assert cause in project.run("data get mnist", status=1).stderr
    assert sorted(Path().iterdir()) == before


def test_a_folder_of_other_things_is_left_alone(project, publish):
    publish("mnist", tiny_set())
    assert "already exists" in project.run("data get mnist set", status=1).stderr


def test_a_mirror_replaces_the_address(project, publish):
    served = publish("mnist", tiny_set())
    served.rename(mirror := served.with_name("mirror"))
    project.run(f"data get mnist --mirror {mirror.as_uri()}/")
    assert read_idx(Path("mnist/t10k-labels-idx1-ubyte")).tolist() == [0] * 7 + [1] * 3


def test_cifar_becomes_idx_files_in_bgr(project, publish):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as tar:
        for label, stem in enumerate(["test_batch", *(f"data_batch_{n}" for n in range(1, 6))]):
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{stem}.bin")
            member.size = 3073
            red, green, blue = (bytes([value]) * 1024 for value in (10, 20, 30))
            tar.addfile(member, io.BytesIO(bytes([label]) + red + green + blue))
    publish("cifar10", {"cifar-10-binary.tar.gz": archive.getvalue()})
    assert "`netrun data get cifar10`" in project.run("train configs/cifar10.prototxt", 1).stderr
    project.run("data get cifar10")
    assert read_idx(Path("cifar10/train-labels-idx1-ubyte")).tolist() == [1, 2, 3, 4, 5]
    expected = np.broadcast_to(np.reshape([30, 20, 10], (3, 1, 1)), (1, 3, 32, 32))
    np.testing.assert_array_equal(read_idx(Path("cifar10/test-images-idx4-ubyte")), expected)
    project.run("check configs/cifar10.prototxt")
    assert len([*Path("cifar10").iterdir()]) == 5
