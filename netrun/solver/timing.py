"""Times a net's passes: whole, as they really run, and layer by layer."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from netrun.net.assembly import Assembly

log = logging.getLogger("netrun")

# The first round compiles. It also shows which blobs a later pass reads, so the second may too.
_WARM_UP_ROUNDS = 2


@dataclass(frozen=True)
class Timing:
    """Mean milliseconds."""

    forward: float
    """A forward pass that keeps only the net's outputs."""
    backward: float
    """A backward pass on its own, after a forward pass that kept what it needs."""
    forward_backward: float
    """Both passes compiled as one, as in training."""
    layers: list[tuple[str, float, float]]
    """Each layer's name, forward and backward, when compiled alone and made to store its blobs."""


def time_net(net: Assembly, iterations: int) -> Timing:
    """Time a net that is not needed afterwards: it is left storing every blob."""
    # A pass computes only what is read, so the gradients have to be asked for.
    for name in net.inputs:
        net.blobs[name].diff_cell.need()

    # The order matters, because each measurement makes the passes store more.
    forward = net.pipeline("time forward", net.forward_steps).run
    (forward_alone,) = _measure(net, [forward], iterations)
    both = net.pipeline("time both", lambda: net.forward_steps() + net.backward_steps())
    (together,) = _measure(net, [partial(both.run, observable=False)], iterations)
    _, backward = _measure(
        net, [forward, net.pipeline("time back", net.backward_steps).run], iterations
    )
    return Timing(forward_alone, backward, together, _time_layers(net, iterations))


def log_timing(timing: Timing, iterations: int) -> None:
    """Write the lines of `caffe time`."""
    log.info("Layers are timed unfused, so their times need not add up to the whole passes'.")
    log.info("Average time per layer: ")
    for name, forward, backward in timing.layers:
        log.info("%10s\tforward: %g ms.", name, forward)
        log.info("%10s\tbackward: %g ms.", name, backward)
    log.info("Average Forward pass: %g ms.", timing.forward)
    log.info("Average Backward pass: %g ms.", timing.backward)
    log.info("Average Forward-Backward: %g ms.", timing.forward_backward)
    log.info("Total Time: %g ms.", timing.forward_backward * iterations)


def _time_layers(net: Assembly, iterations: int) -> list[tuple[str, float, float]]:
    for blob in net.blobs.values():
        blob.data_cell.need()
        blob.diff_cell.need()
    numbers = range(len(net.nodes))
    steps = [partial(net.forward_steps, n, n) for n in numbers]
    steps += [partial(net.backward_steps, n, n) for n in reversed(numbers)]
    pipelines = [net.pipeline(("time layer", n), step) for n, step in enumerate(steps)]
    times = _measure(net, [pipeline.run for pipeline in pipelines], iterations)
    return [(node.layer.name, times[n], times[-1 - n]) for n, node in enumerate(net.nodes)]


def _measure(net: Assembly, passes: Sequence[Callable[[], None]], rounds: int) -> list[float]:
    """Run the passes in turn, round after round, and return the mean milliseconds of each."""
    wait = (lambda: None) if net.device is None else net.device.wait
    for run in [*passes] * _WARM_UP_ROUNDS:
        run()
    wait()
    totals = [0.0] * len(passes)
    for _ in range(rounds):
        for number, run in enumerate(passes):
            start = time.perf_counter()
            run()
            wait()
            totals[number] += time.perf_counter() - start
    return [1000 * total / rounds for total in totals]
