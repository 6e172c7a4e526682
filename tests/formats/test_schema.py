import pickle

import pytest
from google.protobuf import descriptor_pool

from netrun.proto import caffe_pb2


def test_messages_survive_pickling():
    net = caffe_pb2.NetParameter(layer=[{"name": "fc", "top": ["y"]}], solver={"max_iter": 5})
    assert pickle.loads(pickle.dumps(net)) == net


def test_the_default_pool_is_left_to_a_users_own_caffe_pb2():
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName("caffe.NetParameter")


@pytest.mark.parametrize(
    ("message", "encoded"),
    [
        pytest.param(
            caffe_pb2.NetParameter(name="n", layer=[{"type": "T"}]),
            "0a016e a20603 120154",
            id="layer-is-field-100",
        ),
        pytest.param(caffe_pb2.BlobShape(dim=[2, 3]), "0a02 0203", id="dim-is-packed"),
        pytest.param(
            caffe_pb2.ConvolutionParameter(kernel_size=[2, 3]),
            "2002 2003",
            id="kernel-size-is-not-packed",
        ),
        pytest.param(caffe_pb2.PoolingParameter(stride=1), "1801", id="a-default-stays-present"),
    ],
)
def test_wire_format(message, encoded):
    assert message.SerializeToString() == bytes.fromhex(encoded)
