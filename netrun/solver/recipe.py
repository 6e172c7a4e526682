"""What to train and how, from a solver file, a net with a `solver` block, or a bare net."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from netrun.formats.diagnostics import Place
from netrun.formats.legacy import upgrade_net, upgrade_solver
from netrun.formats.prototxt import is_solver_file, read_prototxt
from netrun.net import Net
from netrun.proto.caffe_pb2 import (
    TEST,
    TRAIN,
    LayerParameter,
    NetParameter,
    NetState,
    NetStateRule,
    SolverParameter,
)

BARE_NET_DEFAULTS = SolverParameter(
    type="SGD",
    base_lr=0.01,
    lr_policy="fixed",
    momentum=0.9,
    weight_decay=0.0005,
    max_iter=1000,
    display=100,
    test_interval=500,
)

TRAIN_NET_FIELDS = ("net", "net_param", "train_net", "train_net_param")

NetText = tuple[NetParameter, Place]
Change = Callable[[SolverParameter], Sequence[str]]
"""Alters a solver's settings before its nets are read, and returns the fields that it set."""


@dataclass
class NetRecipe:
    """A net that is ready to be built. Several may have the very same `spec`."""

    spec: NetParameter
    place: Place
    state: NetState
    batches: int | None = None
    """The length of a test pass. None stands for the whole set, once."""

    def build(self) -> Net:
        return Net.from_message(self.spec, self.state, self.place)


@dataclass
class Recipe:
    """A solver's settings and its nets. They may be changed until a Solver is made from them."""

    path: Path
    kind: Literal["solver file", "solver block", "bare net"]
    param: SolverParameter
    place: Place
    train: NetRecipe
    tests: list[NetRecipe]
    data: object = field(default=None, repr=False)
    """The data that the nets were fitted to, held so that they need not read it again."""

    @staticmethod
    def read(file: str | os.PathLike[str], change: Change | None = None) -> Recipe:
        path = Path(os.fsdecode(file))
        if not is_solver_file(path):
            return _from_net_file(path, change)
        param, place = read_prototxt(path, SolverParameter)
        upgrade_solver(param, place)
        place = _changed(param, place, change)
        name = _train_net_field(param, place)
        if name.endswith("_param"):
            net = upgrade_net(getattr(param, name), place.at(name))
        else:
            net = _read_net(getattr(param, name), place.at(name))
        train = _in_state(net, NetState(phase=TRAIN), param.train_state)
        tests = _test_nets(param, place, param.test_iter, net if name.startswith("net") else None)
        return Recipe(path, "solver file", param, place, train, tests)

    @property
    def specs(self) -> list[NetParameter]:
        """Each net's message, once."""
        return list({id(net.spec): net.spec for net in (self.train, *self.tests)}.values())

    @property
    def weights(self) -> list[str]:
        """The files to start from. One `weights` field may name several."""
        return [name.strip() for names in self.param.weights for name in names.split(",")]

    def insert_layer(self, spec: NetParameter, number: int, layer: LayerParameter) -> None:
        """Add a layer to one of `specs`. Errors still point at the other layers' text."""
        spec.layer.insert(number, layer)
        for net in (self.train, *self.tests):
            if net.spec is spec:
                net.place = _with_layer_at(net.place, number, len(spec.layer))

    def select_train_net(self, level: int | None, stages: Sequence[str]) -> None:
        """Set the train net's level and add to its stages, as `train_state` would."""
        state = NetState(level=level, stage=stages)
        self.param.train_state.MergeFrom(state)
        self.train.state.MergeFrom(state)

    def start_from(self, weights: Sequence[str]) -> None:
        """Start from these caffemodels, in place of the solver's own `weights`."""
        self.param.weights[:] = [
            str(Place.nowhere().find(name, "weights file")) for name in weights
        ]

    def nets_to_score(self) -> list[NetRecipe]:
        """Return the test nets or, if there are none, the train net's file in the TEST phase."""
        if self.tests:
            return self.tests
        state = NetState()
        state.CopyFrom(self.train.spec.state)
        state.phase = TEST
        return [NetRecipe(self.train.spec, self.train.place, state)]


def is_for_tests(layer: LayerParameter) -> bool:
    """Whether a layer's rules keep it for the TEST phase alone."""
    if layer.include:
        return all(rule.HasField("phase") and rule.phase == TEST for rule in layer.include)
    return NetStateRule(phase=TRAIN) in layer.exclude


def has_test_data(net: NetParameter) -> bool:
    return any(
        is_for_tests(layer)
        or layer.data_param.holdout
        or layer.text_data_param.holdout
        or layer.sequence_data_param.holdout
        or layer.type == "AdditionData"
        for layer in net.layer
        if not layer.bottom
    )


def _changed(param: SolverParameter, place: Place, change: Change | None) -> Place:
    """Apply `change`. Errors must not point at the values in the text that it has replaced."""
    names = change(param) if change else ()
    return place.upgraded({(name,): ("(replaced)",) for name in names}) if names else place


def _with_layer_at(place: Place, number: int, count: int) -> Place:
    start = (*place.steps, "layer")
    before = {(*start, n): (*start, n) for n in range(count - 1)} | dict(place.origins or {})
    after = {(*start, number): place.steps}
    for steps, origin in before.items():
        layer = steps[len(start)] if steps[:-1][: len(start)] == start else None
        if isinstance(layer, int):
            steps = (*start, layer + (layer >= number), *steps[len(start) + 1 :])
        after[steps] = origin
    return Place(place.source, place.steps, after)


def _from_net_file(path: Path, change: Change | None) -> Recipe:
    original, root = read_prototxt(path, NetParameter)
    net = upgrade_net(original, root)
    bare = not original.HasField("solver")
    param, place = SolverParameter(), root.at("solver")
    param.CopyFrom(BARE_NET_DEFAULTS if bare else original.solver)
    tested = has_test_data(net[0])
    if bare and not tested:
        param.ClearField("test_interval")
    upgrade_solver(param, place)
    place = _changed(param, place, change)
    if param.HasField("test_interval"):
        tested = param.test_interval > 0
    for name in TRAIN_NET_FIELDS:
        if param.HasField(name):
            raise place.at(name).error(
                f"a `solver` block trains the net around it, and takes no `{name}`"
            )
    train = _in_state(net, NetState(phase=TRAIN), param.train_state)
    whole_sets = max(tested, len(param.test_state), len(param.test_net) + len(param.test_net_param))
    tests = _test_nets(param, place, [*param.test_iter] or [None] * whole_sets, shared=net)
    return Recipe(path, "bare net" if bare else "solver block", param, place, train, tests)


def _train_net_field(param: SolverParameter, place: Place) -> str:
    given = [name for name in TRAIN_NET_FIELDS if param.HasField(name)]
    if not given:
        raise place.error("the solver names no net to train", help='add `net: "FILE.prototxt"`')
    if len(given) > 1:
        raise place.at(given[1]).error(
            f"the solver has both `{given[0]}` and `{given[1]}`", help="keep one of them"
        )
    return given[0]


def _test_nets(
    param: SolverParameter, place: Place, lengths: Sequence[int | None], shared: NetText | None
) -> list[NetRecipe]:
    """Return the test nets in Caffe's order. Copies of the `shared` net make up the number."""
    nets = [
        upgrade_net(spec, place.at("test_net_param", n))
        for n, spec in enumerate(param.test_net_param)
    ]
    nets += [_read_net(name, place.at("test_net", n)) for n, name in enumerate(param.test_net)]
    _check_test_settings(param, place, len(nets), len(lengths), can_copy=shared is not None)
    if shared is not None:
        nets += [shared] * (len(lengths) - len(nets))
    states = param.test_state or [NetState()] * len(nets)
    return [
        _in_state(net, NetState(phase=TEST), state, batches)
        for net, state, batches in zip(nets, states, lengths, strict=True)
    ]


def _check_test_settings(
    param: SolverParameter, place: Place, named: int, wanted: int, can_copy: bool
) -> None:
    if wanted < named:
        raise place.at("test_net" if param.test_net else "test_net_param", -1).error(
            "each test net needs a `test_iter`", help="it is the number of batches in a test pass"
        )
    if wanted > named and not can_copy:
        raise place.at("test_iter", named).error(
            "this `test_iter` has no test net",
            help="add a `test_net`, or name the train net with `net` to test it too",
        )
    if len(param.test_state) not in (0, wanted):
        raise place.at("test_state", -1).error(
            f"the solver has {len(param.test_state)} `test_state` for {wanted} `test_iter`",
            help="give one for each test net, or none",
        )
    for number, batches in enumerate(param.test_iter):
        if batches < 0:
            raise place.at("test_iter", number).error("`test_iter` must be at least 0")
    if param.test_iter and not param.test_interval:
        at = "test_interval" if param.HasField("test_interval") else "test_iter"
        raise place.at(at).error(
            "test nets need a `test_interval` of at least 1",
            help="it is the number of iterations between tests",
        )


def _read_net(name: str, place: Place) -> NetText:
    return upgrade_net(*read_prototxt(place.find(name, "net"), NetParameter))


def _in_state(
    net: NetText, state: NetState, override: NetState, batches: int | None = None
) -> NetRecipe:
    spec, place = net
    state.MergeFrom(spec.state)
    state.MergeFrom(override)
    return NetRecipe(spec, place, state, batches)
