"""netrun trains and runs neural networks that are described in Caffe's prototxt files."""

from netrun.blob import Blob
from netrun.devices import set_mode_cpu, set_mode_gpu
from netrun.errors import NetrunError
from netrun.layers import CompiledLayer, HostLayer, layer_type_list, register_layer
from netrun.net import Net
from netrun.proto.caffe_pb2 import TEST, TRAIN
from netrun.seeds import set_random_seed

__version__ = "0.1.0"

__all__ = [
    "TEST",
    "TRAIN",
    "Blob",
    "CompiledLayer",
    "HostLayer",
    "Net",
    "NetrunError",
    "layer_type_list",
    "register_layer",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_random_seed",
]
