"""Upgrades nets and solvers from the formats of older Caffes."""

from netrun.formats.diagnostics import Place, Steps
from netrun.formats.legacy_layers import upgrade_layers
from netrun.proto.caffe_pb2 import LayerParameter, NetParameter, SolverParameter

_SOLVER_TYPES = {
    SolverParameter.SGD: "SGD",
    SolverParameter.NESTEROV: "Nesterov",
    SolverParameter.ADAGRAD: "AdaGrad",
    SolverParameter.RMSPROP: "RMSProp",
    SolverParameter.ADADELTA: "AdaDelta",
    SolverParameter.ADAM: "Adam",
}


def upgrade_solver(param: SolverParameter, place: Place) -> SolverParameter:
    """Replace `solver_type` with `type` in `param`, and return `param`."""
    if param.HasField("solver_type"):
        if param.HasField("type"):
            raise place.at("solver_type").error(
                "the solver has both `type` and its old form `solver_type`",
                help="remove `solver_type`",
            )
        param.type = _SOLVER_TYPES[param.solver_type]
        param.ClearField("solver_type")
    return param


def upgrade_net(net: NetParameter, place: Place) -> tuple[NetParameter, Place]:
    """Return the net with `layer` for its `layers` and `input` fields. `net` is left as it is.

    The place that comes with it leads from the new fields to the old text.
    """
    if not (net.layers or net.input):
        return net, place
    if net.layers and net.layer:
        raise place.at("layers", 0).error(
            "the net mixes `layer` with the old `layers`",
            help="use one of the two; `netrun upgrade_net_proto_text` converts a whole old net",
        )
    layers = _input_layer(net, place) + upgrade_layers(net, place)
    layers += [(layer, {(): ("layer", number)}) for number, layer in enumerate(net.layer)]

    upgraded = NetParameter()
    upgraded.CopyFrom(net)
    for name in ("layer", "layers", "input", "input_shape", "input_dim"):
        upgraded.ClearField(name)
    origins: dict[Steps, Steps] = {}
    for number, (layer, moves) in enumerate(layers):
        upgraded.layer.append(layer)
        origins |= {("layer", number, *new): old for new, old in moves.items()}
    return upgraded, place.upgraded(origins)


def _input_layer(
    net: NetParameter, place: Place
) -> list[tuple[LayerParameter, dict[Steps, Steps]]]:
    """Turn `input` into the layer that it stands for. In old weight files it has no shapes."""
    dims = net.input_dim
    shapes = [list(shape.dim) for shape in net.input_shape] or [
        dims[start : start + 4] for start in range(0, len(dims), 4)
    ]
    if not (net.input and shapes):
        return []
    if len(shapes) != len(net.input) or (len(dims) % 4 and not net.input_shape):
        raise place.at("input", 0).error(
            "the net's inputs do not match their shapes",
            help="give each `input` one `input_shape`, or else four `input_dim`",
        )
    layer = LayerParameter(name="input", type="Input", top=net.input)
    origins: dict[Steps, Steps] = {(): ("input", 0), ("top",): ("input",)}
    for number, shape in enumerate(shapes):
        layer.input_param.shape.add(dim=shape)
        origin = ("input_shape", number) if net.input_shape else ("input_dim", 4 * number)
        origins["input_param", "shape", number] = origin
    return [(layer, origins)]
