"""Rewrites files from older Caffes in today's format. The output may replace the input."""

import logging
from pathlib import Path

from google.protobuf import text_format
from google.protobuf.message import Message

from netrun.errors import NetrunError
from netrun.formats.atomic import atomic_write
from netrun.formats.diagnostics import Place
from netrun.formats.legacy import upgrade_net, upgrade_solver
from netrun.formats.prototxt import read_prototxt
from netrun.formats.source import Source
from netrun.formats.weights import read_binary, write_binary
from netrun.proto.caffe_pb2 import NetParameter, SolverParameter

log = logging.getLogger("netrun")


def upgrade_net_text(source: Path, target: Path) -> None:
    _write_text(target, _upgraded(*read_prototxt(source, NetParameter), source))
    log.info("Wrote upgraded NetParameter text proto to %s", target)


def upgrade_net_binary(source: Path, target: Path) -> None:
    net = read_binary(source, NetParameter)
    if not (net.layer or net.layers):
        raise NetrunError(f"`{source}` is not a caffemodel: it holds no layers")
    write_binary(target, _upgraded(net, Place(Source("", str(source))), source))
    log.info("Wrote upgraded NetParameter binary proto to %s", target)


def upgrade_solver_text(source: Path, target: Path) -> None:
    solver, place = read_prototxt(source, SolverParameter)
    if not solver.HasField("solver_type"):
        log.info("File already in latest proto format: %s", source)
    _write_text(target, upgrade_solver(solver, place))
    log.info("Wrote upgraded SolverParameter text proto to %s", target)


def _upgraded(net: NetParameter, place: Place, source: Path) -> NetParameter:
    upgraded, _ = upgrade_net(net, place)
    # Old files had to freeze BatchNorm's statistics themselves, and Caffe now rewrites them so.
    statistics = [
        spec
        for layer in upgraded.layer
        if layer.type == "BatchNorm" and len(layer.param) == 3
        for spec in layer.param
    ]
    for spec in statistics:
        spec.lr_mult = spec.decay_mult = 0
    if upgraded is net and not statistics:
        log.info("File already in latest proto format: %s", source)
    return upgraded


def _write_text(path: Path, message: Message) -> None:
    with atomic_write(path) as file:
        file.write(text_format.MessageToString(message, as_utf8=True).encode())
