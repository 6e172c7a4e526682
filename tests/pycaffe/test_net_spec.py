import copy

import numpy as np
import pytest
from google.protobuf import text_format

import netrun
from netrun import layers as L
from netrun import params as P
from netrun.proto import caffe_pb2


def wires(net):
    return [f"{x.name}: {' '.join(x.bottom)} > {' '.join(x.top)}" for x in net.layer]


def test_attributes_name_layers_and_tops():
    n = netrun.NetSpec()
    n.data, n["label"] = L.Input(ntop=2)
    n.relu = L.ReLU(L.Convolution(n.data), in_place=True)
    n.pool = L.Pooling(n["relu"], name="other")
    n.quiet = L.Silence(n.label, n.pool, ntop=0)
    assert wires(n.to_proto()) == [
        "data:  > data label",
        "Convolution1: data > Convolution1",
        "relu: Convolution1 > Convolution1",
        "other: Convolution1 > pool",
        "quiet: label pool > ",
    ]
    assert list(copy.copy(n).tops) == ["data", "label", "relu", "pool", "quiet"]
    assert "pool" in n
    assert not hasattr(n, "missing")


def test_unnamed_layers_are_counted_by_type_from_the_bottom():
    a, b = L.Input(ntop=2)
    total = L.Eltwise(L.ReLU(b), L.ReLU(L.ReLU(a), in_place=True))
    assert netrun.to_proto(total, a) == total.to_proto()
    assert wires(total.to_proto()) == [
        "Input1:  > Input1 Input2",
        "ReLU1: Input2 > ReLU1",
        "ReLU2: Input1 > ReLU2",
        "ReLU3: ReLU2 > ReLU2",
        "Eltwise1: ReLU1 ReLU2 > Eltwise1",
    ]


def test_a_net_may_be_deeper_than_the_recursion_limit():
    top = L.Input()
    for _ in range(1500):
        top = L.Eltwise(top, top)
    assert top.to_proto().layer[-1].name == "Eltwise1500"


@pytest.mark.parametrize(
    ("top", "text"),
    [
        (L.Convolution(kernel_size=3), "convolution_param { kernel_size: 3 }"),
        (L.Convolution(pad=(1, np.int64(2))), "convolution_param { pad: [1, 2] }"),
        (L.Convolution(pad=[], bias_term=0), "convolution_param { bias_term: false }"),
        (L.Pooling(pool=P.Pooling.AVE, pad=True), "pooling_param { pool: AVE pad: 1 }"),
        (L.LRN(alpha=np.float32(0.5)), "lrn_param { alpha: 0.5 }"),
        (L.HDF5Data(source="a"), 'hdf5_data_param { source: "a" }'),
        (L.Deconvolution(convolution_param={"group": 2}), "convolution_param { group: 2 }"),
        (L.Input(shape={"dim": np.array([1, 2])}), "input_param { shape { dim: [1, 2] } }"),
        (L.Scale(filler={"value": 2}), "scale_param { filler { value: 2 } }"),
        (L.Scale(param=[{"lr_mult": 0}, {}]), "param { lr_mult: 0 } param {}"),
        (L.Data(include={"phase": netrun.TEST}), "include { phase: TEST }"),
        (L.Data(include=caffe_pb2.NetStateRule(stage=["a"])), 'include { stage: "a" }'),
        (L.Data(transform_param={"mean_value": 1}), "transform_param { mean_value: 1 }"),
        (L.NotRegistered(loss_weight=2), "loss_weight: 2"),
        (L.Python(module="m", layer="C"), 'python_param { module: "m" layer: "C" }'),
    ],
)
def test_keywords_become_settings(top, text):
    (layer,) = top.to_proto().layer
    expected = caffe_pb2.LayerParameter(name=layer.name, type=top.fn.type_name, top=[layer.name])
    assert layer == text_format.Merge(text, expected)


def test_the_text_of_a_net_is_a_prototxt(make_net):
    n = netrun.NetSpec()
    n.x = L.Input(shape={"dim": [1, 1, 2, 2]})
    n.y = L.Pooling(n.x, kernel_size=2, pool=P.Pooling.AVE)
    assert make_net(str(n.to_proto())).forward(x=[[[[1, 2], [3, 6]]]])["y"].item() == 3


def with_a_pair_under_one_name():
    n = netrun.NetSpec()
    n.data = L.Data(ntop=2)
    return n.to_proto()


MISTAKES = {
    "`Convolution1`, type `Convolution` has no setting `kernel`.*did you mean `kernel_": (
        lambda: L.Convolution(kernel=3).to_proto()
    ),
    r"no setting `num_output`.*convolution_param=dict": (
        lambda: L.Deconvolution(num_output=3).to_proto()
    ),
    "FillerParameter has no field `sdt`": lambda: L.Scale(filler={"sdt": 1}).to_proto(),
    "cannot take `pad=1.5`": lambda: L.Convolution(pad=1.5).to_proto(),
    "cannot take `filler='xavier'`": lambda: L.Scale(filler="xavier").to_proto(),
    "`data` of the NetSpec is a tuple": with_a_pair_under_one_name,
    "no `PolingParameter`.*did you mean `Pooling`": lambda: P.Poling.MAX,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_explained(message):
    with pytest.raises(netrun.NetrunError, match=f"(?s){message}"):
        MISTAKES[message]()


def test_a_bottom_must_be_a_top():
    with pytest.raises(TypeError, match="ReLU input 0 is not a Top"):
        L.ReLU(L.Data(ntop=2))
