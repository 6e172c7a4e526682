import pytest

from netrun.errors import NetrunError
from netrun.formats.legacy import upgrade_net, upgrade_solver
from netrun.formats.prototxt import parse_prototxt
from netrun.layers import layer_type_list
from netrun.proto.caffe_pb2 import NetParameter, SolverParameter, V1LayerParameter


def net(text):
    return parse_prototxt(text, NetParameter)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param(
            'layers { type: INNER_PRODUCT param: "w" blobs_lr: [1, 2] weight_decay: 0 '
            "blob_share_mode: PERMISSIVE include { phase: TEST } }",
            'layer { type: "InnerProduct" include { phase: TEST } param { name: "w" lr_mult: 1 '
            "decay_mult: 0 share_mode: PERMISSIVE } param { lr_mult: 2 } }",
            id="v1-params",
        ),
        pytest.param(
            'layers { type: DATA data_param { source: "db" scale: 2 } '
            "transform_param { scale: 3 mirror: true } }",
            'layer { type: "Data" data_param { source: "db" } '
            "transform_param { scale: 2 mirror: true } }",
            id="v1-transforms-move",
        ),
        pytest.param(
            'layers { layer { type: "images" batchsize: 2 cropsize: 3 shuffle_images: true } }',
            'layer { type: "ImageData" image_data_param { batch_size: 2 shuffle: true } '
            "transform_param { crop_size: 3 } }",
            id="v0-spellings",
        ),
        pytest.param(
            'layers { layer { type: "padding" pad: 2 } bottom: "x" top: "p" } layers { bottom: "p" '
            'layer { name: "c" type: "conv" kernelsize: 3 pad: 1 blobs_lr: 0 } }',
            'layer { name: "c" type: "Convolution" bottom: "x" param { lr_mult: 0 } '
            "convolution_param { kernel_size: 3 pad: 2 } }",
            id="v0-padding-folds",
        ),
        pytest.param(
            'layers { layer { type: "pool" pool: AVE stride: 2 num_output: 3 } }',
            'layer { type: "Pooling" pooling_param { pool: AVE stride: 2 } }',
            id="v0-foreign-setting-is-dropped",
        ),
        pytest.param(
            'name: "n" input: "x" input_dim: [1, 2, 3, 4] layer { name: "a" }',
            'name: "n" layer { name: "input" type: "Input" top: "x" '
            'input_param { shape { dim: [1, 2, 3, 4] } } } layer { name: "a" }',
            id="input",
        ),
        pytest.param('input: "x" layer { }', "layer { }", id="input-of-an-old-weight-file"),
    ],
)
def test_upgrades(old, new):
    original, place = net(old)
    assert upgrade_net(original, place)[0] == net(new)[0]
    assert original == net(old)[0]


def test_every_v1_type_becomes_a_registered_one():
    names = [name for name, number in V1LayerParameter.LayerType.items() if number]
    upgraded, _ = upgrade_net(*net(" ".join(f"layers {{ type: {name} }}" for name in names)))
    assert {layer.type for layer in upgraded.layer} <= set(layer_type_list())


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ('layers { type: RELU top: "y"\nbottom: "z" }', 2, "unknown blob `z`"),
        ('layer { type: "ReLU" top: "y"\nbottom: "z" }', 2, "unknown blob `z`"),
        ('layers { type: RELU bottom: "x" top: "y"\nblobs_lr: 1 }', 2, "only 0 params"),
        (
            'layers { bottom: "x" top: "y" layer { type: "innerproduct"\n\nnum_output: 0 } }',
            3,
            "`num_output` of at least 1",
        ),
        ('layers { layer {\ntype: "convo" } }', 2, "did you mean `conv`"),
        (
            'layers { layer { type: "padding" } bottom: "x" top: "p" }\n'
            'layers { layer { type: "relu" } bottom: "p" }',
            2,
            "top of the padding layer",
        ),
        ("layer { }\nlayers { }", 2, "mixes `layer` with the old `layers`"),
        ('\ninput: "w"', 2, "do not match their shapes"),
    ],
)
def test_errors_point_into_the_old_text(make_net, text, line, message):
    with pytest.raises(NetrunError, match=message) as caught:
        make_net(text, x=(1, 1, 4, 4))
    assert f"net.prototxt:{line}:" in str(caught.value)


def test_upgrades_a_solver():
    solver = upgrade_solver(*parse_prototxt("solver_type: ADAGRAD", SolverParameter))
    assert solver == SolverParameter(type="AdaGrad")
    with pytest.raises(NetrunError, match="both"):
        upgrade_solver(*parse_prototxt('solver_type: SGD type: "SGD"', SolverParameter))
