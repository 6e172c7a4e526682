"""Refuses solver settings that cannot run, and warns of those that are likely slips."""

from __future__ import annotations

import math
from collections.abc import Collection

from netrun.errors import did_you_mean
from netrun.formats.diagnostics import Place
from netrun.logs import log
from netrun.proto.caffe_pb2 import SolverParameter
from netrun.solver.rates import POLICIES
from netrun.solver.rules import RULES, Rule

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


def warn_of_slips(param: SolverParameter, rule: Rule) -> None:
    """Warn of settings that Caffe obeys in silence, but that hardly anyone means."""
    if not param.HasField("base_lr"):
        log.warning("The solver has no `base_lr`, so the rate is 0 and nothing is learned.")
    if param.base_lr < 0:
        log.warning("The solver's `base_lr` is negative, so training makes the loss larger.")
    if param.lr_policy in ("step", "multistep", "exp") and not param.HasField("gamma"):
        log.warning("The solver has no `gamma`, so the rate drops to 0 at its first change.")
    if param.lr_policy == "multistep" and not param.stepvalue:
        log.warning("The `multistep` policy has no `stepvalue`, so the rate never changes.")
    if param.clip_gradients == 0:
        log.warning("`clip_gradients: 0` makes every gradient 0. Leave it out to clip nothing.")
    if param.momentum >= 1:
        log.warning("With a `momentum` of 1 or more, old gradients never fade. 0.9 is usual.")
    if rule.name in ("Adam", "AdaDelta") and not param.HasField("momentum"):
        log.warning("The solver has no `momentum`, so %s runs with 0. 0.9 is usual.", rule.name)


def _check_policy(param: SolverParameter, place: Place) -> None:
    if not param.HasField("lr_policy"):
        raise place.error(
            "the solver has no `lr_policy`", help='`lr_policy: "fixed"` keeps the rate at `base_lr`'
        )
    _check_choice(param, place, "lr_policy", POLICIES)
    if param.lr_policy == "step" and param.stepsize < 1:
        raise place.at("stepsize" if param.HasField("stepsize") else "lr_policy").error(
            "the `step` policy needs a `stepsize` of at least 1"
        )
    if param.lr_policy == "poly" and not param.HasField("max_iter"):
        raise place.at("lr_policy").error("the `poly` policy needs a `max_iter`")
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
