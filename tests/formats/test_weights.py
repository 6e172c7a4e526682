import struct
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from netrun.errors import NetrunError
from netrun.formats.weights import (
    StoredBlob,
    array_from_blob,
    blob_from_array,
    read_binary,
    read_weights,
    write_binary,
)
from netrun.proto.caffe_pb2 import BlobProto, NetParameter, SolverState

VALUES = [1.5, -2, 3, 4, 5, 6]
MATRIX = np.float32(VALUES).reshape(2, 3)
BLOB = BlobProto(shape={"dim": [2, 3]}, data=VALUES)
LAYER = {"name": "fc", "blobs": [BLOB]}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "net.caffemodel"


def net(**fields):
    return NetParameter(**fields).SerializeToString()


def net_of_one_layer(encoded_fields):
    """Encode a net whose layer `fc` has fields that protobuf's own writer would not produce."""
    layer = b"\x0a\x02fc" + encoded_fields
    return b"\xa2\x06" + bytes([len(layer)]) + layer


def blob_field(encoded_blob):
    return b"\x3a" + bytes([len(encoded_blob)]) + encoded_blob


@pytest.mark.parametrize(
    ("blob", "expected"),
    [
        pytest.param(BLOB, MATRIX, id="shape"),
        pytest.param(BlobProto(shape=BLOB.shape, double_data=VALUES), MATRIX, id="doubles"),
        pytest.param(BlobProto(shape=BLOB.shape, data=VALUES, diff=[9] * 6), MATRIX, id="diff"),
        pytest.param(
            BlobProto(num=1, channels=1, height=2, width=3, data=VALUES),
            MATRIX[None, None],
            id="legacy",
        ),
        pytest.param(BlobProto(data=[7]), np.float32(7), id="scalar"),
        pytest.param(BlobProto(shape={"dim": [0, 3]}), MATRIX[:0], id="empty"),
    ],
)
def test_array_from_blob(blob, expected):
    array = array_from_blob(blob)
    assert_array_equal(array, expected, strict=True)
    assert array.flags.writeable


@pytest.mark.parametrize("dim", [[2, 4], [-1, 6], [-2, -3], [2**62, 2**62], [6] + [1] * 99])
def test_a_blob_must_have_the_values_of_its_shape(dim):
    with pytest.raises(NetrunError, match="shape"):
        array_from_blob(BlobProto(shape={"dim": dim}, data=VALUES))


@pytest.mark.parametrize(
    ("data", "diff", "expected"),
    [
        pytest.param(MATRIX, None, BLOB, id="matrix"),
        pytest.param(np.asfortranarray(MATRIX, "f8"), None, BLOB, id="column-major-doubles"),
        pytest.param([1], [2], BlobProto(shape={"dim": [1]}, data=[1], diff=[2]), id="diff"),
        pytest.param(np.float32(7), None, BlobProto(shape={}, data=[7]), id="scalar"),
        pytest.param(MATRIX[:0], None, BlobProto(shape={"dim": [0, 3]}), id="empty"),
        pytest.param(range(99), None, BlobProto(shape={"dim": [99]}, data=range(99)), id="long"),
    ],
)
def test_blob_from_array(data, diff, expected):
    assert blob_from_array(data, diff) == expected


@pytest.mark.parametrize(
    ("stored", "legacy", "shape", "expected"),
    [
        pytest.param((3, 2), False, (3, 2), True, id="equal"),
        pytest.param((3, 2), False, (2, 3), False, id="equal-count-is-not-enough"),
        pytest.param((1, 1, 3, 2), False, (3, 2), False, id="new-blobs-are-not-padded"),
        pytest.param((1, 1, 3, 2), True, (3, 2), True, id="legacy-matrix"),
        pytest.param((1, 1, 1, 3), True, (3,), True, id="legacy-bias"),
        pytest.param((3, 2, 1, 1), True, (3, 2), False, id="padding-is-on-the-left"),
        pytest.param((1, 1, 3, 2), True, (1, 1, 1, 3, 2), False, id="legacy-has-no-fifth-axis"),
    ],
)
def test_fits(stored, legacy, shape, expected):
    assert StoredBlob(np.zeros(stored, np.float32), legacy).fits(shape) is expected


SHAPE = BlobProto(shape=BLOB.shape).SerializeToString()
TAGGED_VALUES = b"".join(b"\x2d" + struct.pack("<f", value) for value in VALUES)
TWO_RUNS = b"".join(BlobProto(data=row).SerializeToString() for row in MATRIX.tolist())
# Field 145 as a string and field 146 as an integer, where Caffe has messages.
FORK_FIELDS = b"\x8a\x09\x03\xff\xff\xff" + b"\x90\x09\x01"


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(net(name="n", layer=[LAYER]), id="layer"),
        pytest.param(net(layers=[LAYER]), id="v1"),
        pytest.param(net(layers=[{"top": ["y"], "layer": LAYER}]), id="v0"),
        pytest.param(net(layer=[LAYER, {"name": "fc"}]), id="namesake-without-blobs"),
        pytest.param(net_of_one_layer(blob_field(SHAPE + TAGGED_VALUES)), id="unpacked"),
        pytest.param(net_of_one_layer(blob_field(TWO_RUNS + SHAPE)), id="packed-in-two-runs"),
        pytest.param(
            net_of_one_layer(FORK_FIELDS + blob_field(BLOB.SerializeToString())), id="fork"
        ),
    ],
)
def test_read_weights(file, content):
    file.write_bytes(content)
    (blob,) = read_weights(file)["fc"]
    assert_array_equal(blob.array, MATRIX, strict=True)


def test_layers_keep_their_order_and_blobs_their_format(file):
    bias = BlobProto(num=1, channels=1, height=1, width=6, data=VALUES)
    file.write_bytes(net(layer=[{"name": "z"}, {"name": "a", "blobs": [BLOB, bias]}]))
    found = [(name, [b.legacy for b in blobs]) for name, blobs in read_weights(file).items()]
    assert found == [("z", []), ("a", [False, True])]


def test_weights_take_little_more_memory_than_the_file(file):
    blob = blob_from_array(np.ones(2_000_000))
    write_binary(file, NetParameter(layer=[{"name": "fc", "blobs": [blob]}]))
    tracemalloc.start()
    try:
        array = read_weights(file)["fc"][0].array
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert array.sum() == 2_000_000
    assert peak < 1.1 * file.stat().st_size


def test_a_layer_cut_short_anywhere_is_refused(file):
    whole = net(layer=[LAYER])
    for length in range(len(whole)):
        file.write_bytes(whole[:length])
        with pytest.raises(NetrunError, match=r"not a valid caffemodel.*\n.*cut short"):
            read_weights(file)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        pytest.param(b'name: "LeNet"\nlayer { }', "prototxt", id="prototxt"),
        pytest.param(b"\x89HDF\r\n\x1a\n\0\0", "HDF5", id="hdf5"),
        pytest.param(b"version https://git-lfs", "Git LFS", id="lfs-pointer"),
        pytest.param(b"<!DOCTYPE html>", "web page", id="failed-download"),
        pytest.param(
            SolverState(iter=5, learned_net="lenet_iter_5.caffemodel").SerializeToString(),
            "solver state",
            id="solver-state",
        ),
        pytest.param(
            net_of_one_layer(blob_field(SHAPE)),
            r"in layer 'fc', a blob of shape \(2, 3\) holds 0 values",
            id="blob-without-values",
        ),
    ],
)
def test_a_wrong_file_is_named_for_what_it_is(file, content, complaint):
    file.write_bytes(content)
    with pytest.raises(NetrunError, match=complaint):
        read_weights(file)


def test_a_missing_file(file):
    with pytest.raises(NetrunError, match=r"cannot read .*net\.caffemodel"):
        read_weights(file)


def test_binary_round_trip(file):
    state = SolverState(iter=5, history=[BLOB])
    write_binary(file, state)
    assert read_binary(file, SolverState) == state


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(b"", id="empty"),
        pytest.param(SolverState(iter=5, history=[BLOB]).SerializeToString()[:-1], id="cut-short"),
        pytest.param(net(name="n", layer=[LAYER]), id="another-message"),
    ],
)
def test_read_binary_refuses(file, content):
    file.write_bytes(content)
    with pytest.raises(NetrunError, match="not a valid binary SolverState"):
        read_binary(file, SolverState)
