"""Random pycaffe scripts, run on netrun and on an eager model of Caffe, must see the same arrays.

The model holds NaN wherever Caffe's contents are left over from another shape.
"""

import sys
import types
from dataclasses import dataclass, field

import numpy as np
import pytest

import netrun

NET = """
force_backward: %(force)s
layer { name: "in" type: "Input" top: "x" top: "goal" top: "label"
        input_param { shape { dim: 2 dim: 4 } shape { dim: 2 dim: 3 } shape { dim: 2 } } }
layer { name: "ip1" type: "InnerProduct" bottom: "x" top: "a"
        inner_product_param { num_output: 5 } }
layer { name: "relu" type: "ReLU" bottom: "a" top: "a" }
layer { name: "ip2" type: "InnerProduct" bottom: "a" top: "b" param { name: "tied" }
        inner_product_param { num_output: 3 } }
layer { name: "ip3" type: "InnerProduct" bottom: "a" top: "c" param { name: "tied" }
        inner_product_param { num_output: 3 } }
layer { name: "tanh" bottom: "b" top: "d" %(tanh)s }
layer { name: "sigmoid" type: "Sigmoid" bottom: "c" top: "c" }
layer { name: "fit" type: "EuclideanLoss" bottom: "d" bottom: "goal" top: "fit" loss_weight: 0.5 }
layer { name: "pick" type: "SoftmaxWithLoss" bottom: "c" bottom: "label" top: "pick" }
"""
TANHS = ['type: "TanH"', 'type: "Python" python_param { module: "eager" layer: "TanH" }']
SOLVER = 'net: "net.prototxt" base_lr: 0.1 lr_policy: "fixed" momentum: 0.5 iter_size: %d'
LEFT, RIGHT = "a_relu_0_split_0", "a_relu_0_split_1"


class TanH(netrun.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = np.tanh(bottom[0].data)

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff * (1 - top[0].data ** 2)


@dataclass
class Pair:
    data: np.ndarray
    diff: np.ndarray


@dataclass
class EagerNet:
    """NET as Caffe runs it: every layer reads and writes whole arrays, in place."""

    force: bool
    params: dict
    blobs: dict = field(default_factory=dict)
    seen: dict = field(default_factory=dict)

    layers = ("in", "ip1", "relu", "a_relu_0_split", "ip2", "ip3", "tanh", "sigmoid", "fit", "pick")
    products = types.MappingProxyType({"ip1": ("x", "a"), "ip2": (LEFT, "b"), "ip3": (RIGHT, "c")})
    # Caffe keeps private copies of these in `forward`, or netrun does.
    remembered = types.MappingProxyType(
        {"relu": ["a"], "sigmoid": ["c"], "fit": ["d", "goal"], "pick": ["c"]}
    )

    def allocate(self, batch, fill):
        widths = {"x": 4, "goal": 3, "a": 5, LEFT: 5, RIGHT: 5, "b": 3, "c": 3, "d": 3}
        shapes = {name: (batch, width) for name, width in widths.items()} | {"label": (batch,)}
        for name, shape in shapes.items():
            self.blobs[name] = Pair(np.full(shape, fill), np.full(shape, fill))
        self.blobs[LEFT].data = self.blobs[RIGHT].data = self.blobs["a"].data
        for name, weight in (("fit", 0.5), ("pick", 1.0)):
            self.blobs.setdefault(name, Pair(np.zeros(()), np.array(weight)))
        self.seen.clear()

    def forward(self, first=0, last=9):
        data = {name: pair.data for name, pair in self.blobs.items()}
        for layer in self.layers[first : last + 1]:
            if layer in self.products:
                (bottom, top), (w, b) = self.products[layer], self.params[layer]
                data[top][...] = data[bottom] @ w.data.T + b.data
            elif layer == "relu":
                data["a"][...] = np.maximum(data["a"], 0)
            elif layer == "tanh":
                data["d"][...] = np.tanh(data["b"])
            elif layer == "sigmoid":
                data["c"][...] = 1 / (1 + np.exp(-data["c"]))
            elif layer == "fit":
                data["fit"][...] = np.square(data["d"] - data["goal"]).sum(1).mean() / 2
            elif layer == "pick":
                data["pick"][...] = -np.log((self.softmax() * self.one_hot()).sum(1)).mean()
            self.seen[layer] = [data[name].copy() for name in self.remembered.get(layer, ())]

    def backward(self, last=9, first=0):
        data = {name: pair.data for name, pair in self.blobs.items()}
        diff = {name: pair.diff for name, pair in self.blobs.items()}
        batch = len(data["x"])
        for layer in reversed(self.layers[first : last + 1]):
            if layer in self.products:
                (bottom, top), (w, b) = self.products[layer], self.params[layer]
                w.diff += diff[top].T @ data[bottom]
                b.diff += diff[top].sum(0)
                if self.force or bottom != "x":
                    diff[bottom][...] = diff[top] @ w.data
            elif layer == "relu":
                diff["a"] *= np.sign(np.maximum(data["a"], 0))
            elif layer == "a_relu_0_split":
                diff["a"][...] = diff[LEFT] + diff[RIGHT]
            elif layer == "tanh":
                diff["b"][...] = diff["d"] * (1 - data["d"] ** 2)
            elif layer == "sigmoid":
                diff["c"] *= data["c"] * (1 - data["c"])
            elif layer == "fit":
                diff["d"][...] = diff["fit"] * (data["d"] - data["goal"]) / batch
                if self.force:
                    diff["goal"][...] = -diff["d"]
            elif layer == "pick":
                diff["c"][...] = diff["pick"] * (self.softmax() - self.one_hot()) / batch

    def is_as_forward_left_it(self, first, last):
        return all(
            layer in self.seen and np.array_equal(self.seen[layer][n], self.blobs[name].data)
            for layer in self.layers[first : last + 1]
            for n, name in enumerate(self.remembered.get(layer, ()))
        )

    def softmax(self):
        powers = np.exp(self.blobs["c"].data)
        return powers / powers.sum(1, keepdims=True)

    def one_hot(self):
        return self.blobs["label"].data[:, None] == np.arange(3)

    def owned(self):
        return list({id(pair): pair for pairs in self.params.values() for pair in pairs}.values())


def eager_params(shared_with=None):
    def pair(layer, number, *shape):
        data = np.zeros(shape) if shared_with is None else shared_with[layer][number].data
        return Pair(data, np.zeros(shape))

    tied = pair("ip2", 0, 3, 5)
    return {
        "ip1": [pair("ip1", 0, 5, 4), pair("ip1", 1, 5)],
        "ip2": [tied, pair("ip2", 1, 3)],
        "ip3": [tied, pair("ip3", 1, 3)],
    }


class Script:
    """Each `do_` method makes one call on both sides. `lines` is what to print on a failure."""

    def __init__(self, seed, folder):
        self.random = random = np.random.default_rng(seed)
        force, self.iter_size = bool(random.integers(2)), self.choose([1, 1, 2])
        settings = {"force": str(force).lower(), "tanh": self.choose([TANHS[0], *TANHS])}
        (folder / "net.prototxt").write_text(NET % settings)
        (folder / "solver.prototxt").write_text(SOLVER % self.iter_size)
        self.solver = netrun.get_solver(folder / "solver.prototxt")
        twin = netrun.Net(folder / "net.prototxt", netrun.TEST)
        twin.share_with(self.solver.net)
        trained = EagerNet(force, eager_params())
        self.nets = {
            "net": (self.solver.net, trained),
            "twin": (twin, EagerNet(force, eager_params(trained.params))),
        }
        self.history = [np.zeros_like(pair.data) for pair in trained.owned()]
        self.held = {}
        self.lines = [f"# {settings}, iter_size {self.iter_size}"]
        for which, (_, model) in self.nets.items():
            model.allocate(2, 0.0)
            self.fill_inputs(which)
        for layer, pairs in trained.params.items():
            for blob, pair in zip(self.solver.net.params[layer], pairs, strict=True):
                self.fill(blob.data, pair.data)

    def choose(self, options):
        return options[self.random.integers(len(options))]

    def fill(self, array, expected):
        array[...] = expected[...] = self.random.uniform(-1, 1, array.shape).astype("float32")

    def fill_inputs(self, which):
        net, model = self.nets[which]
        for name in ("x", "goal"):
            self.fill(net.blobs[name].data, model.blobs[name].data)
        labels = self.random.integers(3, size=net.blobs["label"].shape)
        net.blobs["label"].data[...] = model.blobs["label"].data[...] = labels

    def places(self, which):
        net, model = self.nets[which]
        found = [(f"blobs[{n!r}]", net.blobs[n], p) for n, p in model.blobs.items() if n != "label"]
        for layer, pairs in model.params.items():
            found += [(f"params[{layer!r}][{n}]", net.params[layer][n], pairs[n]) for n in (0, 1)]
        return [
            (f"{which}.{text}.{side}", blob, side, getattr(pair, side))
            for text, blob, pair in found
            for side in ("data", "diff")
        ]

    def compare(self, text, array, expected):
        self.lines.append(f"check({text})")
        known = ~np.isnan(expected)
        assert array.shape == expected.shape, "\n".join(self.lines)
        assert np.allclose(array[known], expected[known], 1e-3, 1e-4), "\n".join(self.lines)

    def layer_range(self):
        return (0, 9) if self.random.integers(2) else sorted(self.random.integers(10, size=2))

    def do_read(self, which):
        text, blob, side, expected = self.choose(self.places(which))
        self.compare(text, getattr(blob, side), expected)

    def do_write(self, which):
        text, blob, side, expected = self.choose(self.places(which))
        self.lines.append(f"{text}[...] = random")
        self.fill(getattr(blob, side), expected)

    def do_hold(self, which):
        text, blob, side, expected = self.choose(self.places(which))
        part = self.choose([..., slice(1, None)]) if expected.ndim else ...
        self.lines.append(f"hold({text}[{part}])")
        self.held[text] = getattr(blob, side)[part], expected[part]

    def do_use_held(self, which):
        for text in list(self.held):
            self.compare(f"held {text}", *self.held[text])
            if self.random.integers(2):
                self.lines.append(f"held {text}[...] = random")
                self.fill(*self.held[text])
            if self.random.integers(3) == 0:
                self.lines.append(f"drop({text})")
                del self.held[text]

    def do_new_inputs(self, which):
        self.lines.append(f"fill_inputs({which})")
        self.fill_inputs(which)

    def do_forward(self, which, layers=None):
        net, model = self.nets[which]
        first, last = layers or self.layer_range()
        self.lines.append(f"{which}.forward({model.layers[first]}, {model.layers[last]})")
        if self.random.integers(2):
            net._forward(first, last)
        else:
            net.forward(start=model.layers[first], end=model.layers[last])
        model.forward(first, last)

    def do_backward(self, which):
        net, model = self.nets[which]
        first, last = self.layer_range()
        if not model.is_as_forward_left_it(first, last):
            self.do_forward(which, (0, 9))
        self.lines.append(f"{which}.backward({model.layers[last]}, {model.layers[first]})")
        net._backward(last, first)
        model.backward(last, first)

    def do_clear(self, which):
        net, model = self.nets[which]
        self.lines.append(f"{which}.clear_param_diffs()")
        net.clear_param_diffs()
        for pair in model.owned():
            pair.diff[...] = 0

    def do_step(self, which):
        count, model = self.choose([1, 1, 3]), self.nets["net"][1]
        self.lines.append(f"solver.step({count})")
        self.solver.step(count)
        for _ in range(count):
            for pair in model.owned():
                pair.diff[...] = 0
            for _ in range(self.iter_size):
                model.forward()
                model.backward()
            for pair, history in zip(model.owned(), self.history, strict=True):
                pair.diff[...] = history[...] = 0.5 * history + 0.1 * pair.diff / self.iter_size
                pair.data -= history

    def do_reshape(self, which):
        (net, model), batch = self.nets[which], self.choose([1, 2, 3])
        self.lines.append(f"reshape({which}, {batch})")
        self.held = {text: h for text, h in self.held.items() if f"{which}.blobs" not in text}
        for name in net.inputs:
            net.blobs[name].reshape(batch, *net.blobs[name].shape[1:])
        if self.random.integers(2):
            self.lines.append(f"{which}.reshape()")
            net.reshape()
        model.allocate(batch, np.nan)
        self.fill_inputs(which)
        self.do_forward(which, (0, 9))

    def run(self, length):
        calls = [
            "read",
            "write",
            "hold",
            "use_held",
            "new_inputs",
            "forward",
            "backward",
            "step",
        ] * 3
        for _ in range(length):
            call = self.choose([*calls, "clear", "reshape", "reshape"])
            getattr(self, f"do_{call}")(self.choose(["net", "net", "twin"]))
        everything = self.places("net") + self.places("twin")
        for number in self.random.permutation(len(everything)):
            text, blob, side, expected = everything[number]
            self.compare(text, getattr(blob, side), expected)


@pytest.fixture(autouse=True)
def _layer_module(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "eager", types.SimpleNamespace(TanH=TanH))


@pytest.mark.parametrize("seed", range(60))
def test_a_random_script_sees_what_it_would_in_caffe(seed, tmp_path):
    Script(seed, tmp_path).run(length=4 + seed % 20)


@pytest.mark.parametrize("seed", range(1000, 1004))
def test_on_each_back_end(seed, backend, tmp_path):
    Script(seed, tmp_path).run(length=12)
