"""What a drawing says of a net: a card for each layer, with those that work in place on it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from netrun.cell import Shape
from netrun.net.assembly import Assembly
from netrun.proto.caffe_pb2 import LayerParameter, PoolingParameter

_TIMES = "\N{MULTIPLICATION SIGN}"

ShapedLayer = tuple[LayerParameter, Sequence[Shape]]
"""A layer with the shapes of its tops, or with none if they are not known."""


@dataclass
class Card:
    name: str
    type: str
    detail: str
    inputs: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """The labels that it reads, and the layers that then work in place."""


def shaped_layers(net: Assembly) -> list[ShapedLayer]:
    return [(node.layer.spec, [top.shape for top in node.tops]) for node in net.nodes]


def make_cards(layers: Iterable[ShapedLayer]) -> list[Card]:
    cards: list[Card] = []
    makers: dict[str, int] = {}
    labels: dict[str, str] = {}
    unread: set[str] = set()
    for layer, shapes in layers:
        bottoms = [name for name in layer.bottom if name in makers]
        if layer.type == "Split" and bottoms:
            makers |= dict.fromkeys(layer.top, makers[bottoms[0]])
            labels |= {top: labels[name] for top in layer.top for name in bottoms if name in labels}
        elif len(bottoms) == 1 and layer.top == bottoms and bottoms[0] in unread:
            cards[makers[bottoms[0]]].notes.append(layer.type)
            continue
        else:
            card = Card(layer.name, layer.type, _detail(layer, shapes))
            # Lines from the labels would run the whole length of the net, so they are only named.
            drawn = [name for name in bottoms if name not in labels] or bottoms
            card.inputs = list(dict.fromkeys(makers[name] for name in drawn))
            card.notes = [f"with {labels[name]}" for name in bottoms if name not in drawn]
            makers |= dict.fromkeys(layer.top, len(cards))
            if not layer.bottom and layer.type != "Input":
                labels |= {name: name for name in layer.top[1:]}
            cards.append(card)
        unread = unread.difference(bottoms)
        if len(layer.top) == 1:
            unread.update(layer.top)
    return cards


def _geometry(layer: LayerParameter) -> str:
    """Return a layer's type with its window, as in `Convolution 3x3 /2`."""
    if layer.type == "Pooling":
        block = layer.pooling_param
        kind = f"{PoolingParameter.PoolMethod.Name(block.pool).title()} pooling"
        kind = kind.replace("Ave", "Average")
        if block.global_pooling:
            return f"{kind}, global"
        return kind + _window(block.ListFields())
    return layer.type + _window(layer.convolution_param.ListFields())


def _window(fields: Iterable[tuple[object, object]]) -> str:
    given = {getattr(descriptor, "name", ""): value for descriptor, value in fields}

    def sizes(name: str, prefix: str) -> list[str]:
        value = given.get(
            name, [given[key] for key in (f"{prefix}_h", f"{prefix}_w") if key in given]
        )
        return list(map(str, value if isinstance(value, Iterable) else [value]))

    kernel, stride = sizes("kernel_size", "kernel"), sizes("stride", "stride")
    text = f" {_TIMES.join(kernel * 2 if len(kernel) == 1 else kernel)}" if kernel else ""
    return text + (f" /{_TIMES.join(stride)}" if set(stride) - {"1"} else "")


def _detail(layer: LayerParameter, shapes: Sequence[Shape]) -> str:
    outputs = layer.convolution_param.num_output or layer.inner_product_param.num_output
    result = _TIMES.join(map(str, shapes[0])) if shapes else outputs
    return f"{_geometry(layer)} → {result}" if result else _geometry(layer)
