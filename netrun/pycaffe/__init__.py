"""The parts of pycaffe that are built on nets and solvers. `netrun` exports them all."""

from netrun.net import Net
from netrun.pycaffe.process import NCCL, Timer
from netrun.solver import (
    AdaDeltaSolver,
    AdaGradSolver,
    AdamSolver,
    NesterovSolver,
    RMSPropSolver,
    SGDSolver,
)

# What `caffe.pycaffe` holds.
__all__ = [
    "NCCL",
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "NesterovSolver",
    "Net",
    "RMSPropSolver",
    "SGDSolver",
    "Timer",
]
