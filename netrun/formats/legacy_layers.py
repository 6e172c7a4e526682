"""Upgrades the entries of a net's `layers`: V1 layers, and the V0 layers nested in them."""

from typing import Any

from google.protobuf.message import Message

from netrun.errors import did_you_mean
from netrun.formats.diagnostics import Place, Steps
from netrun.proto.caffe_pb2 import LayerParameter, NetParameter, V1LayerParameter

# The V1 types whose name is not their enum value's in CamelCase.
_V1_TYPES = {
    "NONE": "",
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BNLL": "BNLL",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "IM2COL": "Im2col",
    "LRN": "LRN",
    "MVN": "MVN",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}
# Each V0 type's present name, and the block that holds its settings.
_V0_TYPES = {
    "accuracy": ("Accuracy", ""),
    "bnll": ("BNLL", ""),
    "concat": ("Concat", "concat_param"),
    "conv": ("Convolution", "convolution_param"),
    "data": ("Data", "data_param"),
    "dropout": ("Dropout", "dropout_param"),
    "euclidean_loss": ("EuclideanLoss", ""),
    "flatten": ("Flatten", ""),
    "hdf5_data": ("HDF5Data", "hdf5_data_param"),
    "hdf5_output": ("HDF5Output", ""),
    "im2col": ("Im2col", "convolution_param"),
    "images": ("ImageData", "image_data_param"),
    "infogain_loss": ("InfogainLoss", "infogain_loss_param"),
    "innerproduct": ("InnerProduct", "inner_product_param"),
    "lrn": ("LRN", "lrn_param"),
    "multinomial_logistic_loss": ("MultinomialLogisticLoss", ""),
    "pool": ("Pooling", "pooling_param"),
    "relu": ("ReLU", ""),
    "sigmoid": ("Sigmoid", ""),
    "softmax": ("Softmax", ""),
    "softmax_loss": ("SoftmaxWithLoss", ""),
    "split": ("Split", ""),
    "tanh": ("TanH", ""),
    "window_data": ("WindowData", "window_data_param"),
}
_V0_SPELLINGS = {
    "batchsize": "batch_size",
    "biasterm": "bias_term",
    "cropsize": "crop_size",
    "kernelsize": "kernel_size",
    "meanfile": "mean_file",
    "shuffle_images": "shuffle",
}
# Lists with an item for each param, and the field of ParamSpec that each became.
_PARAM_LISTS = {
    "blob_share_mode": "share_mode",
    "weight_decay": "decay_mult",
    "blobs_lr": "lr_mult",
    "param": "name",
}
TRANSFORM_FIELDS = ("scale", "mean_file", "crop_size", "mirror")
"""The settings that V1 moved from these blocks to `transform_param`."""
IMAGE_BLOCKS = {
    "Data": "data_param",
    "ImageData": "image_data_param",
    "WindowData": "window_data_param",
}


class _Draft:
    """A layer in today's format, and where in the net each of its fields came from."""

    def __init__(self, origin: Steps) -> None:
        self.layer = LayerParameter()
        self.origins: dict[Steps, Steps] = {(): origin}

    def set(self, target: tuple[str, ...], value: Any, origin: Steps) -> None:
        """Set the field `(name,)` of the layer, or the field `(block, name)`."""
        message = getattr(self.layer, target[0]) if len(target) == 2 else self.layer
        field = getattr(message, target[-1])
        if isinstance(field, Message):
            field.CopyFrom(value)
        elif hasattr(field, "extend"):
            del field[:]
            field.extend([value] if isinstance(value, int) else value)
        else:
            setattr(message, target[-1], value)
        self.origins[target] = origin

    def set_params(self, name: str, values: Any, origin: Steps) -> None:
        for number, value in enumerate(values):
            if number == len(self.layer.param):
                self.layer.param.add()
            setattr(self.layer.param[number], _PARAM_LISTS[name], value)
            self.origins.setdefault(("param", number), (*origin, number))
            self.origins["param", number, _PARAM_LISTS[name]] = (*origin, number)


def upgrade_layers(
    net: NetParameter, place: Place
) -> list[tuple[LayerParameter, dict[Steps, Steps]]]:
    """Return each of the net's `layers` as a `layer`, with the origins of its fields."""
    drafts = []
    paddings: dict[str, int] = {}
    for number, old in enumerate(net.layers):
        if old.layer.type == "padding":
            if len(old.bottom) != 1 or len(old.top) != 1:
                message = f"the padding layer `{old.layer.name}` needs one bottom and one top"
                raise place.at("layers", number).error(message)
            paddings[old.top[0]] = number
            continue
        draft = _from_v1(old, ("layers", number))
        if old.HasField("layer"):
            _add_v0_settings(draft, old, ("layers", number, "layer"), place)
        for name in paddings.keys() & set(old.bottom):
            _fold_padding(draft, net.layers[paddings[name]], ("layers", paddings[name]), place)
        for name in old.top:
            paddings.pop(name, None)
        drafts.append(draft)
    return [(draft.layer, draft.origins) for draft in drafts]


def _from_v1(old: V1LayerParameter, at: Steps) -> _Draft:
    draft = _Draft(at)
    for field, value in old.ListFields():
        if field.name == "type":
            name = V1LayerParameter.LayerType.Name(value)
            draft.layer.type = _V1_TYPES.get(name, name.title().replace("_", ""))
        elif field.name in _PARAM_LISTS:
            draft.set_params(field.name, value, (*at, field.name))
        elif field.name != "layer":
            draft.set((field.name,), value, (*at, field.name))
    if block := IMAGE_BLOCKS.get(draft.layer.type):
        settings = getattr(draft.layer, block)
        for name in filter(settings.HasField, TRANSFORM_FIELDS):
            draft.set(("transform_param", name), getattr(settings, name), (*at, block, name))
            settings.ClearField(name)
    return draft


def _add_v0_settings(draft: _Draft, old: V1LayerParameter, at: Steps, place: Place) -> None:
    kind = old.layer.type
    if kind not in _V0_TYPES:
        raise place.at(*at, "type").error(
            f"layer `{old.layer.name}` has the unknown type `{kind}`",
            help=did_you_mean(kind, _V0_TYPES),
        )
    new_type, block = _V0_TYPES[kind]
    draft.set(("type",), new_type, (*at, "type"))
    known = getattr(draft.layer, block).DESCRIPTOR.fields_by_name if block else ()
    for field, value in old.layer.ListFields():
        name = _V0_SPELLINGS.get(field.name, field.name.removeprefix("det_"))
        origin = (*at, field.name)
        if name in _PARAM_LISTS:
            draft.set_params(name, value, origin)
        elif name in ("name", "blobs", "hdf5_output_param"):
            draft.set((name,), value, origin)
        elif name in TRANSFORM_FIELDS:
            draft.set(("transform_param", name), value, origin)
        elif name in known:
            draft.set((block, name), value, origin)
        elif name != "type":
            place.at(*origin).warn(f"`{field.name}` has no effect on a layer of type `{kind}`")


def _fold_padding(draft: _Draft, padding: V1LayerParameter, at: Steps, place: Place) -> None:
    layer = draft.layer
    if layer.type not in ("Convolution", "Pooling") or len(layer.bottom) != 1:
        raise place.at(*draft.origins[()], "bottom").error(
            f"layer `{layer.name}` reads the top of the padding layer `{padding.layer.name}`",
            help="only a `conv` or `pool` layer with one bottom can",
        )
    draft.set(("bottom",), padding.bottom, (*at, "bottom"))
    draft.set((f"{layer.type.lower()}_param", "pad"), padding.layer.pad, (*at, "layer", "pad"))
