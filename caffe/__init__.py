"""netrun under the name that pycaffe's scripts import."""

import sys

import netrun
from netrun import *  # noqa: F403
from netrun.pycaffe.net_spec import layers as layers  # type: ignore[no-redef]

__version__ = "1.0.0"
"""The version of Caffe whose interface this is."""

_caffe = sys.modules[__name__]

_MODULES = ("classifier", "coord_map", "detector", "draw", "io", "net_spec", "proto", "pycaffe")
for _name in ("_caffe", *_MODULES):
    sys.modules[f"{__name__}.{_name}"] = globals()[_name]
sys.modules[f"{__name__}.proto.caffe_pb2"] = netrun.proto.caffe_pb2

# Caffe logs without being asked to, and scripts parse that log.
netrun.init_log()
