import sys
import traceback
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import netrun


class Scaled(netrun.Layer):
    """y = w x, where w starts as `param_str`."""

    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs[0].data[...] = float(self.param_str or 1)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = self.blobs[0].data * bottom[0].data

    def backward(self, top, propagate_down, bottom):
        self.propagate_down = propagate_down
        self.blobs[0].diff[...] += np.vdot(top[0].diff, bottom[0].data)
        bottom[0].diff[...] = self.blobs[0].data * top[0].diff


class TakesEveryName(Scaled):
    def setup(self, bottom, top):
        super().setup(bottom, top)
        self.name = self.spec = self.place = self.training = self.error = self.axis = None
        self.statistics = self.overrides = self.is_loss = self.type = self.instance = 0


class NeverCallsSuper(Scaled):
    def __init__(self, param):
        self.given = param.name


class CallsSuper(Scaled):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


class TakesNoArgument(Scaled):
    def __init__(self):
        super().__init__()


def factory(param):
    return Scaled(param)


class Counting(netrun.Layer):
    """A data layer whose batch grows by one row a pass, and which has no `backward`."""

    rows = 0

    def reshape(self, bottom, top):
        top[0].reshape(max(self.rows, 1), 2)

    def forward(self, bottom, top):
        self.rows += 1
        top[0].reshape(self.rows, 2)
        top[0].data[...] = self.phase + 1


class HalfSquares(netrun.Layer):
    """A loss in the usual manner: its top has one axis, and it ignores that top's diff."""

    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        top[0].data[...] = np.square(bottom[0].data).sum() / 2

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = bottom[0].data


class NegatesInPlace(netrun.Layer):
    def forward(self, bottom, top):
        top[0].data[...] *= -1

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] *= -1


class Fails(Scaled):
    def forward(self, bottom, top):
        raise KeyError("mine")


class Idle(netrun.Layer):
    pass


class Stranger:
    pass


@pytest.fixture(autouse=True)
def _module(monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", types.SimpleNamespace(**globals()))


def python(kind, wires='bottom: "x" top: "y"', text="", module="mine"):
    param = f'python_param {{ module: "{module}" layer: "{kind}" param_str: "{text}" }}'
    return f'layer {{ name: "py" type: "Python" {wires} {param} }}\n'


@pytest.mark.parametrize(
    "kind",
    ["Scaled", "TakesEveryName", "NeverCallsSuper", "CallsSuper", "TakesNoArgument", "factory"],
)
def test_a_users_class_runs_unchanged(make_net, kind):
    net = make_net("force_backward: true " + python(kind, text="3"), x=(2,))
    assert_array_equal(net.forward(x=[1, 2])["y"], [3, 6])
    assert_array_equal(net.backward(y=[1, 10])["x"], [3, 30])
    assert isinstance(net.layers[1], Scaled)
    assert net.layers[1].blobs[0] is net.params["py"][0]
    assert net.params["py"][0].diff == 21


def test_compiled_layers_run_around_it(make_net, backend):
    text = f"""
    layer {{ type: "TanH" bottom: "x" top: "h" }}
    {python("NegatesInPlace", 'bottom: "h" top: "h"')}
    layer {{ type: "Exp" bottom: "h" top: "y" }} force_backward: true
    """
    net, x = make_net(text, x=(3,)), np.array([-1, 0, 2])
    for _ in range(2):
        y = np.exp(-np.tanh(x))
        assert_allclose(net.forward(x=x)["y"], y, 1e-5)
        assert_allclose(net.backward(y=np.ones(3))["x"], -y / np.cosh(x) ** 2, 1e-5)
        x = x + 1


@pytest.mark.parametrize("phase", [netrun.TRAIN, netrun.TEST])
def test_a_data_layer_may_change_its_shape_in_forward(make_net, backend, phase):
    text = python("Counting", 'top: "x"') + 'layer { type: "Reduction" bottom: "x" top: "sum" }'
    net = make_net("force_backward: true " + text, phase)
    for rows in (1, 2, 3):
        assert net.forward()["sum"] == 2 * rows * (phase + 1)
        net.backward()


@pytest.mark.parametrize(("weight", "trained"), [("loss_weight: 1", 2 * 0.5**3), ("", 2)])
def test_a_solver_trains_its_params_against_a_python_loss(tmp_path, backend, weight, trained):
    text = python("Scaled", text="2") + python("HalfSquares", f'bottom: "y" top: "loss" {weight}')
    net = 'input: "x" input_shape { dim: 2 } ' + text.replace('"py"', '"scaled"', 1)
    (tmp_path / "solver").write_text(f'base_lr: 0.1 lr_policy: "fixed" net_param {{ {net} }}')
    solver = netrun.get_solver(tmp_path / "solver")
    solver.net.blobs["x"].data[...] = [1, 2]
    solver.step(3)
    assert_allclose(solver.net.params["scaled"][0].data, trained, 1e-5)
    if weight:
        assert solver.net.layer_dict["scaled"].propagate_down == [False]


def test_its_params_are_saved_loaded_and_shared(make_net, tmp_path):
    first, loads, shares = (make_net(python("Scaled", text=text), x=(1,)) for text in "511")
    first.save(tmp_path / "weights")
    loads.copy_from(tmp_path / "weights")
    shares.share_with(first)
    first.params["py"][0].data[...] = 7
    assert [net.forward(x=[1])["y"] for net in (loads, shares)] == [5, 7]


def test_blobs_written_in_the_prototxt_are_its_params(make_net):
    net = make_net(python("Idle", "blobs { shape { dim: 2 } data: [4, 5] }"))
    assert net.layers[0].blobs[0].data.tolist() == [4, 5]


def test_an_error_in_the_users_code_keeps_its_traceback(make_net):
    net = make_net(python("Fails"), x=(1,))
    with pytest.raises(KeyError, match="mine") as caught:
        net.forward()
    assert traceback.extract_tb(caught.tb)[-1].line == 'raise KeyError("mine")'


def test_a_module_that_lacks_an_import_says_so_itself(make_net, tmp_path, monkeypatch):
    (tmp_path / "needy.py").write_text("import not_installed_anywhere")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="not_installed_anywhere"):
        make_net(python("Scaled", module="needy"), x=(1,))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (python("Scaled", module="nowhere.layers"), "cannot find the Python module.*PYTHONPATH"),
        (python("Scaled", module="./json.py"), "cannot find the Python module"),
        (python("Scaled", module="json.py"), "without `.py`"),
        (python("Scaled", module=""), "needs a `module` in its `python_param`"),
        (python("Scald"), "no class of the module `mine`.*did you mean `Scaled`"),
        (python("Stranger"), "not a subclass of `caffe.Layer`"),
        (python("Idle"), "has no method `forward"),
        (python("Counting"), "has no method `backward"),
    ],
)
def test_mistakes_point_at_python_param(make_net, text, message):
    def run():
        net = make_net("force_backward: true " + text, x=(1,))
        net.forward()
        net.backward()

    with pytest.raises(netrun.NetrunError, match=f"(?s){message}") as caught:
        run()
    assert "net.prototxt:1:" in str(caught.value)
