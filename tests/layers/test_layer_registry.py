"""Layer types that users add."""

import doctest
import re
from pathlib import Path

import numpy as np
import pytest

import netrun
from netrun.layers import registry

from .one_layer import Example

GUIDE = Path(__file__).parents[2] / "docs" / "writing-layers.md"


@pytest.fixture(autouse=True)
def _private_registry(monkeypatch):
    monkeypatch.setattr(registry, "_TYPES", registry.layer_types())


def test_the_guides_example(tmp_path, monkeypatch, backend):
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL))
    monkeypatch.chdir(tmp_path)
    Path("net.prototxt").write_text(blocks["protobuf"])
    scope = {"__name__": "guide"}
    exec(blocks["python"], scope)
    session = doctest.DocTestParser().get_doctest(blocks["pycon"], scope, GUIDE.name, None, 0)
    assert tuple(doctest.DocTestRunner().run(session)) == (0, 3)


def test_a_function_takes_as_many_bottoms_as_its_signature():
    @netrun.register_layer("Product")
    def product(layer, a, b=2):
        return a * b

    assert "Product" in netrun.layer_type_list()
    assert Example("Product", "", [3]).net().forward()["y0"] == 6
    assert Example("Product", "", [3], [5]).net().forward()["y0"] == 15
    with pytest.raises(netrun.NetrunError, match="has 3 bottoms, but type `Product` takes 1 to 2"):
        Example("Product", "", [1], [1], [1]).net()


def test_a_loss_needs_no_top_and_starts_the_backward_pass():
    netrun.register_layer("Cubes", loss=True)(lambda layer, x: x * x * x)
    net = Example("Cubes", "", [1, 2], tops=0).net()
    net.forward()
    assert net.backward()["x0"].tolist() == [3, 12]


def test_a_class_carries_state_from_pass_to_pass(backend):
    @netrun.register_layer("RunningSum")
    class RunningSum(netrun.CompiledLayer):
        def forward(self, x):
            total = self.state(x.shape, start=lambda: 10)
            self.update(total, total + x)
            return total + x

    net = Example("RunningSum", "", [2]).net()
    assert [net.forward()["y0"].item() for _ in range(3)] == [12, 14, 16]


def test_a_host_layer_chooses_its_shape_from_the_data():
    @netrun.register_layer("Unique", bottoms=(1, 1))
    class Unique(netrun.HostLayer):
        def reshape(self, bottom, top):
            top[0].reshape(np.unique(bottom[0].data).size)

        def forward(self, bottom, top):
            top[0].data[...] = np.unique(bottom[0].data)

    assert Example("Unique", "", [3, 1, 3]).net().forward()["y0"].tolist() == [1, 3]


def test_registering_a_name_again_replaces_the_type():
    netrun.register_layer("ReLU")(lambda layer, x: -x)
    assert Example("ReLU", "", [3]).net().forward()["y0"] == -3
