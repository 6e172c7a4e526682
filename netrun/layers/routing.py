"""Layers that move elements about without changing them."""

from netrun.compiler import Value
from netrun.layers.base import MANY
from netrun.layers.compiled import CompiledLayer
from netrun.layers.registry import register_layer


@register_layer("Split", tops=(1, MANY))
class Split(CompiledLayer):
    """Gives its bottom to several readers and adds up their gradients."""

    shares_data = True

    def forward(self, x: Value) -> list[Value]:
        return [x] * len(self.spec.top)
