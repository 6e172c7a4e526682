"""Recurrent layers that users write. Each must compute what its subnet does as a plain net."""

import re

import numpy as np
import pytest

import netrun
from netrun.layers import registry

from .examples import CONT, EXPOSED, FIVE, SEQUENCES, STATE
from .one_layer import Example
from .unrolled import assert_equals_its_subnet, count_scans


@pytest.fixture(autouse=True)
def _private_registry(monkeypatch):
    monkeypatch.setattr(registry, "_TYPES", registry.layer_types())


class Elman(netrun.RecurrentLayer):
    """h = tanh(W x + U (cont * h_prev)). Each subclass changes one part of that."""

    def recurrent_input_blob_names(self):
        return ["h_0"]

    def recurrent_output_blob_names(self):
        return [f"h_{self.steps}"]

    def recurrent_input_shapes(self):
        return [(1, self.batch_size, self.num_output)] * len(self.recurrent_input_blob_names())

    def output_blob_names(self):
        return ["h"]

    def fill_unrolled_net(self, net):
        self.add_time_slices(net, "cont")
        self.add_time_slices(net, "x")
        for t in range(1, self.steps + 1):
            self.add_step(net, t)
        for name in self.output_blob_names():
            parts = [f"{name}_{t}" for t in range(1, self.steps + 1)]
            self.add_layer(net, "Concat", name, parts, concat_param={"axis": 0})

    def add_step(self, net, t):
        terms = [self.from_input(net, t), self.from_state(net, t)]
        self.activate(net, t, self.add_layer(net, "Eltwise", f"sum_{t}", terms))

    def from_input(self, net, t):
        return self.add_product(net, f"wx_{t}", f"x_{t}", f"wx_{t}", self.num_output, ["W"])

    def from_state(self, net, t, param="U"):
        bottoms = [f"h_{t - 1}", f"cont_{t}"]
        kept = self.add_layer(net, "Scale", f"kept_{t}", bottoms, scale_param={"axis": 0})
        return self.add_product(net, f"uh_{t}", kept, f"uh_{t}", self.num_output, [param])

    def activate(self, net, t, total):
        self.add_layer(net, "TanH", f"h_{t}", [total])


class InPlace(Elman):
    def activate(self, net, t, total):
        super().activate(net, t, self.add_layer(net, "ReLU", f"relu_{t}", [total], [total]))


class Normalized(Elman):
    def activate(self, net, t, total):
        self.add_layer(net, "Softmax", f"h_{t}", [total], softmax_param={"axis": 2})


class TwoOutputs(Elman):
    def output_blob_names(self):
        return ["h", "sum"]


class Forgetful(Elman):
    """No step reads the one before."""

    def from_state(self, net, t):
        bottoms = ["h_0", f"cont_{t}"]
        return self.add_layer(net, "Scale", f"kept_{t}", bottoms, scale_param={"axis": 0})


class Lookup(Elman):
    def from_input(self, net, t):
        settings = {"input_dim": 7, "num_output": self.num_output, "bias_term": False}
        return self.add_layer(
            net, "Embed", f"wx_{t}", [f"x_{t}"], param=[{"name": "W"}], embed_param=settings
        )


class FeedsBackItsChoice(Lookup):
    """The index that a step looks up depends on the state."""

    def from_input(self, net, t):
        best = self.add_layer(net, "ArgMax", f"best_{t}", [f"h_{t - 1}"], argmax_param={"axis": 2})
        best = self.add_layer(net, "Flatten", f"flat_{t}", [best])
        self.add_layer(net, "Eltwise", f"index_{t}", [f"x_{t}", best], [f"x_{t}"])
        return super().from_input(net, t)


class OtherFirstStep(Elman):
    def activate(self, net, t, total):
        self.add_layer(net, "Sigmoid" if t == 1 else "TanH", f"h_{t}", [total])


class OtherLastStep(Elman):
    def activate(self, net, t, total):
        self.add_layer(
            net, "Power", f"h_{t}", [total], power_param={"scale": 0.1 + (t == self.steps)}
        )


class ParamsForEachStep(Elman):
    def from_state(self, net, t):
        return super().from_state(net, t, f"U_{t}")


class UnnamedParams(Elman):
    def from_state(self, net, t):
        return super().from_state(net, t, "")


class Skip(Elman):
    def activate(self, net, t, total):
        terms = [total, f"h_{max(t - 2, 0)}"]
        super().activate(net, t, self.add_layer(net, "Eltwise", f"skip_{t}", terms))


class Backwards(Elman):
    def from_input(self, net, t):
        return super().from_input(net, self.steps + 1 - t)


class Dropping(Elman):
    def activate(self, net, t, total):
        super().activate(net, t, self.add_layer(net, "Dropout", f"dropped_{t}", [total]))


def example(kind, x=SEQUENCES, settings=EXPOSED, **options):
    netrun.register_layer("Own")(kind)
    steps = (x if isinstance(x, tuple) else np.shape(x))[0]
    if settings != EXPOSED:
        return Example("Own", settings, x, CONT[:steps], **options)
    return Example("Own", EXPOSED, x, CONT[:steps], STATE, tops=2 + (kind is TwoOutputs), **options)


INDICES = np.arange(27).reshape(9, 3) % 3

ROLLED = [Elman, InPlace, Normalized, TwoOutputs]
IRREGULAR = [OtherFirstStep, OtherLastStep, ParamsForEachStep, UnnamedParams, Skip, Backwards]


@pytest.mark.parametrize("kind", [*ROLLED, Forgetful, *IRREGULAR])
@pytest.mark.parametrize("steps", [1, 2, 3, 5])
def test_it_computes_its_subnet(kind, steps):
    assert_equals_its_subnet(example(kind, (steps, 3, 4)))


@pytest.mark.parametrize("kind", [Lookup, FeedsBackItsChoice])
def test_a_step_can_look_up(kind):
    assert_equals_its_subnet(example(kind, INDICES))


@pytest.mark.parametrize("kind", [*ROLLED, Forgetful, Lookup, FeedsBackItsChoice, Skip, Dropping])
def test_the_compiled_back_end_agrees_with_the_array_one(kind, monkeypatch):
    own = example(kind, INDICES[:4] if issubclass(kind, Lookup) else (4, 3, 4))
    expected = own.run()
    monkeypatch.setenv("NETRUN_BACKEND", "compiled")
    for name, array in own.run().items():
        np.testing.assert_allclose(array, expected[name], rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("kind", ROLLED)
def test_steps_that_are_alike_become_one_scan(kind):
    assert count_scans(example(kind).net()) == 1


@pytest.mark.parametrize(
    ("kind", "count"), [(Elman, 2), (ParamsForEachStep, 10), (UnnamedParams, 10)]
)
def test_only_params_of_the_same_name_are_shared(kind, count):
    assert len(example(kind).net().params["layer"]) == count


def test_dropout_draws_anew_in_each_step_and_each_pass():
    net = example(Dropping).net()
    masks = [step != 0 for _ in range(2) for step in net.forward()["y0"].copy()]
    assert len({mask.tobytes() for mask in masks}) == 18
    assert np.mean(masks) == pytest.approx(0.5, abs=0.1)


def test_the_subnet_has_the_layers_phase():
    assert_equals_its_subnet(example(Dropping, phase=netrun.TEST))


@pytest.mark.parametrize("kind", [Lookup, FeedsBackItsChoice])
def test_an_index_out_of_range_inside_a_step_stops_the_pass(kind, backend):
    net = example(kind, INDICES).net()
    net.blobs["x0"].data[6, 1] = 10
    with pytest.raises(netrun.NetrunError, match=r"got the index 1\d, but can look up only 0 to 6"):
        net.forward()


def variant(**methods):
    return type("Variant", (Elman,), methods)


def ending_in(type, *bottoms, **settings):
    def activate(self, net, t, total):
        self.add_layer(net, type, f"h_{t}", bottoms or [total], **settings)

    return variant(activate=activate)


def with_input(self, net):
    self.add_layer(net, "Input", "extra", [])


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (ending_in("TanH", "sun_1"), "`layer_h_1` reads the unknown blob `sun_1`"),
        (ending_in("Tanh"), "did you mean `TanH`"),
        (ending_in("Eltwise"), "has 1 bottom, but type `Eltwise` takes at least 2"),
        (ending_in("Eltwise", "x_1", "h_0"), "`layer_h_1` needs bottoms of one shape"),
        (ending_in("Filter", "x_1", "x_1"), "a `Filter` layer, which cannot be compiled"),
        (variant(from_state=lambda s, net, t: Elman.from_state(s, net, t, "W")), "the param `W`"),
        (variant(recurrent_output_blob_names=lambda _: ["h_T"]), "the unknown blob `h_T`"),
        (variant(fill_unrolled_net=with_input), "the input `extra`, which is not a state"),
    ],
)
def test_a_mistake_in_the_subnet_is_named(kind, words):
    with pytest.raises(netrun.NetrunError, match=re.escape(words)):
        example(kind, settings=FIVE).net()


@pytest.mark.parametrize(
    "kind",
    [
        variant(recurrent_output_blob_names=lambda _: ["h"]),
        variant(recurrent_output_blob_names=lambda _: []),
        variant(recurrent_input_shapes=lambda _: []),
    ],
)
def test_hooks_that_disagree_about_the_states_are_an_error(kind):
    with pytest.raises(netrun.NetrunError, match="state"):
        example(kind, settings=FIVE).net()


@pytest.mark.parametrize("steps", [3, 12])
def test_params_for_each_step_fix_the_number_of_steps(steps):
    net = example(ParamsForEachStep, settings=FIVE).net()
    net.blobs["x0"].reshape(steps, 3, 4)
    net.blobs["x1"].reshape(steps, 3)
    with pytest.raises(netrun.NetrunError, match=f"has 10 params, but needs {steps + 1} for"):
        net.forward()
    assert len(net.params["layer"]) == 10


def test_statistics_that_all_steps_share_are_updated_by_each():
    names = [{"name": name} for name in ("mean", "variance", "weight")]
    net = example(ending_in("BatchNorm", param=names), settings=FIVE).net()
    net.params["layer"][-1].data[...] = 0
    net.forward()
    assert net.params["layer"][-1].data[0] == pytest.approx(sum(0.999**t for t in range(9)))


def test_an_inner_layer_can_stop_the_gradient():
    net = example(ending_in("TanH", propagate_down=[False]), settings=FIVE).net()
    top = net.forward()["y0"]
    assert top.any()
    assert not net.backward(y0=np.ones_like(top))["x0"].any()
