"""Convolutions and their gradients through cuDNN's front end."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
from cuda import pathfinder

from netrun.backends.cuda.plans import LibraryPlan
from netrun.backends.cuda.products import Convolution
from netrun.compiler.affine import Shape
from netrun.logs import log

MOST_WORKSPACE = 2**30


class Cudnn:
    def __init__(self) -> None:
        self._cudnn = cudnn = import_front_end()
        self._handle = cudnn.create_handle()
        number = cudnn.backend_version()
        self.version = f"{number // 10000}.{number // 100 % 100}.{number % 100}"

    def plans(self, convolution: Convolution, strict: bool) -> Iterator[LibraryPlan]:
        """Yield the ways to do a convolution, from the one that cuDNN expects to be fastest."""
        for graph, tensors, number, size in build_plans(convolution, strict, handle=self._handle):
            yield LibraryPlan(functools.partial(self._launch, graph, tensors, number), size)

    def _launch(
        self, graph: Any, tensors: list[Any], number: int, addresses: Sequence[int], workspace: int
    ) -> None:
        self._cudnn.set_stream(self._handle, cupy.cuda.get_current_stream().ptr)
        arrays = dict(zip(tensors, addresses, strict=True))
        graph.execute_plan_at_index(arrays, workspace, number, handle=self._handle)


def import_front_end() -> Any:
    # It looks for CUDA's runtime by name, and takes 12 if it sees both 12 and 13.
    runtime = pathfinder.load_nvidia_dynamic_lib("cudart").abs_path
    os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", runtime or "")
    # Of the folders of packages, it searches only the main one. Old pathfinders know no cuDNN.
    with contextlib.suppress(RuntimeError, ValueError):
        pathfinder.load_nvidia_dynamic_lib("cudnn")
    return importlib.import_module("cudnn")


def build_plans(
    convolution: Convolution, strict: bool, **device: Any
) -> Iterator[tuple[Any, list[Any], int, int]]:
    """Yield a graph and its tensors, with the number and the workspace of each plan that builds."""
    cudnn = import_front_end()
    # The front end says "no" with several types of exception.
    refusals = (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError)
    try:
        graph, tensors = _describe(cudnn, convolution, strict, **device)
    except refusals as error:
        log.warning("cuDNN refuses %s, which will be slow: %s", convolution, error)
        return
    for number in range(graph.get_execution_plan_count()):
        try:
            graph.build_plan_at_index(number)
        except refusals:
            continue
        if (size := graph.get_workspace_size_plan_at_index(number)) <= MOST_WORKSPACE:
            yield graph, tensors, number, size


def _describe(
    cudnn: Any, convolution: Convolution, strict: bool, **device: Any
) -> tuple[Any, list[Any]]:
    """Return a graph whose plans are listed, with its tensors in the order of the roles."""
    single = cudnn.data_type.FLOAT
    graph = cudnn.pygraph(
        io_data_type=single, intermediate_data_type=single, compute_data_type=single, **device
    )
    # cuDNN needs at least two spatial axes.
    extra = (1,) * (len(convolution.stride) == 1)
    window = {
        "stride": [*convolution.stride, *extra],
        "dilation": [*convolution.dilation, *extra],
        "padding": [*convolution.pad, *(0 for _ in extra)],
    }
    *given, wanted = convolution.roles
    shapes = {role: (*getattr(convolution, role), *extra) for role in convolution.roles}
    made = {x: graph.tensor(dim=list(shapes[x]), stride=_strides(shapes[x])) for x in given}
    if wanted == "response":
        result = graph.conv_fprop(image=made["signal"], weight=made["filter"], **window)
    elif wanted == "signal":
        result = graph.conv_dgrad(loss=made["response"], filter=made["filter"], **window)
    else:
        result = graph.conv_wgrad(image=made["signal"], loss=made["response"], **window)
    result.set_output(True).set_dim(list(shapes[wanted])).set_stride(_strides(shapes[wanted]))

    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    note = cudnn.numerical_note
    inexact = [note.TENSOR_CORE, note.DOWN_CONVERT_INPUTS] if strict else []
    graph.deselect_numeric_notes([note.NONDETERMINISTIC, *inexact])
    return graph, [*made.values(), result]


def _strides(shape: Shape) -> list[int]:
    _, channels, *sizes = shape
    spatial = (channels * math.prod(sizes[n + 1 :]) for n in range(len(sizes)))
    return [channels * math.prod(sizes), 1, *spatial]
