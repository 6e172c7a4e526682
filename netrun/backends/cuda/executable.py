"""Compiles a Function to a list of launches, which replay as one CUDA graph."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from netrun.backends.cuda import toolkit
from netrun.backends.cuda.codegen import PERSISTENT_BLOCK, Kernel, generate, generate_persistent
from netrun.backends.cuda.gathering import gathered, is_scatter
from netrun.backends.cuda.passes import plan_program
from netrun.backends.cuda.plans import LibraryPlan, first_sound, start_of
from netrun.backends.cuda.products import Convolution, LibraryNest
from netrun.backends.cuda.queue import Queue, address
from netrun.compiler.affine import Axis, positions
from netrun.compiler.graph import Function
from netrun.compiler.nest import Buffer, Nest, Recurrence
from netrun.compiler.stages import lay_out_memory
from netrun.compiler.streams import stream_axes
from netrun.errors import NetrunError
from netrun.memory import round_up
from netrun.mirror import DeviceArray

ALIGNMENT = 256
MOST_PERSISTENT_WORK = 72 * 1024
"""For one stream's step. With more, the weights leave one multiprocessor's cache."""
SHARED_BYTES = 40 * 1024
MOST_ELEMENTS = 2**31 - 1
"""Kernels index with ints. No blob is larger, but a layer's inner result can be."""


class CudaBackend:
    def __init__(self, gpu: int) -> None:
        self.device, self.strict = Queue(gpu), toolkit.is_strict()
        self.arena = self.device.allocate(0, "uint8")
        """Scratch memory. All executables share it, since it keeps nothing between runs."""

    def compile(self, function: Function) -> CudaExecutable:
        with self.device.active():
            return CudaExecutable(self, function)

    def reserve(self, size: int) -> None:
        if self.arena.size < size:
            # The old one goes first, since both may not fit.
            self.arena = cupy.empty(0, "uint8")
            self.arena = cupy.empty(size, "uint8")


class Call(NamedTuple):
    nest: LibraryNest
    plan: LibraryPlan

    @property
    def workspace(self) -> int:
        return self.plan.workspace

    def starts(self, time: int) -> list[int]:
        return _starts(self.nest, time)


class Section(NamedTuple):
    """Launches that run in turn, once for each of the times."""

    launches: list[Kernel | Call]
    times: Sequence[int]
    is_setup: bool


class CudaExecutable:
    def __init__(self, backend: CudaBackend, function: Function) -> None:
        self.backend, self.gpu = backend, backend.device.gpu
        program = plan_program(function, self.gpu.cudnn is not None, self.gpu.cublas is not None)
        if any(x.buffer.size > MOST_ELEMENTS for nest in program.nests for x in nest.accesses):
            message = (
                f"a pass on a GPU cannot hold an array of more than {MOST_ELEMENTS:,} elements"
            )
            raise NetrunError(message, help="lower `batch_size`")
        self._guarded = program.state if function.alarm is not None else set()
        stages = itertools.groupby(program.nests, lambda nest: nest.stage)
        self.sections = [self._section(list(nests)) for _, nests in stages]

        launches = [launch for section in self.sections for launch in section.launches]
        sources = [launch.source for launch in launches if isinstance(launch, Kernel)]
        self.functions = dict(zip(sources, self.gpu.load(sources), strict=True))
        self.memory = lay_out_memory(
            program.nests, lambda buffer: round_up(4 * buffer.size, ALIGNMENT)
        )
        self.arena_size = self.memory.size + max((x.workspace for x in launches), default=0)

    def bind(
        self, inputs: Sequence[DeviceArray], outputs: Sequence[DeviceArray]
    ) -> BoundExecutable:
        return BoundExecutable(self, [*inputs, *outputs])

    def _section(self, nests: list[Nest]) -> Section:
        stage, times = nests[0].stage, range(1)
        if isinstance(stage, Recurrence):
            if (streams := _persistent_streams(nests)) and self._is_unguarded(nests):
                return Section([generate_persistent(nests, streams)], times, is_setup=False)
            times = stage.times
        return Section(list(map(self._launch, nests)), times, is_setup=stage == "setup")

    def _is_unguarded(self, nests: Sequence[Nest]) -> bool:
        return all(self._guarded.isdisjoint(nest.writes) for nest in nests)

    def _launch(self, nest: Nest) -> Kernel | Call:
        if isinstance(nest, LibraryNest) and (plan := self._library_plan(nest)) is not None:
            return Call(nest, plan)
        return generate(gathered(nest), obeys_flag=not self._is_unguarded([nest]))

    def _library_plan(self, nest: LibraryNest) -> LibraryPlan | None:
        gpu, call, starts = self.gpu, nest.call, _starts(nest, 0)
        alignments = tuple(map(functools.partial(math.gcd, ALIGNMENT), starts, _starts(nest, 1)))
        strict = self.backend.strict or not isinstance(call, Convolution)
        if (key := (call, alignments, strict)) not in gpu.plans:
            if isinstance(call, Convolution):
                plans = gpu.cudnn.plans(call, strict) if gpu.cudnn else ()
            else:
                plans = gpu.cublas.plans(call, alignments) if gpu.cublas else ()
            gpu.plans[key] = first_sound(plans, nest, starts, strict)
        return gpu.plans[key]


class BoundExecutable:
    def __init__(self, executable: CudaExecutable, arrays: Sequence[DeviceArray]) -> None:
        self._executable, self._arrays = executable, arrays
        self._backend, self._gpu = executable.backend, executable.gpu
        with self._gpu.active():
            self._kept = {b: cupy.empty(n, "uint8") for b, n in executable.memory.kept.items()}
            self._backend.reserve(executable.arena_size)
        self._arena: tuple[int, int] | None = None
        self._graph: Any = None
        self._can_capture = True

    def __call__(self, refresh: bool = True) -> bool:
        backend, is_first = self._backend, self._arena is None
        with self._gpu.active():
            backend.reserve(self._executable.arena_size)
            if self._arena != (arena := (backend.arena.data.ptr, backend.arena.size)):
                self._arena, self._graph = arena, None
            if refresh or is_first:
                self._launch(is_setup=True)
            # The first run loads what the libraries load lazily, and is often the only one.
            if self._graph is None and self._can_capture and not is_first:
                self._graph = self._gpu.capture(lambda: self._launch(is_setup=False))
                self._can_capture = self._graph is not None
            if self._graph is None:
                self._launch(is_setup=False)
            else:
                self._graph.launch(self._gpu.stream)
        return True

    def _launch(self, is_setup: bool) -> None:
        executable, control = self._executable, address(self._backend.device.control)
        spare = address(self._backend.arena, executable.memory.size)
        for section in executable.sections:
            times = section.times if section.is_setup == is_setup else ()
            for time, launch in itertools.product(times, section.launches):
                workspace = spare if launch.workspace else np.uint64(0)
                if isinstance(launch, Kernel):
                    buffers = map(self._address, launch.buffers)
                    arguments = (control, workspace, np.int32(time), *buffers)
                    executable.functions[launch.source](launch.grid, (launch.block,), arguments)
                else:
                    operands = zip(launch.nest.accesses, launch.starts(time), strict=True)
                    addresses = [int(self._address(x.buffer)) + start for x, start in operands]
                    launch.plan.launch(addresses, int(workspace))

    def _address(self, buffer: Buffer) -> np.uint64:
        if buffer.argument is not None:
            return address(self._arrays[buffer.argument])
        if buffer in self._kept:
            return address(self._kept[buffer])
        return address(self._backend.arena, self._executable.memory.offsets[buffer])


def _starts(nest: LibraryNest, time: int) -> list[int]:
    """A convolution takes whole arrays: its offsets are padding."""
    return [0 if isinstance(nest.call, Convolution) else start_of(x, time) for x in nest.accesses]


def _persistent_streams(body: Sequence[Nest]) -> dict[Nest, Axis] | None:
    """Return each nest's axis of streams, if one block can take a stream through all steps."""
    if any(isinstance(nest, LibraryNest) or is_scatter(nest) for nest in body):
        return None
    if (streams := stream_axes(body)) is None:
        return None
    work = sum(positions(x.axes) // streams[x].extent * max(len(x.totals), 1) for x in body)
    shared = sum(2 * 4 * PERSISTENT_BLOCK * len(nest.totals) for nest in body)
    return streams if work <= MOST_PERSISTENT_WORK and shared <= SHARED_BYTES else None
