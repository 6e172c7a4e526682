"""Layer types that users add."""

import doctest
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from google.protobuf import text_format

import netrun
from netrun.formats import registered
from netrun.formats.prototxt import parse_prototxt
from netrun.layers import registry
from netrun.proto.caffe_pb2 import FillerParameter, NetParameter, NetState, SolverParameter
from netrun.pycaffe import net_spec

from .one_layer import Example

GUIDE = Path(__file__).parents[2] / "docs" / "writing-layers.md"


@pytest.fixture(autouse=True)
def _private_registry(monkeypatch):
    monkeypatch.setattr(registry, "_TYPES", registry.layer_types())
    monkeypatch.setattr(registered, "BLOCKS", {})


def test_the_guides_example(tmp_path, monkeypatch, backend):
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL))
    monkeypatch.chdir(tmp_path)
    Path("net.prototxt").write_text(blocks["protobuf"])
    scope = {"__name__": __name__}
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


@dataclass
class Window:
    size: int = 3


@dataclass
class WarpParameter:
    gain: float
    sizes: list[int]
    label: str = "none"
    wrap: bool = True
    mode: Literal["NEAR", "FAR"] = "NEAR"
    edge: Literal["FAR", "NEAR"] = "FAR"
    windows: tuple[Window, ...] = ()
    limit: float | None = None
    filler: FillerParameter = field(default_factory=lambda: FillerParameter(value=1))


@pytest.fixture
def _warp():
    @netrun.register_layer("Warp", param=("warp_param", WarpParameter))
    def warp(layer, x):
        return x * layer.param.gain * layer.weights((), layer.param.filler)


@pytest.mark.usefixtures("_warp")
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gain: 0.1", WarpParameter(0.1, [])),
        (
            """gain: 2 sizes: [1, -2] sizes: 3 label: "é \\"}" wrap: false mode: FAR edge: NEAR
            windows { } windows { size: 5 } limit: 0 filler { value: 3 }""",
            WarpParameter(
                *(2, [1, -2, 3], 'é "}', False, "FAR", "NEAR"),
                *((Window(3), Window(5)), 0, FillerParameter(value=3)),
            ),
        ),
    ],
)
def test_a_block_arrives_as_its_dataclass(text, expected):
    net = Example("Warp", f"warp_param {{ {text} }}", [10]).net(random_params=False)
    assert net.layer_dict["layer"].param == expected
    assert net.forward()["y0"] == pytest.approx(10 * expected.gain * expected.filler.value)


@pytest.mark.usefixtures("_warp")
@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("warp_param { gian: 1 }", "(?s)unknown field `gian` in `warp_param`.*did you mean `gain`"),
        ("warp_param { gain: x }", "`gain` takes a number"),
        ("warp_param { gain: 1 mode: MID }", "the choices are NEAR, FAR"),
        ("warp_param { }", "the required field `gain` is missing"),
        ("", "layer `layer` needs `gain` in its `warp_param`"),
        ("wrap_param { }", "unknown field `wrap_param`"),
    ],
)
def test_a_block_is_checked_like_a_built_in_one(text, complaint):
    with pytest.raises(netrun.NetrunError, match=complaint) as caught:
        Example("Warp", text, [1]).net()
    assert "--> net.prototxt:" in str(caught.value)


@pytest.mark.usefixtures("_warp")
def test_a_block_survives_being_written_and_is_never_dropped():
    text = Example("Warp", "warp_param { gain: 4 }", [1]).prototxt([(1,)])
    solver, _ = parse_prototxt(f"net_param {{ {text} }}", SolverParameter)
    spec, _ = parse_prototxt(text_format.MessageToString(solver.net_param), NetParameter)
    assert netrun.Net.from_message(spec, NetState()).forward(x0=[2])["y0"] == 8
    del registered.BLOCKS["warp_param"]
    netrun.register_layer("Warp")(lambda layer, x: x)
    with pytest.raises(netrun.NetrunError, match="unknown block `warp_param`"):
        netrun.Net.from_message(spec, NetState())


@dataclass
class Unwritable:
    table: dict


@pytest.mark.parametrize(
    ("param", "complaint"),
    [
        (("warp", Window), "must end in `_param`"),
        (("relu_param", Window), "has a `relu_param` already"),
        (("warp_param", dict), "must be declared as a dataclass"),
        (("warp_param", Unwritable), "cannot hold `Unwritable.table`"),
    ],
)
def test_a_faulty_declaration(param, complaint):
    with pytest.raises(netrun.NetrunError, match=complaint):
        netrun.register_layer("Warp", param=param)
    assert not registered.BLOCKS


@pytest.mark.usefixtures("_warp")
@pytest.mark.parametrize("in_block", [False, True])
def test_a_net_spec_sets_a_registered_block(in_block, tmp_path):
    settings = {"gain": 2, "sizes": [1, 2], "mode": "FAR", "windows": [{"size": 5}]}
    x = net_spec.layers.Input(shape={"dim": [1]})
    y = net_spec.layers.Warp(x, name="warp", **{"warp_param": settings} if in_block else settings)
    (tmp_path / "net.prototxt").write_text(str(y.to_proto()))
    param = netrun.Net(str(tmp_path / "net.prototxt"), netrun.TEST).layer_dict["warp"].param
    assert param == WarpParameter(2, [1, 2], mode="FAR", windows=(Window(5),))
