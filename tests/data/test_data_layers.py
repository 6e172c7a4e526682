import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from netrun.errors import NetrunError
from netrun.proto.caffe_pb2 import Datum

MEMORY = """layer { name: "m" type: "MemoryData" top: "x" top: "y"
    memory_data_param { batch_size: 2 channels: 1 height: 1 width: 3 } }"""


def dummy(settings):
    return f'layer {{ type: "DummyData" top: "a" top: "b" dummy_data_param {{ {settings} }} }}'


def test_dummy_data_refills_all_but_constants(make_net):
    net = make_net(
        dummy('shape { dim: 9 } data_filler { value: 3 } data_filler { type: "uniform" }')
    )
    assert net.blobs["a"].data.tolist() == [3] * 9
    net.blobs["a"].data[...] = 5
    first = net.forward()["b"].copy()
    assert (net.forward()["b"] != first).all()
    assert net.blobs["a"].data.tolist() == [5] * 9


def test_dummy_data_with_old_sizes(make_net):
    net = make_net(dummy("num: 2 channels: [3, 1] height: 4 width: [5, 6]"))
    assert [blob.shape for blob in net.blobs.values()] == [(2, 3, 4, 5), (2, 1, 4, 6)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("", "`shape` 0 times for 2 tops"),
        ("num: 1 channels: 1 height: 1", "`width` 0 times"),
        ("num: 1 shape { }", "both `shape` and"),
        ("shape { dim: -1 }", "negative size"),
        ("shape { }" + "data_filler { }" * 3, "`data_filler` 3 times"),
    ],
)
def test_dummy_data_refuses(make_net, settings, message):
    with pytest.raises(NetrunError, match=message):
        make_net(dummy(settings))


def test_memory_data_cycles_through_live_arrays(make_net):
    net = make_net(MEMORY)
    data, labels = np.arange(12, dtype=np.float32).reshape(4, 1, 1, 3), np.arange(4)
    net.layers[0].set_arrays(data, labels)
    for rows in [0, 1], [2, 3], [0, 1]:
        data += 1
        out = net.forward()
        assert_array_equal(out["x"], data[rows])
        assert_array_equal(out["y"], np.float32(rows).reshape(2, 1, 1, 1), strict=True)


@pytest.mark.parametrize(
    ("data", "labels", "message"),
    [
        ((4, 3), (4,), "shape Nx1x1x3, not 4x3"),
        ((4, 1, 1, 3), (4, 2), "one label for each"),
        ((3, 1, 1, 3), (3,), "whole batches of 2"),
        ((0, 1, 1, 3), (0,), "whole batches of 2"),
    ],
)
def test_memory_data_refuses(make_net, data, labels, message):
    net = make_net(MEMORY)
    with pytest.raises(NetrunError, match=message):
        net.layers[0].set_arrays(np.zeros(data), np.zeros(labels))
    with pytest.raises(NetrunError, match="has no data yet"):
        net.forward()


def test_hdf5_output_gathers_the_passes(make_net, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out.h5").write_text("earlier results")
    net = make_net(
        'layer { type: "ReLU" bottom: "x" top: "r" } layer { type: "HDF5Output" '
        'bottom: "r" bottom: "y" hdf5_output_param { file_name: "out.h5" } }',
        x=(2, 3),
        y=(2,),
    )
    assert (tmp_path / "out.h5").read_text() == "earlier results"
    for value in -1, 2:
        net.forward(x=np.full((2, 3), value), y=[value, 7])
    with h5py.File("out.h5") as file:
        assert_array_equal(file["data"], np.repeat([0, 2], 6).reshape(4, 3, 1, 1))
        assert_array_equal(file["label"], np.reshape([-1, 7, 2, 7], (4, 1, 1, 1)))
    net.blobs["x"].reshape(2, 4)
    with pytest.raises(NetrunError, match="cannot add rows of 4x1x1 to those of 3x1x1"):
        net.forward()


@pytest.mark.parametrize("backend_name", ["LMDB", "LEVELDB"])
def test_two_nets_read_one_database(make_net, write_database, tmp_path, monkeypatch, backend_name):
    monkeypatch.chdir(tmp_path)
    datums = [Datum(channels=1, height=1, width=1, data=bytes([n])) for n in range(3)]
    write_database(datums, backend_name.lower())
    settings = f'source: "db" batch_size: 1 backend: {backend_name}'
    first, second = (
        make_net(f'layer {{ type: "Data" top: "x" data_param {{ {settings} }} }}') for _ in "12"
    )
    monkeypatch.chdir(tmp_path.parent)
    assert [net.forward()["x"].item() for net in (first, first, second, first)] == [0, 1, 0, 2]
