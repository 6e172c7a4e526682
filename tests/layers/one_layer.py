"""Nets of a single layer, with data to run them on."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import netrun
from netrun.formats.prototxt import parse_prototxt
from netrun.proto import caffe_pb2


@dataclass(frozen=True)
class Positive:
    """Stands for a random bottom of this shape whose values lie between 0.5 and 1.5."""

    shape: tuple[int, ...]


class Example:
    """A layer named `layer`, with bottoms `x0`, `x1`... and tops `y0`, `y1`...

    A bottom is given as a shape (a tuple), for random values, or as a list or array of values that
    get no gradient, such as labels. `expected` takes the bottoms and then the params, and returns
    the top or a tuple of tops.
    """

    def __init__(
        self,
        type: str,
        settings: str,
        *bottoms,
        expected: Callable | None = None,
        tops: int = 1,
        phase: int = netrun.TRAIN,
        differentiable: bool = True,
    ):
        self.type, self.settings, self.bottoms = type, settings, bottoms
        self.expected, self.phase, self.differentiable = expected, phase, differentiable
        self.bottom_names = [f"x{n}" for n in range(len(bottoms))]
        self.top_names = [f"y{n}" for n in range(tops)]

    def __str__(self):
        return "-".join([self.type, *self.settings.replace(":", "").split()[2:-1]])

    def is_random(self, bottom: int) -> bool:
        return isinstance(self.bottoms[bottom], tuple | Positive)

    def prototxt(self, shapes) -> str:
        lines = ["force_backward: true"]
        for name, shape in zip(self.bottom_names, shapes, strict=True):
            lines.append(
                f'layer {{ name: "{name}" type: "Input" top: "{name}" '
                f"input_param {{ shape {{ dim: {list(shape)} }} }} }}"
            )
        lines.append(f'layer {{ name: "layer" type: "{self.type}"')
        lines += [f'bottom: "{name}"' for name in self.bottom_names]
        lines += [f'top: "{name}"' for name in self.top_names]
        return "\n".join([*lines, self.settings, "}"])

    def net(self, random_params: bool = True) -> netrun.Net:
        """Return the net with its inputs filled. Each call gives the same numbers."""
        netrun.set_random_seed(0)
        random = np.random.default_rng(0)
        arrays = [_values(bottom, random) for bottom in self.bottoms]
        text = self.prototxt([array.shape for array in arrays])
        spec, place = parse_prototxt(text, caffe_pb2.NetParameter, "net.prototxt")
        net = netrun.Net.from_message(spec, caffe_pb2.NetState(phase=self.phase), place)
        for name, array in zip(self.bottom_names, arrays, strict=True):
            net.blobs[name].data[...] = array
        layer = net.layer_dict["layer"]
        for number, blob in enumerate(layer.blobs if random_params else ()):
            kind = Positive if number in layer.statistics else tuple
            blob.data[...] = _values(kind(blob.shape), random)
        return net

    def run(self, net: netrun.Net | None = None) -> dict[str, np.ndarray]:
        """Run forward, then backward from random diffs. Return the tops, params and diffs."""
        net, random = net or self.net(), np.random.default_rng(1)
        net.forward()
        results = {name: net.blobs[name].data.copy() for name in self.top_names}
        for name in self.top_names:
            net.blobs[name].diff[...] = random.standard_normal(net.blobs[name].shape)
        net.backward()
        results |= {f"{name}.diff": net.blobs[name].diff.copy() for name in self.bottom_names}
        for number, blob in enumerate(net.layer_dict["layer"].blobs):
            results |= {f"w{number}": blob.data.copy(), f"w{number}.diff": blob.diff.copy()}
        return results


def _values(bottom, random):
    if isinstance(bottom, Positive):
        return random.uniform(0.5, 1.5, bottom.shape)
    return random.standard_normal(bottom) if isinstance(bottom, tuple) else np.array(bottom, float)
