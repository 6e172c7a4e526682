import struct
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal
from PIL import Image

import netrun
from netrun.cli import main
from netrun.formats.datum import datum_image
from netrun.formats.db import open_database
from netrun.formats.prototxt import read_prototxt
from netrun.proto.caffe_pb2 import BlobProto, Datum, NetParameter, SolverParameter

PIXELS = np.random.default_rng(0).integers(256, size=(2, 4, 6, 3), dtype=np.uint8)
PLANES = PIXELS[..., ::-1].transpose(0, 3, 1, 2)
OLD_NET = 'layers { name: "relu" type: RELU bottom: "x" top: "y" }'
NEW_LAYER = {"name": "relu", "type": "ReLU", "bottom": ["x"], "top": ["y"]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GLOG_minloglevel", raising=False)
    Path("set").mkdir()
    for name, pixels in zip(
        ["a.png", "b c.png", "small.png"], [*PIXELS, PIXELS[0, :2]], strict=True
    ):
        Image.fromarray(pixels).save(f"set/{name}")
    Path("list").write_text("a.png 3\nmissing.png 4\nb c.png 5\n")


def run(line, status=0):
    result = CliRunner().invoke(main, line, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def datums(path, backend="lmdb"):
    database = open_database(path, backend)
    values = enumerate(database.values(np.arange(database.size)))
    return {database.key(number).decode(): Datum.FromString(value) for number, value in values}


@pytest.mark.parametrize(
    ("flags", "backend", "encoded"),
    [
        ("", "lmdb", False),
        ("-backend leveldb -nogray --check_size", "leveldb", False),
        ("-encoded=true", "lmdb", True),
        ("--encode_type=bmp", "lmdb", True),
    ],
)
def test_convert_imageset(flags, backend, encoded):
    assert "Skipped 1 of 3 images" in run(f"convert_imageset {flags} set/ list db")
    found = datums("db", backend)
    assert {key: datum.label for key, datum in found.items()} == {
        "00000000_a.png": 3,
        "00000002_b c.png": 5,
    }
    assert_array_equal([datum_image(datum, "stored") for datum in found.values()], PLANES)
    assert {datum.encoded for datum in found.values()} == {encoded}


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ("-gray", (1, 4, 6)),
        ("-gray -encoded", (1, 4, 6)),
        ("-resize_height 5 -resize_width 2", (3, 5, 2)),
        ("-resize_height 5 -resize_width 2 -encode_type jpg", (3, 5, 2)),
    ],
)
def test_convert_imageset_changes_the_shape(flags, shape):
    run(f"convert_imageset {flags} set/ list db")
    assert {datum_image(datum, "stored").shape for datum in datums("db").values()} == {shape}


def test_convert_imageset_shuffles():
    Path("list").write_text("".join(f"a.png {label}\n" for label in range(20)))
    run("convert_imageset -shuffle set/ list db")
    labels = [datum.label for datum in datums("db").values()]
    assert labels != sorted(labels) == list(range(20))


@pytest.mark.parametrize(
    ("listing", "line", "message"),
    [
        ("a.png 1.9", "set/ list db", "has the label 1.9"),
        ("a.png 0", "set list db", "with a slash"),
        ("a.png 0\nsmall.png 1", "-check_size set/ list db", "is 3x2x6, but those before"),
        ("a.png 0", "-resize_width 3 set/ list db", "go together"),
        ("a.png 0", "-encode_type exe set/ list db", "cannot encode"),
        ("a.png 0", "set/ list set", "already exists"),
        ("a.png 0", "set/ list absent/db", "does not exist"),
        ("a.png 0", "set/ absent db", "cannot read `absent`"),
    ],
)
def test_a_failed_conversion_leaves_nothing(listing, line, message):
    Path("list").write_text(listing)
    before = set(Path().rglob("*"))
    assert message in run(f"convert_imageset {line}", status=1)
    assert set(Path().rglob("*")) == before


def test_compute_image_mean():
    run("convert_imageset -encoded -backend leveldb set/ list db")
    output = run("compute_image_mean -backend=leveldb db mean")
    expected = BlobProto(num=1, channels=3, height=4, width=6, data=PLANES.mean(axis=0).ravel())
    assert BlobProto.FromString(Path("mean").read_bytes()) == expected
    assert f"mean_value channel [2]: {PLANES[:, 2].mean():g}" in output


def test_convert_mnist_data():
    Path("images").write_bytes(struct.pack(">4I", 2051, 2, 1, 3) + b"abcdef")
    Path("labels").write_bytes(struct.pack(">2I", 2049, 2) + b"\7\0")
    assert "does not hold images" in run("convert_mnist_data labels images db", status=1)
    run("convert_mnist_data images labels db --backend=lmdb")
    assert datums("db") == {
        "00000000": Datum(channels=1, height=1, width=3, data=b"abc", label=7),
        "00000001": Datum(channels=1, height=1, width=3, data=b"def", label=0),
    }


def test_convert_cifar_data():
    for number in range(1, 6):
        Path(f"set/data_batch_{number}.bin").write_bytes(bytes([number]) + b"x" * 3072)
    assert "test_batch.bin" in run("convert_cifar_data set . lmdb", status=1)
    Path("set/test_batch.bin").write_bytes(b"\11" + b"y" * 3072)
    run("convert_cifar_data set . lmdb")
    assert [datum.label for datum in datums("cifar10_train_lmdb").values()] == [1, 2, 3, 4, 5]
    assert datums("cifar10_test_lmdb") == {
        "00000": Datum(channels=3, height=32, width=32, data=b"y" * 3072, label=9)
    }


def test_extract_features():
    run("convert_imageset set/ list db")
    Path("net").write_text(
        'layer { type: "Data" top: "x" data_param { source: "db" backend: LMDB batch_size: 2 } }'
        'layer { name: "sum" type: "InnerProduct" bottom: "x" top: "sum" '
        "inner_product_param { num_output: 1 weight_filler { value: 1 } } }"
    )
    netrun.Net("net", netrun.TEST).save("weights")
    assert "did you mean `sum`" in run("extract_features weights net x,sun a,b 2 lmdb", 1)
    assert "of its own" in run("extract_features weights net x,sum a,a 2 lmdb", 1)
    run("extract_features weights net x,sum a,b 2 leveldb CPU")
    assert_array_equal(datum_image(datums("a", "leveldb")["0000000003"], "stored"), PLANES[1])
    assert list(datums("b", "leveldb").values()) == [
        Datum(channels=1, height=1, width=1, float_data=[image.sum()]) for image in [*PLANES] * 2
    ]


def test_upgrade_tools():
    Path("net").write_text(OLD_NET)
    Path("weights").write_bytes(read_prototxt("net", NetParameter)[0].SerializeToString())
    Path("solver").write_text("solver_type: ADAM")
    run("upgrade_net_proto_text net net")
    run("upgrade_net_proto_binary weights new_weights")
    run("upgrade_solver_proto_text solver new_solver")
    assert read_prototxt("net", NetParameter)[0] == NetParameter(layer=[NEW_LAYER])
    assert Path("new_weights").read_bytes() == NetParameter(layer=[NEW_LAYER]).SerializeToString()
    assert read_prototxt("new_solver", SolverParameter)[0] == SolverParameter(type="Adam")


def test_draw_net():
    Path("net").write_text(OLD_NET + 'layers { name: "extra" type: TANH include { phase: TEST } }')
    run("draw_net net graph.raw --rankdir TB --phase TRAIN")
    graph = Path("graph.raw").read_text()
    assert ("rankdir=TB" in graph, "ReLU" in graph, "extra" in graph) == (True, True, False)
