"""Where a run's files come from: the bundled configs, the user's own, or `--data`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from google.protobuf.message import Message

from netrun.errors import NetrunError, did_you_mean
from netrun.formats.diagnostics import Place
from netrun.formats.legacy import upgrade_net
from netrun.formats.prototxt import read_prototxt
from netrun.logs import NOTICE, log
from netrun.net import Net
from netrun.proto.caffe_pb2 import DataParameter, NetParameter, NetState, Phase
from netrun.runs.overrides import Setting, change_layers
from netrun.solver.recipe import Change, NetRecipe, Recipe

CONFIGS = "configs"
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the folder inside the package, and a checkout beside it.
BUNDLED = _PACKAGE / CONFIGS if (_PACKAGE / CONFIGS).is_dir() else _PACKAGE.parent / CONFIGS

_AUTO = DataParameter.AUTO
_PATH_FIELDS = ("source", "label_source", "mean_file", "root_folder")


def read_recipe(file: str | os.PathLike[str], change: Change | None = None) -> Recipe:
    """Like `Recipe.read`, but netrun's own configs and sample data are found from anywhere."""
    recipe = Recipe.read(_find_config(Path(file)), change)
    for net in (recipe.train, *recipe.tests):
        _find_bundled_data(net)
    return recipe


def read_net(
    file: str | os.PathLike[str], phase: Phase, selection: NetState, settings: Sequence[str] = ()
) -> NetRecipe:
    """Read a net file alone, at the level of `selection` and with its stages besides the file's."""
    spec, place = upgrade_net(*read_prototxt(_find_config(Path(file)), NetParameter))
    stages = [*spec.state.stage, *selection.stage]
    net = NetRecipe(spec, place, NetState(phase=phase, level=selection.level, stage=stages))
    _find_bundled_data(net)
    parsed = list(map(Setting.parse, settings))
    if stray := [setting for setting in parsed if setting.solver_field]:
        raise stray[0].error("it is the solver's, and only the net is used here")
    change_layers(parsed, [spec])
    return net


def require_data(net: Net, place: Place) -> None:
    """Refuse a net that has only Input layers to feed it, which would hold zeros."""
    if all(node.bottoms or node.layer.type == "Input" for node in net.assembly.nodes):
        raise place.error(
            "the net has no data layer, so only a script can give it input",
            help="give the net for training, not its deploy version",
        )


def refuse_folder(path: Path, suffix: str) -> None:
    """Where a folder, such as a run's, was given for a file, name its newest file of that kind."""
    if os.path.isdir(path):  # noqa: PTH112
        files = [file for file in path.glob(f"*{suffix}*") if file.is_file()]
        newest = max(files, key=os.path.getmtime, default=None)
        raise NetrunError(
            f"`{path}` is a folder, not a {suffix} file",
            help=f"did you mean `{newest}`?" if newest else None,
        )


def detached(net: NetRecipe) -> NetParameter:
    """Return a copy of a net whose paths still hold when it is saved in another folder."""
    spec = NetParameter()
    spec.CopyFrom(net.spec)
    for block, field, name in _paths(spec):
        setattr(block, field, detached_path(name, net.place))
    return spec


def detached_path(name: str, place: Place) -> str:
    """Return a path that the prototxt at `place` gives, as seen from the working directory."""
    path = Path(name) if _exists(name) else _beside(name, place)
    if path is None:
        return name
    if _is_bundled(path):
        # The bundled files move whenever netrun is installed anew.
        path = CONFIGS / path.resolve().relative_to(BUNDLED)
    elif path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    # A `root_folder` is joined to names as it is, so its last slash matters.
    return path.as_posix() + "/" * name.endswith(("/", os.sep))


def _find_config(path: Path) -> Path:
    refuse_folder(path, ".prototxt")
    if _exists(path):
        return path
    if path.parts[:1] != (CONFIGS,):
        name = f"{path.stem}.prototxt"
        if len(path.parts) == 1 and _exists(BUNDLED / name) and not _exists(name):
            hint = f"the one that comes with netrun is `{CONFIGS}/{name}`"
            raise NetrunError(f"cannot find `{path}`", help=hint)
        return path
    bundled = BUNDLED.joinpath(*path.parts[1:])
    if _exists(bundled):
        log.log(NOTICE, "There is no %s here, so netrun uses the bundled one.", path)
        return bundled
    names = sorted(f"{CONFIGS}/{file.name}" for file in BUNDLED.glob("*.prototxt"))
    names_here = map(str, Path(CONFIGS).glob("*.prototxt"))
    raise NetrunError(
        f"cannot find `{path}`, here or among the bundled configs",
        help=did_you_mean(str(path), [*names, *names_here]) or f"those are {', '.join(names)}",
    )


def _find_bundled_data(net: NetRecipe) -> None:
    """Let a bundled config, or a copy of one, read the bundled data. The user's own comes first."""
    for block, field, name in _paths(net.spec):
        bundled = BUNDLED / name.removeprefix(f"{CONFIGS}/")
        own = _beside(name, net.place)
        if not _exists(name) and _exists(bundled) and (own is None or _is_bundled(own)):
            setattr(block, field, str(bundled))


def _paths(net: NetParameter) -> Iterator[tuple[Message, str, str]]:
    """Yield the block, the field and the value of each setting that names an input file."""
    for layer in net.layer:
        for _, block in layer.ListFields():
            if isinstance(block, Message):
                for field, value in block.ListFields():
                    if field.name == "label_source" and layer.data_param.backend == _AUTO:
                        continue  # It names a column.
                    if field.name in _PATH_FIELDS and value and isinstance(value, str):
                        yield block, field.name, value


def _beside(name: str, place: Place) -> Path | None:
    path = None if place.file is None else place.file.parent / name
    return path if path is not None and _exists(path) else None


def _exists(path: str | Path) -> bool:
    # An IDX file is found with or without `.gz`. os.path.exists never raises, however odd the name.
    plain = str(path).removesuffix(".gz")
    return any(map(os.path.exists, (plain, f"{plain}.gz")))


def _is_bundled(path: Path) -> bool:
    return path.resolve().is_relative_to(BUNDLED)
