"""Refuses solver settings that cannot run, and warns of those that would learn nothing."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection

from netrun.errors import did_you_mean
from netrun.formats.diagnostics import Place
from netrun.proto.caffe_pb2 import SolverParameter
from netrun.solver.rates import POLICIES
from netrun.solver.rules import RULES, Rule

log = logging.getLogger("netrun")

_MINIMUMS = {
    "iter_size": 1,
    "average_loss": 1,
    "max_iter": 0,
    "display": 0,
    "snapshot": 0,
    "test_interval": 0,
}
# The settings that a rule uses as the kept share of a running average.
_SHARES = {"RMSProp": ["rms_decay"], "Adam": ["momentum", "momentum2"]}


def choose_rule(param: SolverParameter, place: Place, forced: str | None) -> Rule:
    """Return the rule of the file's `type`, unless a solver class has `forced` its own."""
    if forced is None:
        _check_choice(param, place, "type", RULES)
    elif param.HasField("type") and param.type != forced:
        log.warning(
            'The file has `type: "%s"`, but %sSolver runs %s. `get_solver` obeys the file.',
            *(param.type, forced, forced),
        )
    return RULES[forced or param.type]


def check_settings(param: SolverParameter, place: Place, rule: Rule) -> None:
    for field, value in param.ListFields():
        # An infinite `clip_gradients` is a fair way to say "never".
        never = field.name == "clip_gradients" and value == math.inf
        if isinstance(value, float) and not math.isfinite(value) and not never:
            raise place.at(field.name).error(f"`{field.name}` must be a finite number")
    for name, minimum in _MINIMUMS.items():
        if getattr(param, name) < minimum:
            raise place.at(name).error(f"`{name}` must be at least {minimum}")
    if param.weight_decay:
        _check_choice(param, place, "regularization_type", ["L1", "L2"])
    _check_policy(param, place)

    if rule.name in ("AdaGrad", "RMSProp") and param.momentum:
        raise place.at("momentum").error(
            f"{rule.name} takes no `momentum`", help="remove it, or set it to 0"
        )
    for name in _SHARES.get(rule.name, ()):
        if not 0 <= getattr(param, name) < 1:
            raise place.at(name).error(f"{rule.name} needs a `{name}` from 0 up to, but not, 1")


def warn_if_idle(param: SolverParameter) -> None:
    """Warn of a rate that is 0 only because a setting was left out."""
    if not param.HasField("base_lr"):
        log.warning("The solver has no `base_lr`, so the rate is 0 and nothing is learned.")
    if param.lr_policy in ("step", "multistep", "exp") and not param.HasField("gamma"):
        log.warning("The solver has no `gamma`, so the rate drops to 0 at its first change.")


def _check_policy(param: SolverParameter, place: Place) -> None:
    if not param.HasField("lr_policy"):
        raise place.error(
            "the solver has no `lr_policy`", help='`lr_policy: "fixed"` keeps the rate at `base_lr`'
        )
    _check_choice(param, place, "lr_policy", POLICIES)
    needed = {"step": "stepsize", "poly": "max_iter"}.get(param.lr_policy)
    if needed is not None and getattr(param, needed) < 1:
        raise place.at(needed if param.HasField(needed) else "lr_policy").error(
            f"the `{param.lr_policy}` policy needs a `{needed}` of at least 1"
        )
    if param.gamma < 0 and param.lr_policy in ("step", "multistep", "exp", "inv"):
        raise place.at("gamma").error(
            f"the `{param.lr_policy}` policy needs a `gamma` of 0 or more"
        )


def _check_choice(
    param: SolverParameter, place: Place, field: str, choices: Collection[str]
) -> None:
    if (value := getattr(param, field)) not in choices:
        hint = did_you_mean(value, choices) or f"the choices are {', '.join(choices)}"
        raise place.at(field).error(f"the solver has the unknown `{field}` `{value}`", help=hint)
