"""Training: update rules, rate policies, test passes and snapshots."""

from netrun.solver.kinds import (
    AdaDeltaSolver,
    AdaGradSolver,
    AdamSolver,
    NesterovSolver,
    RMSPropSolver,
    SGDSolver,
    get_solver,
)
from netrun.solver.observer import Observer
from netrun.solver.recipe import Recipe
from netrun.solver.rules import solver_rule
from netrun.solver.solver import Solver

__all__ = [
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "NesterovSolver",
    "Observer",
    "RMSPropSolver",
    "Recipe",
    "SGDSolver",
    "Solver",
    "get_solver",
    "solver_rule",
]
