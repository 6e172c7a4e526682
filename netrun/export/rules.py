"""The layers for which ONNX has one operator that runtimes should see, or that run as Python.

Every other layer is translated from its primitives, and so is one whose rule returns None.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from netrun import compiler as ops
from netrun.compiler import DType, Value
from netrun.export.translator import TYPES, Translator
from netrun.layers.arithmetic import lined_up
from netrun.layers.base import BaseLayer
from netrun.layers.normalization import uses_stored_statistics
from netrun.proto.caffe_pb2 import LayerParameter


@dataclass(frozen=True)
class Use:
    """A layer on its inputs. `results` are the tops and then the next states, in primitives."""

    layer: BaseLayer
    bottoms: Sequence[Value]
    weights: Sequence[Value] = ()
    states: Sequence[Value] = ()
    results: Sequence[Value] = ()

    @property
    def spec(self) -> LayerParameter:
        return self.layer.spec

    @property
    def x(self) -> Value:
        return self.bottoms[0]


Rule = Callable[[Translator, Use], Value | Sequence[Value] | None]
RULES: dict[str, Rule] = {}


def rule(*types: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(types, function))
        return function

    return register


def apply(graph: Translator, use: Use, kind: str, *params: object, **settings: object) -> Value:
    return graph.value(use.results[0].shape, kind, use.x, *params, **settings)


@rule("ReLU")
def _leaky_relu(graph: Translator, use: Use) -> Value | None:
    slope = use.spec.relu_param.negative_slope
    return apply(graph, use, "LeakyRelu", alpha=slope) if slope else None


@rule("PReLU")
def _prelu(graph: Translator, use: Use) -> Value:
    (slope,) = use.weights
    return apply(graph, use, "PRelu", lined_up(slope, 1, use.x))


@rule("ELU")
def _elu(graph: Translator, use: Use) -> Value:
    return apply(graph, use, "Elu", alpha=use.spec.elu_param.alpha)


@rule("BNLL")
def _softplus(graph: Translator, use: Use) -> Value:
    return apply(graph, use, "Softplus")


@rule("Clip")
def _clip(graph: Translator, use: Use) -> Value:
    return apply(graph, use, "Clip", use.spec.clip_param.min, use.spec.clip_param.max)


@rule("Softmax")
def _softmax(graph: Translator, use: Use) -> Value:
    return apply(graph, use, "Softmax", axis=use.spec.softmax_param.axis)


@rule("LRN")
def _local_response_norm(graph: Translator, use: Use) -> Value | None:
    p = use.spec.lrn_param
    # ONNX Runtime takes only positive settings.
    if p.norm_region != p.ACROSS_CHANNELS or min(p.alpha, p.beta) <= 0:
        return None
    return apply(graph, use, "LRN", size=p.local_size, alpha=p.alpha, beta=p.beta, bias=p.k)


@rule("BatchNorm")
def _batch_norm(graph: Translator, use: Use) -> Value | None:
    param, (means, variances, weight) = use.spec.batch_norm_param, use.weights
    if not uses_stored_statistics(use.layer) or use.x.ndim < 2:
        return None
    share = ops.where(ops.equal(weight, 0), 0, 1 / weight)
    params = (ops.full(means.shape, 1), ops.full(means.shape, 0), means * share, variances * share)
    return apply(graph, use, "BatchNormalization", *params, epsilon=param.eps)


@rule("Embed")
def _embed(graph: Translator, use: Use) -> Value:
    """The primitives would clamp an index that is out of range, which Gather refuses."""
    table, *bias = use.weights
    indices = graph.op("Cast", use.x, to=TYPES[DType.INT])
    return graph.value(use.results[0].shape, "Gather", sum(bias, table), indices)


@rule("Filter")
def _filter(graph: Translator, use: Use) -> list[Value]:
    *bottoms, selector = use.bottoms
    kept = ~ops.equal(selector.reshape(-1), 0)
    use.layer.check_same_shapes([x.shape[:1] for x in use.bottoms])
    names = [graph.op("Compress", x, kept, axis=0) for x in bottoms]
    count = graph.free_size(f"{use.spec.top[0]}_rows", names[0], 0)
    return [graph.bind(name, (count, *x.shape[1:])) for name, x in zip(names, bottoms, strict=True)]
