import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import netrun


def layer(name, kind, bottoms="", tops=None, more=""):
    tops = name if tops is None else tops
    wires = [f'bottom: "{b}"' for b in bottoms.split()] + [f'top: "{t}"' for t in tops.split()]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(wires)} {more} }}\n'


def product(name, bottom, more="", outputs=2):
    settings = f"num_output: {outputs} bias_term: false weight_filler {{ value: 1 }}"
    return layer(name, "InnerProduct", bottom, more=f"inner_product_param {{ {settings} }} {more}")


@pytest.mark.parametrize(
    ("rules", "arguments", "is_kept"),
    [
        ("", {}, True),
        ("include { phase: TEST }", {}, True),
        ("include { phase: TRAIN }", {}, False),
        ("include { phase: TRAIN } include { phase: TEST }", {}, True),
        ("exclude { phase: TEST }", {}, False),
        ("exclude { phase: TEST stage: 'a' }", {}, True),
        ("phase: TRAIN", {}, True),
        ("include { stage: 'a' stage: 'b' }", {"stages": ["a"]}, False),
        ("include { stage: 'a' stage: 'b' }", {"stages": ["b", "c", "a"]}, True),
        ("include { stage: 'deploy' }", {"stages": "deploy"}, True),
        ("include { stage: 'own' stage: 'a' }", {"stages": ["a"]}, True),
        ("include { not_stage: 'a' not_stage: 'b' }", {"stages": ["b"]}, False),
        ("include { min_level: 1 max_level: 2 }", {}, False),
        ("include { min_level: 1 max_level: 2 }", {"level": 1}, True),
        ("include { min_level: 1 max_level: 2 }", {"level": 2}, True),
        ("include { min_level: 1 max_level: 2 }", {"level": 3}, False),
        ("exclude { max_level: -1 }", {"level": -1}, False),
    ],
)
def test_rules_choose_the_layers(tmp_path, rules, arguments, is_kept):
    text = layer("x", "Input") + layer("y", "ReLU", "x", more=rules)
    (tmp_path / "net.prototxt").write_text("state { stage: 'own' }\n" + text)
    net = netrun.Net(tmp_path / "net.prototxt", netrun.TEST, **arguments)
    assert net._layer_names == ["x", "y"][: 1 + is_kept]


def test_a_layers_own_phase_changes_its_behaviour(make_net):
    net = make_net(layer("y", "Dropout", "x", more="phase: TRAIN"), netrun.TEST, x=(100,))
    assert set(net.forward(x=np.ones(100))["y"]) == {0, 2}


@pytest.mark.parametrize(
    ("text", "layers", "bottoms"),
    [
        pytest.param(layer("a", "ReLU", "x"), "input a", {"a": "x"}, id="one-reader"),
        pytest.param(
            layer("a", "ReLU", "x") + layer("b", "TanH", "x"),
            "input x_input_0_split a b",
            {"a": "x_input_0_split_0", "b": "x_input_0_split_1"},
            id="two-readers",
        ),
        pytest.param(
            layer("a", "Eltwise", "x x"),
            "input x_input_0_split a",
            {"a": "x_input_0_split_0 x_input_0_split_1"},
            id="twice-in-one-layer",
        ),
        pytest.param(
            layer("relu", "ReLU", "x", "x") + layer("a", "Eltwise", "x x"),
            "input relu x_relu_0_split a",
            {"relu": "x", "a": "x_relu_0_split_0 x_relu_0_split_1"},
            id="after-the-last-writer-in-place",
        ),
        pytest.param(
            layer("cut", "Slice", "x", "p q") + layer("a", "Eltwise", "q p q"),
            "input cut q_cut_1_split a",
            {"a": "q_cut_1_split_0 p q_cut_1_split_1"},
            id="second-top",
        ),
        pytest.param(
            layer("a", "ReLU", "x", more="loss_weight: 2") + layer("b", "TanH", "a"),
            "input a a_a_0_split b",
            {"b": "a_a_0_split_1"},
            id="a-loss-weight-is-a-use",
        ),
    ],
)
def test_splits_have_caffes_names(make_net, text, layers, bottoms):
    net = make_net(text, x=(2, 4))
    assert net._layer_names == layers.split()
    assert {name: " ".join(net.bottom_names[name]) for name in bottoms} == bottoms


def test_outputs_are_the_unread_blobs_sorted_by_name(make_net):
    text = layer("z", "ReLU", "x") + layer("b", "ReLU", "y") + layer("again", "TanH", "b", "b")
    net = make_net(text, y=(1,), x=(1,), unread=(1,))
    assert (net.inputs, net.outputs) == (["y", "x", "unread"], ["b", "unread", "z"])


def test_a_split_adds_up_its_readers_gradients(make_net):
    text = "force_backward: true " + layer(
        "y", "Eltwise", "x x", more="eltwise_param {operation: 0}"
    )
    net = make_net(text, x=(2,))
    net.forward(x=[3, -4])
    assert_array_equal(net.backward(y=[1, 1])["x"], [6, -8])


def test_a_blob_changed_in_place_shows_the_last_writers_values(make_net):
    net = make_net(layer("a", "TanH", "x") + layer("relu", "ReLU", "a", "a"), x=(2,))
    assert list(net.blobs) == ["x", "a"]
    assert_allclose(net.forward(x=[-1, 1])["a"], [0, np.tanh(1)], rtol=1e-6)


@pytest.mark.parametrize("first", ["Sigmoid", "TanH", "AbsVal", "Softmax", "BNLL"])
@pytest.mark.parametrize("second", ["Sigmoid", "Exp", "ReLU"])
def test_gradients_in_place_equal_those_out_of_place(make_net, first, second):
    def gradient(a, b):
        text = layer("h", "TanH", "x") + layer("one", first, "h", a) + layer("two", second, a, b)
        net = make_net("force_backward: true " + text, x=(1, 3))
        net.forward(x=[[-1, 0.5, 2]])
        return net.backward(**{b: [[1, 2, 3]]})["x"]

    assert_allclose(gradient("h", "h"), gradient("a", "b"), rtol=1e-5)


def test_a_flattened_diff_shows_what_a_layer_in_place_below_made_of_it(make_net):
    text = layer("a", "TanH", "x") + layer("relu", "ReLU", "a", "a") + layer("flat", "Flatten", "a")
    net = make_net("force_backward: true " + text, x=(1, 2, 1))
    net.forward(x=[[[-1], [1]]])
    assert_array_equal(net.backward(["flat"], flat=[[5, 7]])["flat"], [[0, 7]])


def test_shared_params_have_one_data_and_one_diff(make_net):
    tied = "param { name: 'w' } "
    net = make_net(product("a", "x", tied) + product("b", "a", tied + "loss_weight: 1"), x=(1, 2))
    net.params["a"][0].data[...] = [[1, 2], [3, 4]]
    assert_array_equal(net.forward(x=[[1, 0]])["b"], [[7, 15]])
    net.backward()
    # From b: ones' a = [[1, 3], [1, 3]]. From a: (ones W)' x = [[4, 0], [6, 0]].
    for name in "ab":
        assert_array_equal(net.params[name][0].diff, [[5, 3], [7, 3]])


def test_permissive_sharing_keeps_each_layers_shape(make_net):
    tied = "param { name: 'w' share_mode: PERMISSIVE }"
    net = make_net(product("a", "x", tied, 3) + product("b", "a", tied, 2), x=(1, 2))
    net.params["b"][0].data[...] = [[1, 2, 3], [4, 5, 6]]
    assert_array_equal(net.params["a"][0].data, [[1, 2], [3, 4], [5, 6]])
    assert_array_equal(net.forward(x=[[1, 0]])["b"], [[22, 49]])


@pytest.mark.parametrize(
    ("text", "weights", "loss", "gradient"),
    [
        pytest.param(layer("l", "EuclideanLoss", "x y"), {"l": 1}, 12.5, [3, 4], id="default"),
        pytest.param(
            layer("l", "EuclideanLoss", "x y", more="loss_weight: -2"),
            *({"l": -2}, -25, [-6, -8]),
            id="given",
        ),
        pytest.param(
            layer("l", "EuclideanLoss", "x y", more="loss_weight: 0"), {}, 0, [0, 0], id="zero"
        ),
        pytest.param(
            layer("l", "EuclideanLoss", "x y", ""), {"(automatic)": 1}, 12.5, [3, 4], id="no-top"
        ),
        pytest.param(
            layer("l", "ReLU", "x", more="loss_weight: 3"), {"l": 3}, 21, [3, 3], id="any-top"
        ),
        pytest.param(
            layer("h", "ReLU", "x")
            + layer("l", "Power", "h", "h", "loss_weight: 3 power_param { scale: 2 }"),
            *({"h": 3}, 42, [6, 6]),
            id="in-place",
        ),
        pytest.param(
            layer("l", "EuclideanLoss", "x y") + layer("m", "ReLU", "l", more="loss_weight: 2"),
            *({"l_l_0_split_0": 1, "m": 2}, 37.5, [9, 12]),
            id="a-loss-that-is-read-still-counts",
        ),
    ],
)
def test_loss_weights(make_net, text, weights, loss, gradient):
    net = make_net("force_backward: true " + text, x=(1, 2), y=(1, 2))
    assert {name: w for name, w in net.blob_loss_weights.items() if w} == weights
    assert "(automatic)" not in net.outputs
    net.blobs["x"].data[...] = [3, 4]
    for _ in range(2):
        assert net._forward(0, len(net.layers) - 1) == loss
        assert_array_equal(net.backward()["x"], [gradient])


def test_a_loss_weight_fills_the_diff_again_after_a_reshape(make_net):
    net = make_net(product("a", "x", "loss_weight: 2"), x=(1, 2))
    net.blobs["x"].reshape(3, 2)
    net.forward(x=np.ones((3, 2)))
    net.backward()
    assert_array_equal(net.params["a"][0].diff, np.full((2, 2), 6))


FROZEN, LOSS, FORCE = "param { lr_mult: 0 } ", "loss_weight: 1 ", "force_backward: true "


@pytest.mark.parametrize(
    ("head", "first", "second", "with_gradients"),
    [
        pytest.param("", "", LOSS, "a.w a b.w", id="plain"),
        pytest.param("", "", "", "", id="no-loss"),
        pytest.param("", FROZEN, LOSS, "b.w", id="nothing-below-learns"),
        pytest.param("", "", LOSS + FROZEN, "a.w a", id="through-a-frozen-layer"),
        pytest.param("", "", LOSS + "propagate_down: false", "b.w", id="cut"),
        pytest.param("", "propagate_down: true", LOSS, "x a.w a b.w", id="into-the-input"),
        pytest.param(FORCE, FROZEN, LOSS + "propagate_down: false", "x a.w a b.w", id="forced"),
    ],
)
def test_where_gradients_flow(make_net, head, first, second, with_gradients):
    net = make_net(head + product("a", "x", first) + product("b", "a", second), x=(1, 2))
    net.forward(x=[[1, 2]])
    net.backward()
    blobs = {"x": net.blobs["x"], "a.w": net.params["a"][0]}
    blobs |= {"a": net.blobs["a"], "b.w": net.params["b"][0]}
    assert [name for name, blob in blobs.items() if blob.diff.any()] == with_gradients.split()


def test_backward_overwrites_bottom_diffs_and_adds_to_param_diffs(make_net):
    net = make_net(FORCE + product("a", "x", LOSS), x=(1, 2))
    net.forward(x=[[1, 2]])
    net.backward()
    assert_array_equal(net.backward()["x"], [[2, 2]])
    assert_array_equal(net.params["a"][0].diff, [[2, 4], [2, 4]])
    net.clear_param_diffs()
    assert not net.params["a"][0].diff.any()


@pytest.mark.parametrize(("param", "warns"), [("", True), ("param { name: 'w' }", False)])
def test_two_layers_of_one_name_and_with_params_of_their_own_warn(make_net, caplog, param, warns):
    second = product("b", "a", param).replace('name: "b"', 'name: "a"')
    make_net(product("a", "x", param) + second, x=(1, 2))
    assert ("a second layer with params is named `a`" in caplog.text) == warns
