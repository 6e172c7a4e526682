"""What old scripts do, rightly or wrongly."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import netrun

NET = """
input: "x" input_shape { dim: 2 dim: 3 }
layer { name: "ip" type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 2 } }
"""


@pytest.fixture
def net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.prototxt").write_text(NET)
    return netrun.Net("net.prototxt", netrun.TEST)


@pytest.mark.parametrize("save", ["save", "save_hdf5"])
def test_paths_may_be_bytes(net, save):
    net.params["ip"][1].data[...] = [4, 5]
    getattr(net, save)(b"weights")
    assert_array_equal(netrun.Net(b"net.prototxt", b"weights", 1).forward()["y"], [[4, 5]] * 2)


@pytest.mark.parametrize("label", [3, 3.0, np.uint8(3), np.array([3])])
def test_a_datums_label_may_be_any_one_whole_number(label):
    assert netrun.io.array_to_datum(np.zeros((1, 1, 1)), label).label == 3


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda net: netrun.Net("net.prototxt", netrun.TEST, "weights"), "weights=weights"),
        (lambda net: net.forward(np.zeros((2, 3))), "data=array"),
        (lambda net: net.copy_from(net), "share_with"),
        (lambda net: net.blobs["x"].reshape((1, 3)), "*shape"),
        (lambda net: net.blobs["x"].reshape(2 / 2, 3), "//"),
        (lambda net: setattr(net.blobs["x"], "data", 1), "blob.data[...] ="),
        (lambda net: setattr(net.blobs["x"], "diff", 1), "blob.diff[...] ="),
        (copy.deepcopy, "copy_from"),
        (pickle.dumps, "copy_from"),
        (lambda net: copy.deepcopy(net.params), "blob.data.copy()"),
    ],
)
def test_a_mistake_is_told_its_remedy(net, mistake, remedy):
    with pytest.raises(netrun.NetrunError) as caught:
        mistake(net)
    assert remedy in caught.value.help
