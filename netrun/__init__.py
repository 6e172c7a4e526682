"""netrun trains and runs neural networks that are described in Caffe's prototxt files."""

import importlib
import sys
from typing import Any

from netrun import layers, proto, pycaffe
from netrun.blob import Blob, BlobVec
from netrun.devices import set_device, set_mode_cpu, set_mode_gpu
from netrun.errors import NetrunError
from netrun.layers import CompiledLayer, HostLayer, layer_type_list, register_layer
from netrun.layers.python import Layer
from netrun.layers.recurrent import RecurrentLayer
from netrun.net import Net
from netrun.proto.caffe_pb2 import TEST, TRAIN
from netrun.pycaffe import classifier, coord_map, detector, draw, io, net_spec
from netrun.pycaffe.classifier import Classifier
from netrun.pycaffe.detector import Detector
from netrun.pycaffe.net_spec import NetSpec, params, to_proto
from netrun.pycaffe.process import (
    NCCL,
    Timer,
    has_nccl,
    init_log,
    log,
    set_multiprocess,
    set_solver_count,
    set_solver_rank,
    solver_count,
    solver_rank,
)
from netrun.seeds import set_random_seed
from netrun.solver import (
    AdaDeltaSolver,
    AdaGradSolver,
    AdamSolver,
    NesterovSolver,
    RMSPropSolver,
    SGDSolver,
    Solver,
    get_solver,
)

__version__ = "0.3.0"

__all__ = [
    "NCCL",
    "TEST",
    "TRAIN",
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "Blob",
    "BlobVec",
    "Classifier",
    "CompiledLayer",
    "Detector",
    "HostLayer",
    "Layer",
    "NesterovSolver",
    "Net",
    "NetSpec",
    "NetrunError",
    "RMSPropSolver",
    "RecurrentLayer",
    "SGDSolver",
    "Solver",
    "Timer",
    "classifier",
    "coord_map",
    "detector",
    "draw",
    "get_solver",
    "has_nccl",
    "init_log",
    "io",
    "layer_type_list",
    "layers",
    "log",
    "net_spec",
    "params",
    "proto",
    "pycaffe",
    "register_layer",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_multiprocess",
    "set_random_seed",
    "set_solver_count",
    "set_solver_rank",
    "solver_count",
    "solver_rank",
    "to_proto",
]


def __getattr__(name: str) -> Any:
    """Import what only some programs use when they first ask for it."""
    if name == "dnn":
        return importlib.import_module("netrun.dnn")
    if name in ("Predictor", "predict"):
        return getattr(importlib.import_module("netrun.inference"), name)
    if name == "export_onnx":
        return importlib.import_module("netrun.export").export_onnx
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# What pycaffe keeps in its extension module is all here.
_caffe = sys.modules[__name__]

# As with `os.path`, `import netrun.io` finds a module that lives elsewhere.
for _name in ("_caffe", "classifier", "coord_map", "detector", "draw", "io", "net_spec"):
    sys.modules[f"{__name__}.{_name}"] = globals()[_name]

# pycaffe's `layers` has the name of our subpackage, which therefore answers for it.
vars(layers)["__getattr__"] = net_spec.capitalised_layer
