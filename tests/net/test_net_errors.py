"""In each text, `@` marks where the error must point."""

import numpy as np
import pytest

import netrun

HEAD = 'layer { name: "in" type: "Input" top: "x" input_param { shape { dim: 2 dim: 3 } } }\n'
PRODUCT = 'type: "InnerProduct" inner_product_param { num_output: 3 }'
OWNER = f'layer {{ name: "a" {PRODUCT} bottom: "x" top: "a" param {{ name: "w" lr_mult: 1 }} }}\n'

MISTAKES = {
    "layer `y` has no `type`": '@layer { name: "y" }',
    "unknown type `Relu`.*did you mean `ReLU`": 'layer { name: "y" type: @"Relu" }',
    "reads unknown blob `xx`.*did you mean `x`": (
        'layer { name: "y" type: "ReLU" top: "y"\n  bottom: @"xx" }'
    ),
    "reads unknown blob `z`.*layer `z` makes it later": (
        'layer { name: "y" type: "ReLU" bottom: @"z" top: "y" }\n'
        'layer { name: "z" type: "ReLU" bottom: "x" top: "z" }'
    ),
    "reads unknown blob `z`.*leave it out of this TRAIN net": (
        'layer { name: "z" type: "ReLU" bottom: "x" top: "z" include { phase: TEST } }\n'
        'layer { name: "y" type: "ReLU" bottom: @"z" top: "y" }'
    ),
    "makes a second blob named `x`.*already a top of layer `in`": (
        OWNER + 'layer { name: "y" type: "ReLU" bottom: "a" top: @"x" }'
    ),
    "has both `include` and `exclude`": (
        'layer { name: "y" type: "ReLU" include { phase: TEST } @exclude { stage: "a" } }'
    ),
    "has 2 bottoms, but type `ReLU` takes 1": (
        'layer { name: "y" type: "ReLU" bottom: "x" bottom: @"x" top: "y" }'
    ),
    "has 0 tops, but type `ReLU` takes 1": 'layer { name: "y" type: @"ReLU" bottom: "x" }',
    "has 0 tops, but type `Split` takes at least 1": (
        'layer { name: "y" type: @"Split" bottom: "x" }'
    ),
    "`loss_weight` once for each top": (
        'layer { name: "y" type: "ReLU" bottom: "x" top: "y" loss_weight: @1 loss_weight: 1 }'
    ),
    "`propagate_down` once for each bottom": (
        'layer { name: "y" type: "EuclideanLoss" bottom: "x" bottom: "x" propagate_down: @true }'
    ),
    "has 3 `param` entries, but only 2 params": (
        f'layer {{ name: "y" {PRODUCT} bottom: "x" top: "y" param {{}} param {{}} @param {{}} }}'
    ),
    "has 1 `blobs` entries, but only 0 params": (
        'layer { name: "y" type: "ReLU" bottom: "x" top: "y" @blobs { data: 1 } }'
    ),
    "needs weights of shape 3x3": (
        f'layer {{ {PRODUCT} bottom: "x" top: "y" @blobs {{ shape {{dim: 1}} data: 1 }} }}'
    ),
    "shares `w` with layer `a`, but their shapes differ.*4x3 here, 3x3 there": (
        OWNER + 'layer { name: "y" type: "InnerProduct" inner_product_param { num_output: 4 }\n'
        '  bottom: "a" top: "y" param { name: @"w" } }'
    ),
    "shares `w` with layer `a`, but gives it another `lr_mult`": (
        OWNER + f'layer {{ {PRODUCT} bottom: "a" top: "y" param {{ name: "w" lr_mult: @2 }} }}'
    ),
    "cannot work in place, because it changes the shape from 2x3 to 2x4": (
        'layer { type: "InnerProduct" bottom: "x" top: @"x" inner_product_param { num_output: 4 } }'
    ),
    "2 shapes for 1 tops": 'layer { type: "Input" top: "y" @input_param { shape {} shape {} } }',
    "has a negative size": 'layer { type: "Input" top: "y" input_param { @shape { dim: -1 } } }',
    "more than 2,147,483,647 elements": (
        'layer { type: "Input" top: "y" input_param { @shape { dim: 65536 dim: 65536 } } }'
    ),
    "the net's inputs have no shapes": 'input: @"y"',
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_in_the_prototxt_is_pointed_at(make_net, message):
    before, after = (HEAD + MISTAKES[message]).split("@")
    lines = before.split("\n")
    with pytest.raises(netrun.NetrunError, match=f"(?s){message}") as caught:
        make_net(before + after)
    assert f"net.prototxt:{len(lines)}:{len(lines[-1]) + 1}\n" in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('name: "empty"', "the net has no layers\n"),
        (
            'layer { type: "Input" top: "x" include { phase: TEST } }',
            "no layers in the TRAIN phase",
        ),
    ],
)
def test_an_empty_net_is_refused(make_net, text, message):
    with pytest.raises(netrun.NetrunError, match=message):
        make_net(text)


def wider_input(net):
    net.blobs["x"].reshape(2, 4)
    net.forward()


def backward_after_a_reshape(net):
    net.forward()
    net.blobs["x"].reshape(5, 3)
    net.backward()


BAD_CALLS = {
    "no layer `aa`.*did you mean `a`": lambda net: net.forward(start="aa"),
    "no layer `x`": lambda net: net.backward(end="x"),
    "no blob `xx`.*did you mean `x`": lambda net: net.forward(blobs=["xx"]),
    r"arrays for \['y'\], but the net's inputs are \['x'\]": lambda net: net.forward(y=1),
    r"the net's outputs are \['a'\]": lambda net: net.backward(x=np.ones((2, 3))),
    "`x` is 1x3, but the blob is 2x3.*reshape": lambda net: net.forward(x=np.ones((1, 3))),
    "`x` is 2x2, but the blob is 2x3": lambda net: net.forward(x=np.ones((2, 2))),
    "no layers 0 to 2, only 0 to 1": lambda net: net._forward(0, 2),
    "no layers -1 to 1": lambda net: net._backward(1, -1),
    "got no rows": lambda net: net.forward_all(x=np.ones((0, 3))),
    "`x` has 2, `a` has 3": lambda net: net.forward_backward_all(x=np.eye(2, 3), a=np.eye(3)),
    "needs a net with a MemoryData layer": lambda net: net.set_input_arrays([1], [1]),
    "3 is not a function": lambda net: net.before_forward(3),
    "has a negative size": lambda net: net.blobs["x"].reshape(-1, 3),
    r"replaced by a `ndarray`.*data\[...\]": lambda net: net.params["a"].__setitem__(0, np.eye(3)),
    "needs weights of shape 3x4 for its present input, but has 3x3": wider_input,
    "cannot run backward after a reshape": backward_after_a_reshape,
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_is_explained_and_the_net_lives_on(make_net, message):
    net = make_net("force_backward: true " + HEAD + OWNER)
    net.params["a"][1].data[...] = [1, 2, 3]
    with pytest.raises(netrun.NetrunError, match=f"(?s){message}"):
        BAD_CALLS[message](net)
    net.blobs["x"].reshape(2, 3)
    assert net.forward()["a"].tolist() == [[1, 2, 3]] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((2,), "2 is not a phase"),
        ((None,), "None is not a phase"),
        (("weights.caffemodel",), "needs a phase"),
        (("missing.caffemodel", netrun.TEST), "cannot read `missing.caffemodel`"),
    ],
)
def test_bad_arguments_of_net(tmp_path, arguments, message):
    (tmp_path / "net.prototxt").write_text(HEAD)
    with pytest.raises(netrun.NetrunError, match=message):
        netrun.Net(tmp_path / "net.prototxt", *arguments)
