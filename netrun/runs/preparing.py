"""From what the user typed to the recipe that is trained or scored."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from netrun.errors import NetrunError
from netrun.runs.inputs import read_recipe
from netrun.runs.overrides import Setting, change_layers, change_solver
from netrun.runs.own_data import PathLike, score_on, use_data
from netrun.solver.recipe import Recipe


def prepare(
    file: PathLike,
    settings: Sequence[str] = (),
    data: PathLike | None = None,
    weights: Sequence[str] = (),
) -> Recipe:
    """Read a recipe, apply `key=value` settings, and fit it to `data` and to starting `weights`."""
    recipe, parsed = _read(file, settings)
    if weights:
        recipe.start_from(weights)
    if data is None:
        change_layers(parsed, recipe.specs)
    else:
        use_data(recipe, data, parsed)
    return recipe


def prepare_to_score(
    file: PathLike, settings: Sequence[str], data: PathLike | None, weights: Sequence[str]
) -> Recipe:
    """Like `prepare`, for a net that `weights` have trained."""
    recipe, parsed = _read(file, settings)
    if data is None:
        change_layers(parsed, recipe.specs)
    else:
        score_on(recipe, data, weights, parsed)
    return recipe


def prepare_to_resume(file: PathLike, settings: Sequence[str], data: Path | None) -> Recipe:
    """Like `prepare`, for a run's own net. `data`, if given again, must be the run's."""
    recipe = prepare(file, settings)
    names = [
        layer.data_param.source or layer.text_data_param.source or layer.sequence_data_param.source
        for layer in recipe.train.spec.layer
    ]
    if data is not None and data.resolve() not in {Path(name).resolve() for name in names if name}:
        raise NetrunError(
            f"the run was not trained on `{data}`",
            help="leave out --data to resume, or start a new run from this one's --weights",
        )
    return recipe


def _read(file: PathLike, settings: Sequence[str]) -> tuple[Recipe, list[Setting]]:
    parsed = list(map(Setting.parse, settings))
    return read_recipe(file, partial(change_solver, parsed)), parsed
