"""Prototxts with names that only a fork of Caffe knows."""

import pytest

import netrun
from netrun.formats import unknown
from netrun.formats.prototxt import parse_prototxt
from netrun.proto.caffe_pb2 import NetParameter, SolverParameter

SSD, RFCN = "SSD (weiliu89/caffe)", "R-FCN (daijifeng001/caffe-rfcn)"


def refusal(action, *arguments):
    with pytest.raises(netrun.NetrunError) as caught:
        action(*arguments)
    rows = [row.strip() for row in str(caught.value).splitlines()]
    return caught.value, [row for row in rows if row.startswith(("line ", "and "))]


def test_one_error_lists_every_unknown_type_field_and_value():
    text = """layer { type: "AnnotatedData" transform_param { resize_param { prob: 1 } } }
        layer { type: "Relu" botom: "x" }
        layer { type: "SoftmaxWithLoss" loss_param { normalization: PRE_FIXED } }
        layer { type: "Quux" my_own_param { } }
        layer { type: "Quux" }"""
    error, rows = refusal(parse_prototxt, text, NetParameter, "net")
    assert error.message == "`net` has 3 unknown layer types, 3 unknown fields and 1 unknown value"
    assert rows == [
        f"line 1: layer type `AnnotatedData`: probably from {SSD}",
        f"line 1: field `resize_param` in `transform_param`: probably from {SSD}",
        "line 2: layer type `Relu`: did you mean `ReLU`?",
        "line 2: field `botom` in `layer`: did you mean `bottom`?",
        f"line 3: value `PRE_FIXED` of `normalization`: probably from {RFCN}",
        "line 4: layer type `Quux` (2 times)",
        "line 4: field `my_own_param` in `layer`",
    ]


def test_types_without_blocks_are_listed_too_unless_their_phase_is_another(make_net):
    text = """layer { type: "MultiBoxLoss" }
        layer { type: "DetectionEvaluate" include { phase: TEST } }
        layer { type: "BoxAnnotatorOHEM" }"""
    assert refusal(make_net, text)[1] == [
        f"line 1: layer type `MultiBoxLoss`: probably from {SSD}",
        f"line 3: layer type `BoxAnnotatorOHEM`: probably from {RFCN}",
    ]


def test_a_single_unknown_type_names_its_fork(make_net):
    assert refusal(make_net, 'layer { type: "MultiBoxLoss" }')[0].help == f"probably from {SSD}"


def test_the_list_has_a_limit(monkeypatch):
    monkeypatch.setattr(unknown, "MAX_LISTED", 2)
    rows = refusal(parse_prototxt, "qa: 1 qb: 1 qc: 1 qd: 1 qe: 1", NetParameter)[1]
    assert (len(rows), rows[-1]) == (3, "and 3 more")


FLOW = "layer { transform_param { flow: false } }"


@pytest.mark.parametrize(
    ("text", "kind", "noted"),
    [
        ('eval_type: "detection" ap_version: "11point"', SolverParameter, "eval_type ap_version"),
        ("solver { store_blobs_in_old_format: true }", NetParameter, "store_blobs_in_old_format"),
        (FLOW * 2, NetParameter, "flow"),
        (f"test_net_param {{ {FLOW} }}", SolverParameter, "flow"),
        ("layer { detection_output_param { visualize: true } }", NetParameter, "visualize"),
        ("layer { detection_output_param { visualize: false } }", NetParameter, ""),
    ],
)
def test_harmless_fields_get_a_notice_each(text, kind, noted, caplog):
    parse_prototxt(f"\n{text}", kind, "file")
    starts = [message.partition(",")[0] for message in caplog.messages]
    assert starts == [f"file:2: ignoring `{name}`" for name in noted.split()]


def test_optical_flow_is_refused(make_net):
    text = 'layer { name: "x" type: "Input" top: "x" transform_param { flow: true } }'
    assert refusal(make_net, text)[0].message == "layer `x` has `flow: true`, which netrun lacks"
