"""As in Caffe, the top of a Flatten or a Reshape is its bottom's own memory."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

pytestmark = pytest.mark.usefixtures("backend")

RESHAPES = """
force_backward: true
layer { name: "twice" type: "Power" bottom: "x" top: "a" power_param { scale: 2 } }
layer { name: "flatten" type: "Flatten" bottom: "a" top: "flat" }
layer { name: "reshape" type: "Reshape" bottom: "flat" top: "rows"
        reshape_param { shape { dim: -1 dim: 2 } } }
"""
SQUARE = 'layer { name: "square" type: "Power" bottom: "rows" top: "y" power_param { power: 2 } }'
X = np.arange(12.0).reshape(2, 2, 3) - 5
NAMES = ["a", "flat", "rows"]


@pytest.fixture
def net(make_net):
    net = make_net(RESHAPES + SQUARE, x=X.shape)
    net.forward(x=X)
    return net


@pytest.mark.parametrize("edited", NAMES)
@pytest.mark.parametrize("start", ["flatten", "reshape", "square"])
def test_an_edit_shows_in_all_and_in_the_next_pass(net, edited, start):
    expected, held = 2 * X.ravel(), net.blobs[edited].data
    for number in range(2):
        held.flat[number] = expected[number] = 7
        assert_array_equal(net.forward(start=start)["y"].ravel(), expected**2)
        for name in NAMES:
            assert_array_equal(net.blobs[name].data.ravel(), expected)
    assert_array_equal(net.backward(y=np.ones((6, 2)))["x"].ravel(), 4 * expected)


@pytest.mark.parametrize("rows", [1, 6, 9])
def test_a_top_can_be_given_a_shape_and_values_of_its_own(net, rows):
    for _ in range(2):
        net.blobs["rows"].reshape(rows, 2)
        net.blobs["rows"].data[...] = 3
        assert_array_equal(net.forward(start="square")["y"], np.full((rows, 2), 9))
        assert_array_equal(net.forward()["y"], (2 * X.reshape(6, 2)) ** 2)


def test_the_link_follows_the_batch_size(make_net):
    net = make_net(RESHAPES, x=X.shape)
    for batch in (2, 1, 2, 1):
        net.blobs["x"].reshape(batch, 2, 3)
        rows = net.forward(x=X[:batch])["rows"]
        assert_array_equal(rows, 2 * X[:batch].reshape(-1, 2))
        assert np.shares_memory(rows, net.blobs["a"].data)


def test_a_layer_in_place_on_the_top_leaves_the_bottom_alone(make_net):
    relu = 'layer { name: "relu" type: "ReLU" bottom: "rows" top: "rows" }'
    net = make_net(RESHAPES + relu, x=X.shape)
    assert_array_equal(net.forward(x=X)["rows"].ravel(), np.maximum(2 * X, 0).ravel())
    assert_array_equal(net.blobs["a"].data, 2 * X)
