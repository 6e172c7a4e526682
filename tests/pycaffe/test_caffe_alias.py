"""`import caffe` turns the log on, so these run in processes of their own."""

import os
import re
import subprocess
import sys

import pytest

import netrun

NAMES = """
import sys
import MODULE.proto.caffe_pb2, MODULE.io, MODULE.draw, MODULE._caffe, MODULE.pycaffe
import MODULE as caffe, netrun
from MODULE import layers as L, params as P, to_proto
from MODULE._caffe import Net, Layer, Blob, Solver
from MODULE.classifier import Classifier
from MODULE.coord_map import crop
from MODULE.detector import Detector
from MODULE.net_spec import Top
from MODULE.proto import caffe_pb2
from MODULE.proto.caffe_pb2 import Datum

for name in '''Net SGDSolver NesterovSolver AdaGradSolver RMSPropSolver AdaDeltaSolver AdamSolver
    NCCL Timer init_log log set_mode_cpu set_mode_gpu set_device Layer get_solver layer_type_list
    set_random_seed solver_count set_solver_count solver_rank set_solver_rank set_multiprocess
    has_nccl TRAIN TEST Classifier Detector io params NetSpec to_proto draw proto'''.split():
    assert getattr(caffe, name) is getattr(netrun, name), name
assert caffe.pycaffe.Net is Net is netrun.Net
assert Datum is caffe_pb2.Datum is netrun.proto.caffe_pb2.Datum
assert isinstance(L.Pooling(pool=P.Pooling.MAX), Top)
assert not {"PIL", "pydot", "h5py", "llvmlite", "lmdb", "rich", "click"} & sys.modules.keys()
print(caffe.__version__)
"""


def run(code, **settings):
    environment = {k: v for k, v in os.environ.items() if not k.upper().startswith("GLOG")}
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment | settings, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize(
    ("module", "version"), [("caffe", "1.0.0"), ("netrun", netrun.__version__)]
)
def test_pycaffes_imports_work_and_load_nothing_heavy(module, version):
    assert run(NAMES.replace("MODULE", module)).stdout.strip() == version


GLOG_LINE = r"I\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ <string>:1\] 100%\n"


@pytest.mark.parametrize(
    ("start", "settings", "log"),
    [
        ("import caffe", {}, GLOG_LINE),
        ("import caffe", {"GLOG_minloglevel": "2"}, ""),
        ("import caffe, logging; logging.basicConfig()", {}, "INFO:netrun:100%\n"),
        ("import netrun as caffe", {}, ""),
        ("import netrun as caffe; caffe.init_log(); caffe.init_log(0)", {}, GLOG_LINE),
    ],
)
def test_the_log_goes_to_stderr_once_or_not_at_all(start, settings, log):
    assert re.fullmatch(log, run(f"{start}; caffe.log('100%')", **settings).stderr)


def test_the_layers_package_invents_no_submodule():
    with pytest.raises(ImportError):
        from netrun.layers import missing  # noqa: F401


def test_a_timer_measures_from_start_to_stop(monkeypatch):
    clock = iter([1.0, 1.5, 10.0, 12.0])
    monkeypatch.setattr(netrun.pycaffe.process.time, "perf_counter", lambda: next(clock))
    timer = netrun.Timer()
    assert timer.ms == 0
    timer.start()
    timer.start()
    timer.stop()
    assert timer.ms == 500
    timer.start()
    assert (timer.ms, timer.ms) == (2000, 2000)
