"""LSTM, RNN and GRU over several passes, and the subnets that they unroll into."""

import numpy as np
import pytest

import netrun

from . import references as ref
from .examples import CONT, EXPOSED, FIVE, SEQUENCES, STATE, STATIC
from .one_layer import Example
from .unrolled import assert_equals_its_subnet, count_scans, graph_size

CELLS = {"LSTM": ref.lstm, "RNN": ref.rnn, "GRU": ref.gru}
each_kind = pytest.mark.parametrize("kind", CELLS)


def forward(net, x, cont):
    net.blobs["x0"].reshape(*x.shape)
    net.blobs["x1"].reshape(*cont.shape)
    return net.forward(x0=x, x1=cont)["y0"].copy()


def expected(net, kind, x, cont):
    return ref.recurrent(CELLS[kind], x, cont, *(blob.data for blob in net.params["layer"]))


@each_kind
def test_state_is_carried_between_passes_of_any_length(kind, backend):
    net = Example(kind, FIVE, SEQUENCES, CONT).net()
    x = net.blobs["x0"].data.copy()
    cuts = [3, 4, 6]
    pieces = zip(np.split(x, cuts), np.split(CONT, cuts), strict=True)
    outputs = np.concatenate([forward(net, *piece) for piece in pieces])
    np.testing.assert_allclose(outputs, expected(net, kind, x, CONT), atol=1e-5)


@each_kind
def test_another_number_of_streams_starts_from_zero(kind):
    net, random = Example(kind, FIVE, SEQUENCES, CONT).net(), np.random.default_rng(0)
    for steps, streams in [(9, 3), (4, 2), (9, 3), (4, 2), (2, 17), (1, 1)]:
        x, cont = random.standard_normal((steps, streams, 4)), np.ones((steps, streams))
        np.testing.assert_allclose(forward(net, x, cont), expected(net, kind, x, cont), atol=1e-5)


def test_exposed_states_are_not_carried():
    net = Example("GRU", EXPOSED, SEQUENCES, np.ones((9, 3)), STATE).net()
    first = net.forward()["y0"].copy()
    np.testing.assert_array_equal(net.forward()["y0"], first)


def test_backward_starts_from_the_state_that_forward_started_from(backend):
    cont = np.ones((9, 3))
    exposed = Example("LSTM", EXPOSED, SEQUENCES, cont, STATE, STATE, tops=3).net()
    example = Example("LSTM", FIVE, SEQUENCES, cont)
    carrying = example.net()
    carrying.share_with(exposed)
    exposed.blobs["x2"].data[...] = exposed.blobs["x3"].data[...] = 0
    tops = exposed.forward()
    exposed.blobs["x2"].data[...], exposed.blobs["x3"].data[...] = tops["y1"], tops["y2"]
    carrying.forward()
    for net in (exposed, carrying):
        net.forward()
        net.blobs["y0"].diff[...] = 1
        net.backward()
    for ours, theirs in zip(
        *([net.blobs["x0"], *net.params["layer"]] for net in (carrying, exposed)), strict=True
    ):
        np.testing.assert_allclose(ours.diff, theirs.diff, rtol=1e-4, atol=1e-5)


def test_an_encoder_learns_through_the_states_that_it_hands_on(make_net, backend):
    settings = 'num_output: 3 expose_hidden: true weight_filler { type: "gaussian" std: 0.7 }'
    net = make_net(
        f"""
        layer {{ name: "encoder" type: "LSTM" bottom: ["x", "cont", "h", "c"]
                 top: ["unused", "h1", "c1"] recurrent_param {{ {settings} }} }}
        layer {{ name: "decoder" type: "LSTM" bottom: ["x", "cont", "h1", "c1"] top: "y"
                 recurrent_param {{ {settings} }} }}
        layer {{ name: "loss" type: "Reduction" bottom: "y" top: "loss" loss_weight: 1 }}
        """,
        x=(4, 2, 2),
        cont=(4, 2),
        h=(1, 2, 3),
        c=(1, 2, 3),
    )
    random, cont, zero = np.random.default_rng(0), np.ones((4, 2)), np.zeros((1, 2, 3))
    x = random.standard_normal((4, 2, 2))
    net.forward(x=x, cont=cont, h=zero, c=zero)
    net.backward()

    def loss(change):
        encoder = [b.data + d for b, d in zip(net.params["encoder"], change, strict=True)]
        _, *states = ref.recurrent(ref.lstm, x, cont, zero, zero, *encoder, exposed=2)
        decoder = [blob.data for blob in net.params["decoder"]]
        return ref.recurrent(ref.lstm, x, cont, *states, *decoder, exposed=2)[0].sum()

    step = [1e-6 * random.standard_normal(blob.shape) for blob in net.params["encoder"]]
    rise = sum((b.diff * d).sum() for b, d in zip(net.params["encoder"], step, strict=True))
    assert rise == pytest.approx((loss(step) - loss([-d for d in step])) / 2, rel=1e-4)


@pytest.mark.parametrize(
    ("example", "cont"),
    [
        *((Example(kind, FIVE, SEQUENCES, (9, 3)), "x1") for kind in CELLS),
        (Example("LSTMUnit", "", STATE, (1, 3, 20), (1, 3), tops=2), "x2"),
    ],
    ids=str,
)
def test_cont_gets_no_gradient_even_when_forced(example, cont):
    results = example.run()
    assert results["x0.diff"].any()
    assert not results[f"{cont}.diff"].any()


@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        ("LSTM", [(20, 4), (20,), (20, 6), (20, 5)]),
        ("RNN", [(5, 4), (5,), (5, 6), (5, 5), (5, 5), (5,)]),
        ("GRU", [(15, 4), (15,), (15, 6), (15, 5)]),
    ],
)
def test_params_come_in_caffes_order_and_from_the_fillers(kind, shapes):
    settings = (
        "recurrent_param { num_output: 5 weight_filler { value: 2 } bias_filler { value: 1 } }"
    )
    net = Example(kind, settings, SEQUENCES, CONT, (3, 6)).net(random_params=False)
    assert [blob.shape for blob in net.params["layer"]] == shapes
    assert all((blob.data == len(blob.shape)).all() for blob in net.params["layer"])


def test_the_lstms_subnet_is_caffes():
    subnet = Example("LSTM", FIVE, (2, 3, 4), CONT[:2]).net().layer_dict["layer"].unrolled_net
    assert [(x.name, x.type, " ".join(x.bottom), " ".join(x.top)) for x in subnet.layer[3:7]] == [
        ("layer_W_xc_x_slice", "Slice", "W_xc_x", "W_xc_x_1 W_xc_x_2"),
        ("layer_h_conted_0", "Scale", "h_0 cont_1", "h_conted_0"),
        ("layer_transform_1", "InnerProduct", "h_conted_0", "W_hc_h_0"),
        ("layer_gate_input_1", "Eltwise", "W_hc_h_0 W_xc_x_1", "gate_input_1"),
    ]


@each_kind
@pytest.mark.parametrize("steps", [1, 2, 5])
def test_the_printed_subnet_is_a_net_that_gives_the_same_numbers(kind, steps):
    states = [STATE] * (1 + (kind == "LSTM"))
    bottoms = [(steps, 3, 4), CONT[:steps], STATIC, *states]
    assert_equals_its_subnet(Example(kind, EXPOSED, *bottoms, tops=1 + len(states)))


@each_kind
@pytest.mark.parametrize("static", [[], [STATIC]], ids=["plain", "static"])
def test_the_steps_become_one_scan_whatever_their_number(kind, static):
    nets = [Example(kind, FIVE, (steps, 3, 4), (steps, 3), *static).net() for steps in (3, 200)]
    assert [count_scans(net) for net in nets] == [1, 1]
    assert graph_size(nets[0]) == graph_size(nets[1])


def test_saved_weights_fit_another_length_and_leave_the_state_behind(tmp_path):
    trained = Example("LSTM", FIVE, SEQUENCES, CONT).net()
    trained.forward()
    trained.save(tmp_path / "weights")
    net = Example("LSTM", FIVE, (2, 3, 4), (2, 3), phase=netrun.TEST).net(random_params=False)
    net.copy_from(tmp_path / "weights")
    x, cont = np.ones((2, 3, 4)), np.ones((2, 3))
    np.testing.assert_allclose(forward(net, x, cont), expected(trained, "LSTM", x, cont), atol=1e-5)


def test_a_reshape_cannot_change_the_features():
    net = Example("LSTM", FIVE, SEQUENCES, CONT).net()
    with pytest.raises(netrun.NetrunError, match=r"`layer` needs weights of shape 20x7 .* 20x4"):
        forward(net, np.ones((9, 3, 7)), CONT)


def test_debug_info_says_once_that_it_logs_nothing(caplog):
    settings = "recurrent_param { num_output: 5 debug_info: true }"
    net = Example("LSTM", settings, SEQUENCES, CONT).net()
    forward(net, np.zeros((2, 3, 4)), CONT[:2])
    assert caplog.text.count("`debug_info` logs nothing") == 1
