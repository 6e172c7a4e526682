"""pycaffe's solver class for each update rule, and the choice between them."""

from netrun.solver.recipe import Recipe
from netrun.solver.solver import PathLike, Solver


class SGDSolver(Solver):
    rule_name = "SGD"


class NesterovSolver(SGDSolver):
    rule_name = "Nesterov"


class AdaGradSolver(SGDSolver):
    rule_name = "AdaGrad"


class RMSPropSolver(SGDSolver):
    rule_name = "RMSProp"


class AdaDeltaSolver(SGDSolver):
    rule_name = "AdaDelta"


class AdamSolver(SGDSolver):
    rule_name = "Adam"


_CLASSES = {
    kind.rule_name: kind
    for kind in (
        SGDSolver,
        NesterovSolver,
        AdaGradSolver,
        RMSPropSolver,
        AdaDeltaSolver,
        AdamSolver,
    )
}


def get_solver(source: PathLike | Recipe) -> Solver:
    """Return a solver of the `type` that the file names."""
    recipe = source if isinstance(source, Recipe) else Recipe.read(source)
    return _CLASSES.get(recipe.param.type, Solver)(recipe)
