"""Scripts read and write any blob at any time, however the pass was compiled."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import netrun

pytestmark = pytest.mark.usefixtures("backend")

NET = """
force_backward: true
layer { name: "in" type: "Input" top: "x" top: "label"
        input_param { shape { dim: 2 dim: 3 } shape { dim: 2 } } }
layer { name: "ip1" type: "InnerProduct" bottom: "x" top: "h"
        inner_product_param { num_output: 4 bias_term: false } }
layer { name: "relu" type: "ReLU" bottom: "h" top: "h" }
layer { name: "ip2" type: "InnerProduct" bottom: "h" top: "scores"
        inner_product_param { num_output: 3 bias_term: false } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "label" top: "loss" }
"""
X, OTHER_X, W1, W2 = (
    np.random.default_rng(seed).uniform(-1, 1, shape).astype("float32")
    for seed, shape in enumerate([(2, 3), (2, 3), (4, 3), (3, 4)])
)


def reference(x=X, w1=W1, w2=W2, h=None):
    """Return what NET holds after both passes, with all labels 0."""
    h = np.maximum(x @ w1.T, 0) if h is None else h
    scores = h @ w2.T
    chances = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    scores_diff = (chances - [1, 0, 0]) / len(x)
    h_diff = (scores_diff @ w2) * (h > 0)
    data = {"h": h, "scores": scores, "loss": -np.log(chances[:, 0]).mean()}
    return data, {"scores": scores_diff, "h": h_diff, "x": h_diff @ w1}


def check(net, expected, sides=("data",)):
    for side, arrays in zip(("data", "diff"), expected, strict=True):
        for name, array in arrays.items() if side in sides else ():
            assert_allclose(getattr(net.blobs[name], side), array, 1e-4, 1e-6, err_msg=name)


def filled(net):
    net.blobs["x"].data[...] = X
    net.params["ip1"][0].data[...], net.params["ip2"][0].data[...] = W1, W2
    return net


@pytest.fixture
def net(make_net):
    return filled(make_net(NET))


@pytest.fixture
def solver(tmp_path):
    (tmp_path / "solver.prototxt").write_text(
        f'base_lr: 0.5 momentum: 0.9 lr_policy: "fixed" net_param {{ {NET} }}'
    )
    solver = netrun.get_solver(tmp_path / "solver.prototxt")
    filled(solver.net)
    return solver


def weights(net):
    return [net.params[name][0].data.copy() for name in ("ip1", "ip2")]


def test_arrays_are_plain_writable_float32(net):
    net.forward()
    for array in (net.blobs["h"].data, net.blobs["h"].diff, net.params["ip1"][0].data):
        assert (type(array), array.dtype) == (np.ndarray, np.float32)
        assert array.flags.c_contiguous
        assert array.flags.writeable


def test_kept_arrays_can_be_written_later(net):
    x, w1 = net.blobs["x"].data, net.params["ip1"][0].data
    net.forward()
    x[...] = OTHER_X
    w1 *= 2
    net.forward()
    check(net, reference(OTHER_X, 2 * W1))


def test_a_slice_stays_live_when_its_parent_is_dropped(net):
    row = net.params["ip2"][0].data[1]
    gc.collect()
    for factor in (2, 3):
        net.forward()
        row *= factor
    del row
    net.forward()
    check(net, reference(w2=W2 * [[1], [6], [1]]))


def test_kept_arrays_show_later_passes(net):
    h, diff, loss = net.blobs["h"].data, net.blobs["scores"].diff, net.forward()["loss"]
    net.forward(x=OTHER_X, label=[0, 0])
    net.backward()
    data, diffs = reference(OTHER_X)
    for array, expected in ((h, data["h"]), (loss, data["loss"]), (diff, diffs["scores"])):
        assert_allclose(array, expected, 1e-4, 1e-6)


@pytest.mark.parametrize("kept", [False, True], ids=["through-the-blob", "through-a-kept-array"])
def test_blobs_are_read_after_the_inputs_and_weights_changed(net, kept):
    blobs = [net.blobs["x"], net.params["ip1"][0], net.params["ip2"][0]]
    arrays = [blob.data for blob in blobs if kept]
    net.forward()
    net.backward()
    for array in arrays or (blob.data for blob in blobs):
        array[...] = 7
    check(net, reference(), ("data", "diff"))


def test_blobs_outlive_their_net(make_net):
    net = filled(make_net(NET))
    net.forward()
    blob = net.blobs["scores"]
    del net
    gc.collect()
    assert_allclose(blob.data, reference()[0]["scores"], 1e-4, 1e-6)


@pytest.mark.parametrize("steps", [1, 3])
def test_after_a_step_blobs_are_those_of_the_weights_before_it(solver, steps):
    w1, w2, velocity = W1, W2, [0, 0]
    for _ in range(steps):
        data, diffs = expected = reference(X, w1, w2)
        gradients = diffs["h"].T @ X, diffs["scores"].T @ data["h"]
        velocity = [0.9 * v + 0.5 * g for v, g in zip(velocity, gradients, strict=True)]
        w1, w2 = w1 - velocity[0], w2 - velocity[1]
    solver.step(steps)
    solver.net.blobs["x"].data[...] = 0
    check(solver.net, expected, ("data", "diff"))
    assert_allclose(solver.net.params["ip1"][0].diff, velocity[0], 1e-4, 1e-6)
    assert_allclose(weights(solver.net)[1], w2, 1e-4, 1e-6)


def test_a_hook_sees_what_the_previous_iteration_left(solver):
    seen = []
    solver.net.before_forward(lambda n: n or seen.append(solver.net.blobs["x"].diff.copy()))
    solver.step(2)
    assert_allclose(seen[1], reference()[1]["x"], 1e-4, 1e-6)


def test_partial_passes_add_up_to_whole_ones(net):
    assert list(net.forward(end="ip1")) == ["h"]
    assert_allclose(net.blobs["h"].data, X @ W1.T, 1e-4, 1e-6)
    assert not net.blobs["scores"].data.any()
    net.forward(start="relu")
    assert list(net.backward(end="ip2")) == ["h"]
    assert not net.blobs["x"].diff.any()
    net.backward(start="relu")
    check(net, reference(), ("data", "diff"))


def test_a_partial_pass_leaves_the_other_blobs_alone(net):
    net.forward()
    net.forward(x=OTHER_X, label=[0, 0], end="relu")
    check(net, ({**reference()[0], "h": reference(OTHER_X)[0]["h"]}, {}))


def test_an_edit_of_an_inner_blob_reaches_the_layers_after_it(net):
    net.forward()
    net.blobs["h"].data[:, 1::2] = 0
    net.forward(start="ip2")
    check(net, reference(h=reference()[0]["h"] * [1, 0, 1, 0]))


def test_units_switched_off_by_hand_pass_no_gradient(net):
    net.forward(end="relu")
    net.blobs["h"].data[0] = 0
    net.forward(start="ip2")
    net.backward()
    check(net, reference(h=reference()[0]["h"] * [[0], [1]]), ("diff",))


def test_an_edit_of_an_inner_diff_reaches_the_layers_before_it(net):
    net.forward()
    net.backward(end="ip2")
    net.blobs["h"].diff[...] = 1
    assert_allclose(net.backward(start="relu")["x"], (X @ W1.T > 0) @ W1, 1e-4, 1e-6)


def test_the_batch_size_may_change_between_passes(net):
    for x in (X[:1], np.vstack([X, OTHER_X]), X[:1]):
        net.blobs["x"].reshape(*x.shape)
        net.blobs["label"].reshape(len(x))
        net.forward(x=x, label=np.zeros(len(x)))
        net.backward()
        check(net, reference(x), ("data", "diff"))


def test_a_reshape_of_the_input_does_not_touch_the_last_results(net):
    net.forward()
    net.blobs["x"].reshape(9, 3)
    net.blobs["scores"].reshape(3)
    assert_allclose(net.blobs["scores"].data, reference()[0]["scores"][0], 1e-4, 1e-6)
    assert_allclose(net.blobs["h"].data, reference()[0]["h"], 1e-4, 1e-6)


def test_a_net_that_shares_weights_follows_training_but_keeps_its_blobs(solver, net):
    net.forward()
    net.share_with(solver.net)
    net.forward()
    solver.step(2)
    check(net, reference())
    net.forward()
    check(net, reference(X, *weights(solver.net)))
    assert not np.allclose(weights(net)[0], W1)


def test_a_param_can_be_replaced_by_another_nets(net, make_net):
    other = make_net(NET)
    other.params["ip2"][0].data[...] = -W2
    net.forward()
    net.params["ip2"][0] = other.params["ip2"][0]
    net.forward()
    check(net, reference(w2=-W2))


@pytest.mark.parametrize("label", [3, -1, 1e20, np.nan])
def test_a_label_out_of_range_leaves_weights_and_history_untouched(solver, label):
    unbroken = netrun.get_solver(solver.recipe.path)
    filled(unbroken.net)
    unbroken.step(2)

    solver.step(1)
    before = weights(solver.net)
    solver.net.blobs["label"].data[1] = label
    with pytest.raises(netrun.NetrunError, match="its 3 classes are 0 to 2"):
        solver.step(1)
    assert solver.iter == 1
    for now, then in zip(weights(solver.net), before, strict=True):
        assert_array_equal(now, then)

    solver.net.blobs["label"].data[1] = 0
    solver.step(1)
    for mine, theirs in zip(weights(solver.net), weights(unbroken.net), strict=True):
        assert_allclose(mine, theirs, 1e-5, 1e-7)


@pytest.mark.parametrize("wanted", [[], ["scores"]])
def test_blobs_can_be_inspected_after_a_failed_pass(net, wanted):
    with pytest.raises(netrun.NetrunError, match="got the label 5"):
        net.forward(wanted, x=X, label=[5, 0])
    net.blobs["x"].data[...] = 0
    assert_allclose(net.blobs["scores"].data, reference()[0]["scores"], 1e-4, 1e-6)


DROPOUT = """
force_backward: true
layer { name: "drop" type: "Dropout" bottom: "x" top: "kept" }
layer { name: "y" type: "Power" bottom: "kept" top: "y" power_param { scale: 3 } }
"""


@pytest.mark.parametrize("backward_first", [False, True])
def test_one_dropout_mask_serves_a_pass_its_blobs_and_its_gradient(make_net, backward_first):
    net = make_net(DROPOUT, x=(64,))
    if backward_first:
        net.backward()
    first = net.forward(x=np.ones(64))["y"].copy()
    assert_array_equal(net.backward(y=np.ones(64))["x"], first)
    assert_array_equal(3 * net.blobs["kept"].data, first)
    assert not np.array_equal(net.forward()["y"], first)


def test_reading_a_blob_does_not_count_as_another_pass(make_net):
    text = """
    layer { name: "norm" type: "BatchNorm" bottom: "x" top: "norm" }
    layer { name: "y" type: "ReLU" bottom: "norm" top: "y" }
    """
    net = make_net(text, x=(2, 1))
    net.forward(x=[[1], [5]])
    assert_allclose(net.blobs["norm"].data, [[-1], [1]], 1e-4)
    assert [blob.data.item() for blob in net.params["norm"]] == [3, 8, 1]


def test_an_empty_batch_runs(net):
    net.blobs["x"].reshape(0, 3)
    assert net.forward(end="ip2")["scores"].shape == (0, 3)


POOLING = """force_backward: true
layer { name: "y" type: "Pooling" bottom: "x" top: "y" pooling_param { kernel_size: 2 } }
"""


def test_backward_uses_the_maxima_that_forward_found(make_net, backend):
    net = make_net(POOLING, x=(1, 1, 2, 2))
    for _ in range(2):
        net.forward(x=[[[[1, 4], [3, 2]]]])
        net.blobs["x"].data[...] = [[9, 0], [0, 0]]
        assert net.backward(y=[[[[5]]]])["x"].ravel().tolist() == [0, 5, 0, 0]
