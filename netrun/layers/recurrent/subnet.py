"""States an unrolled net in primitives, as a part of the layer that it belongs to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from netrun.compiler import Value, narrow, scan, stop_gradient
from netrun.compiler.graph import substitute
from netrun.compiler.value import placeholder
from netrun.errors import did_you_mean
from netrun.layers.compiled import Check, CompiledLayer, LayerGraph
from netrun.layers.recurrent.rolling import Source, Steps, Top, find_steps, is_time_slice
from netrun.layers.registry import check_counts, layer_class
from netrun.proto import caffe_pb2


class _Irregular(Exception):
    """The steps look alike, but each has params, state or shapes of its own."""


class Subnet:
    def __init__(
        self,
        owner: CompiledLayer,
        net: caffe_pb2.NetParameter,
        inputs: Mapping[str, Value],
        count: int,
    ) -> None:
        self._owner, self._layers, self._inputs, self._count = owner, list(net.layer), inputs, count
        self._tops: dict[str, Top] = {}
        self._producers: list[list[Top]] = []
        for number, layer in enumerate(self._layers):
            self._producers.append([self._top(name, layer.name) for name in layer.bottom])
            self._tops.update((name, Top(number, n)) for n, name in enumerate(layer.top))
        self._params: dict[str, Value] = {}
        # Params that several steps update, such as a BatchNorm's, as the latest step left them.
        self._updated: dict[Value, Value] = {}
        self._values: dict[Top, Value] = {}
        # Tops that are one entry of a stack over time: top -> (stack, entry).
        self._entries: dict[Top, tuple[Value, int]] = {}

        steps = find_steps(self._layers, self._producers, count)
        number = 0
        while number < len(self._layers):
            if steps is not None and number == steps.start and self._roll(steps):
                number = steps.end
            else:
                self._add(number)
                number += 1

    def blob(self, name: str) -> Value:
        return self._value(self._top(name, self._owner.name))

    def _top(self, name: str, reader: str) -> Top:
        if name not in self._tops:
            message = f"unrolls into a net in which `{reader}` reads the unknown blob `{name}`"
            raise self._owner.error(message, "type", help=did_you_mean(name, self._tops))
        return self._tops[name]

    def _value(self, top: Top) -> Value:
        if top not in self._values:
            stack, entry = self._entries[top]
            self._values[top] = narrow(stack, 0, entry, 1).reshape(*stack.shape[1:])
        return self._values[top]

    def _add(self, number: int) -> None:
        spec, producers, count = self._layers[number], self._producers[number], self._count
        tops = [Top(number, n) for n in range(len(spec.top))]
        if spec.type == "Input":
            for top, name in zip(tops, spec.top, strict=True):
                if name not in self._inputs:
                    message = f"unrolls into a net with the input `{name}`, which is not a state"
                    raise self._owner.error(message, "type")
                self._values[top] = self._inputs[name]
        elif is_time_slice(spec, count) and (x := self._value(producers[0])).shape[:1] == (count,):
            stack = x.reshape(count, 1, *x.shape[1:])
            self._entries.update((top, (stack, top.number)) for top in tops)
        elif (joined := self._joined_steps(spec, producers)) is not None:
            self._values[tops[0]] = joined
        else:
            bottoms = [self._value(top) for top in producers]
            layer, graph = self._trace(spec, bottoms)
            results, checks = self._inline(layer, graph, bottoms)
            self._values.update(zip(tops, results, strict=False))
            for check in checks:
                self._owner.require(~check.failed, check.culprit, check.explain)

    def _joined_steps(self, spec: caffe_pb2.LayerParameter, parts: Sequence[Top]) -> Value | None:
        """Return the result of a Concat that only puts a stack together again."""
        if spec.type != "Concat" or spec.concat_param.axis != 0 or parts[0] not in self._entries:
            return None
        stack, _ = self._entries[parts[0]]
        whole = [self._entries.get(top) for top in parts] == [
            (stack, t) for t in range(self._count)
        ]
        return stack.reshape(-1, *stack.shape[2:]) if whole and stack.ndim > 1 else None

    def _roll(self, steps: Steps) -> bool:
        """Run the steps as one scan, and say whether that was possible."""
        sliced = {s.top for sources in steps.sources for s in sources if s.kind == "time slice"}
        if not sliced <= self._entries.keys():
            return False
        sequences = {top: self._entries[top][0] for top in sorted(sliced)}
        initial = {top: self._value(first) for top, first in steps.initial.items()}
        try:
            traces = self._trace_step(steps, sequences, initial)
        except _Irregular:
            return False
        made: dict[Top, Value] = {}
        checks: list[Check] = []

        def step(states: list[Value], entries: list[Value]) -> tuple[list[Value], list[Value]]:
            known = {
                "same step": made,
                "step before": dict(zip(initial, states, strict=True)),
                "time slice": dict(zip(sequences, entries, strict=True)),
            }
            for number, (layer, graph) in enumerate(traces):
                bottoms = [self._read(source, known) for source in steps.sources[number]]
                results, more = self._inline(layer, graph, bottoms)
                made.update((Top(number, n), value) for n, value in enumerate(results))
                checks.extend(more)
            checked = [value for check in checks for value in (check.failed, check.culprit)]
            return [made[top] for top in initial], [*made.values(), *checked]

        _, stacks = scan(step, list(initial.values()), list(sequences.values()))
        for top, stack in zip(made, stacks, strict=False):
            for t, first in enumerate(range(steps.start, steps.end, steps.period)):
                self._entries[Top(first + top.layer, top.number)] = stack, t
        checked = iter(stacks[len(made) :])
        for check in checks:
            self._owner.require(~next(checked), next(checked), check.explain)
        return True

    def _trace_step(
        self, steps: Steps, sequences: Mapping[Top, Value], initial: Mapping[Top, Value]
    ) -> list[tuple[CompiledLayer, LayerGraph]]:
        """Trace the layers of the first step, without yet giving the owner any of their params."""
        made: dict[Top, Value] = {}
        entries = {top: placeholder("entry", stack.shape[1:]) for top, stack in sequences.items()}
        known = {"same step": made, "step before": initial, "time slice": entries}
        traces = []
        for number, sources in enumerate(steps.sources):
            spec = self._layers[steps.start + number]
            layer, graph = self._trace(spec, [self._read(source, known) for source in sources])
            if (
                graph.states
                or graph.updates
                or sum(bool(p.name) for p in spec.param) < len(graph.weights)
            ):
                raise _Irregular
            made.update((Top(number, n), top) for n, top in enumerate(graph.tops))
            traces.append((layer, graph))
        if any(made[top].shape != first.shape for top, first in initial.items()):
            raise _Irregular
        return traces

    def _read(self, source: Source, known: Mapping[str, Mapping[Top, Value]]) -> Value:
        return (
            self._value(source.top) if source.kind == "outside" else known[source.kind][source.top]
        )

    def _trace(
        self, spec: caffe_pb2.LayerParameter, bottoms: Sequence[Value]
    ) -> tuple[CompiledLayer, LayerGraph]:
        # The subnet has no text of its own, so its errors point at the settings that made it.
        owner, place = self._owner, self._owner.place.at("recurrent_param")
        kind = layer_class(spec, place)
        check_counts(spec, place, kind)
        if not issubclass(kind, CompiledLayer):
            message = f"unrolls into a `{spec.type}` layer, which cannot be compiled"
            raise owner.error(message, "type")
        own = caffe_pb2.LayerParameter(phase=owner.spec.phase)
        own.MergeFrom(spec)
        layer = kind(own, place)
        return layer, layer.trace([bottom.shape for bottom in bottoms])

    def _inline(
        self, layer: CompiledLayer, graph: LayerGraph, bottoms: Sequence[Value]
    ) -> tuple[list[Value], list[Check]]:
        """Return the layer's tops and checks for these bottoms. The owner takes on its params."""
        owner = self._owner
        flows = layer.spec.propagate_down or [True] * len(bottoms)
        inputs = [x if flow else stop_gradient(x) for x, flow in zip(bottoms, flows, strict=True)]
        owned = {symbol: self._param(layer, n) for n, symbol in enumerate(graph.weights)}
        for cell, symbol in zip(layer.states, graph.states, strict=True):
            owned[symbol] = owner.state(symbol.shape, symbol.dtype, start=cell.read)
        given = dict(zip(graph.bottoms, inputs, strict=True))
        given |= {symbol: self._updated.get(own, own) for symbol, own in owned.items()}
        for old, new in graph.updates.items():
            (self._updated[owned[old]],) = substitute([new], given)
            owner.update(owned[old], self._updated[owned[old]])
        checks = [check.substituted(given) for check in graph.checks]
        return substitute(graph.tops[: len(layer.spec.top)], given), checks

    def _param(self, layer: CompiledLayer, number: int) -> Value:
        specs, blob = layer.spec.param, layer.blobs[number]
        name = specs[number].name if number < len(specs) else ""
        if name not in self._params:
            value = self._owner.adopt(blob, learned=number not in layer.statistics)
            if not name:
                return value
            self._params[name] = value
        if self._params[name].shape != blob.shape:
            raise layer.error(
                f"shares the param `{name}` with a layer that has another shape for it"
            )
        return self._params[name]
