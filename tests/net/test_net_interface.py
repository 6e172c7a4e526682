import logging

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import netrun

NET = """
force_backward: true
layer { name: "in" type: "Input" top: "x" input_param { shape { dim: 2 dim: 2 } } }
layer { name: "ip" type: "InnerProduct" bottom: "x" top: "h" inner_product_param { num_output: 1 } }
layer { name: "twice" type: "Power" bottom: "h" top: "y" power_param { scale: 2 } }
"""
ROWS = np.arange(10.0).reshape(5, 2)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "net.prototxt").write_text(NET)
    return tmp_path / "net.prototxt"


@pytest.fixture
def net(path):
    net = netrun.Net(path, netrun.TEST)
    net.params["ip"][0].data[...] = [[1, 10]]
    return net


def test_a_net_describes_itself(net):
    assert [layer.type for layer in net.layers] == ["Input", "InnerProduct", "Power"]
    assert list(net.layer_dict) == net._layer_names == ["in", "ip", "twice"]
    assert {name: [p.shape for p in ps] for name, ps in net.params.items()} == {
        "ip": [(1, 2), (1,)]
    }
    assert net.layer_dict["ip"].blobs[0] is net.params["ip"][0]
    assert net.top_names == {"in": ["x"], "ip": ["h"], "twice": ["y"]}
    assert net.bottom_names == {"in": [], "ip": ["x"], "twice": ["h"]}
    assert dict(zip(net._blob_names, net._blobs, strict=True)) == net.blobs
    assert (net._inputs, net._outputs, net._blob_loss_weights) == ([0], [2], [0, 0, 0])
    assert (net._bottom_ids(2), net._top_ids(2)) == ([1], [2])


@pytest.mark.parametrize("save", ["save", "save_hdf5"])
@pytest.mark.parametrize(
    "load",
    [
        lambda net, weights: netrun.Net(net, netrun.TEST, weights=weights),
        lambda net, weights: netrun.Net(str(net), str(weights), netrun.TEST),
        lambda net, weights: netrun.Net(network_file=net, phase=1, stages=[], weights=weights),
    ],
)
def test_each_form_of_the_constructor_loads_weights(net, path, save, load):
    getattr(net, save)(path.with_name("weights"))
    loaded = load(path, path.with_name("weights"))
    assert loaded.params["ip"][0].data.tolist() == [[1, 10]]
    assert "TEST" in repr(loaded)


def test_load_hdf5(net, path):
    net.save_hdf5(path.with_name("weights.h5"))
    net.params["ip"][0].data[...] = 0
    net.load_hdf5(path.with_name("weights.h5"))
    assert net.params["ip"][0].data.tolist() == [[1, 10]]


def test_scripts_subclass_a_net_and_attach_attributes(path):
    class Mine(netrun.Net):
        def __init__(self, file):
            self.name = "mine"
            netrun.Net.__init__(self, file, netrun.TEST)

        def forward(self, **inputs):
            return {"y": super().forward(**inputs)["y"] + 1}

    net = Mine(path)
    net.transformer = "anything"
    assert net.forward_all(x=ROWS)["y"].tolist() == [[1]] * 5
    assert (net.name, net.transformer) == ("mine", "anything")


def test_forward_returns_the_blobs_asked_for(net):
    results = net.forward(["h"], x=ROWS[:2])
    assert {name: a.tolist() for name, a in results.items()} == {
        "y": [[20], [64]],
        "h": [[10], [32]],
    }


@pytest.mark.parametrize("count", [1, 2, 4, 5])
def test_forward_all_takes_any_number_of_rows(net, count):
    results = net.forward_all(blobs=["h"], x=ROWS[:count])
    net.forward(x=np.ones((2, 2)))
    assert_array_equal(results["h"], ROWS[:count] @ [[1], [10]])
    assert_array_equal(results["y"], 2 * results["h"])
    assert results["y"].dtype == np.float32


def test_forward_all_gives_a_loss_for_each_batch(make_net):
    net = make_net('layer { type: "Reduction" bottom: "x" top: "sum" }', x=(2, 2))
    assert net.forward_all(x=ROWS)["sum"].tolist() == [6, 22, 17]


def test_forward_backward_all(net):
    data, diffs = net.forward_backward_all(["h"], ["h", "y"], x=ROWS, y=ROWS[:, :1])
    assert {name: len(array) for name, array in data.items()} == {"y": 5, "h": 5}
    assert_array_equal(data["h"], ROWS @ [[1], [10]])
    assert_array_equal(diffs["h"], 2 * ROWS[:, :1])
    assert_array_equal(diffs["x"], 2 * ROWS[:, :1] * [1, 10])


def test_set_input_arrays(make_net):
    net = make_net("""layer { type: "MemoryData" top: "x" top: "label"
        memory_data_param { batch_size: 2 channels: 1 height: 1 width: 1 } }""")
    labels = np.arange(4, dtype="float32")
    net.set_input_arrays(10 * labels.reshape(4, 1, 1, 1), labels)
    for expected in ([0, 1], [2, 3], [0, 1]):
        results = net.forward()
        assert_array_equal(results["label"].ravel(), expected)
        assert_array_equal(results["x"].ravel() / 10, expected)


def test_hooks_surround_every_layer(net):
    calls = []
    net.forward()
    for name in ("before_forward", "after_forward", "before_backward", "after_backward"):
        getattr(net, name)(lambda number, name=name: calls.append(f"{name} {number}"))
    net.forward(start="ip")
    net.backward(start="in")
    assert calls == [
        *("before_forward 1", "after_forward 1", "before_forward 2", "after_forward 2"),
        *("before_backward 0", "after_backward 0"),
    ]


def test_hooks_can_change_blobs_between_layers(net, backend):
    def change(side, number):
        if number == 1:
            getattr(net.blobs["h"], side)[...] += 1

    net.after_forward(lambda number: change("data", number))
    net.before_backward(lambda number: change("diff", number))
    assert net.forward(x=ROWS[:2])["y"].tolist() == [[22], [66]]
    assert net.backward(y=np.ones((2, 1)))["x"].tolist() == [[3, 30]] * 2


def test_a_solver_calls_its_nets_hooks(path):
    path.with_name("solver").write_text(f'net: "{path.name}" base_lr: 1 lr_policy: "fixed"')
    solver, calls = netrun.get_solver(path.with_name("solver")), []
    solver.step(1)
    solver.net.after_backward(calls.append)
    solver.step(2)
    assert calls == [2, 1, 0] * 2


def test_a_partial_forward_returns_the_loss_of_its_own_layers(make_net):
    text = """
    layer { type: "ReLU" bottom: "x" top: "a" loss_weight: 1 }
    layer { type: "ReLU" bottom: "y" top: "b" loss_weight: 10 }
    """
    net = make_net(text, x=(1,), y=(1,))
    net.forward(x=[1], y=[2])
    assert [net._forward(*pair) for pair in [(0, 2), (1, 1), (2, 2), (2, 1)]] == [21, 1, 20, 0]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("", "", None),
        ("force_backward: true", "", "the net has no loss"),
        ('top: "y"', 'top: "y" loss_weight: 1', None),
    ],
)
def test_a_backward_that_does_nothing_warns_once(make_net, caplog, old, new, cause):
    net = make_net(NET.replace(old, new))
    with caplog.at_level(logging.WARNING, "netrun"):
        net.backward()
        net.backward()
    assert [cause in text and "force_backward: true" in text for text in caplog.messages] == (
        [True] if cause else []
    )


@pytest.mark.parametrize(
    ("shape", "legacy"), [((), (1, 1, 1, 1)), ((2, 3), (2, 3, 1, 1)), ((2, 3, 4, 5), (2, 3, 4, 5))]
)
def test_a_blobs_legacy_sizes_are_padded_on_the_right(shape, legacy):
    blob = netrun.Blob(shape)
    assert (blob.num, blob.channels, blob.height, blob.width) == legacy
    assert (blob.count, blob.data.shape, blob.diff.shape) == (np.prod(legacy), shape, shape)


@pytest.mark.parametrize(
    ("shapes", "contents"),
    [
        pytest.param([(2, 2)], [1, 2, 3, 4], id="same-count"),
        pytest.param([(2,)], [1, 2], id="smaller"),
        pytest.param([(2,), (3,)], [1, 2, 3], id="within-its-storage"),
        pytest.param([(5,)], [0] * 5, id="outgrown"),
    ],
)
def test_a_reshape_keeps_the_flat_contents(shapes, contents):
    blob = netrun.Blob((4,))
    blob.data[...] = blob.diff[...] = [1, 2, 3, 4]
    for shape in shapes:
        blob.reshape(*np.array(shape))
    assert_allclose([blob.data.ravel(), blob.diff.ravel()], [contents] * 2)
    assert [type(size) for size in blob.shape] == [int] * len(shapes[-1])
