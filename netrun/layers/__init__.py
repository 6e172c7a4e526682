"""The layer types, one family a file. Importing a family registers its types."""

import importlib
import pkgutil

from netrun.layers.base import MANY, BaseLayer, HostLayer
from netrun.layers.compiled import CompiledLayer
from netrun.layers.registry import layer_type_list, register_layer

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

__all__ = ["MANY", "BaseLayer", "CompiledLayer", "HostLayer", "layer_type_list", "register_layer"]
