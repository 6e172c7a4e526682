"""Matrix products through cuBLASLt. CuPy's own wrappers refuse to run while a graph is captured."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from ctypes import byref, c_float, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

import cupy
from cuda import pathfinder

from netrun.backends.cuda.plans import MOST_PLANS, LibraryPlan
from netrun.backends.cuda.products import Matrix, MatrixProduct

# From cublasLt.h and the headers that it includes.
FLOAT32, COMPUTE_FLOAT32 = 0, 68
TRANSPOSE_A, TRANSPOSE_B = 3, 4
BATCH_COUNT, BATCH_STRIDE = 5, 6
MOST_WORKSPACE, ALIGNMENT_OF_A = 1, 5

WORKSPACE_BYTES = 32 * 2**20
_ONE, _ZERO = c_float(1), c_float(0)


class _Heuristic(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace", c_size_t),
        ("status", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


_SET_ATTRIBUTE = [c_void_p, c_int, c_void_p, c_size_t]
_SIGNATURES: dict[str, list[Any]] = {
    "Create": [c_void_p],
    "MatmulDescCreate": [c_void_p, c_int, c_int],
    "MatmulDescSetAttribute": _SET_ATTRIBUTE,
    "MatrixLayoutCreate": [c_void_p, c_int, c_uint64, c_uint64, c_int64],
    "MatrixLayoutSetAttribute": _SET_ATTRIBUTE,
    "MatmulPreferenceCreate": [c_void_p],
    "MatmulPreferenceSetAttribute": _SET_ATTRIBUTE,
    "MatmulPreferenceDestroy": [c_void_p],
    "MatmulAlgoGetHeuristic": [*[c_void_p] * 7, c_int, c_void_p, c_void_p],
    "Matmul": [*[c_void_p] * 14, c_size_t, c_void_p],
}


class CublasLt:
    def __init__(self) -> None:
        self._library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path)
        for name, types in _SIGNATURES.items():
            getattr(self._library, f"cublasLt{name}").argtypes = types
        self._library.cublasLtGetVersion.restype = c_size_t
        number = self._library.cublasLtGetVersion()
        self.version = f"{number // 10000}.{number // 100 % 100}.{number % 100}"
        if number // 10000 != cupy.cuda.runtime.runtimeGetVersion() // 1000:
            raise RuntimeError(f"version {self.version} is for another CUDA than CuPy's")
        self._handle = self._create("")

    def plans(self, product: MatrixProduct, alignments: Sequence[int]) -> Iterator[LibraryPlan]:
        """Yield the ways to do a product whose operands' addresses are multiples of these."""
        operation = self._create("MatmulDesc", COMPUTE_FLOAT32, FLOAT32)
        for attribute, matrix in zip((TRANSPOSE_A, TRANSPOSE_B), product.matrices, strict=False):
            self._set("MatmulDesc", operation, attribute, c_int32(matrix.transposed))
        layouts = [self._layout(matrix, product.batch) for matrix in product.matrices]
        preference = self._create("MatmulPreference")
        self._set("MatmulPreference", preference, MOST_WORKSPACE, c_uint64(WORKSPACE_BYTES))
        for n, alignment in enumerate([*alignments, alignments[2]]):
            self._set("MatmulPreference", preference, ALIGNMENT_OF_A + n, c_uint32(alignment))

        found, count = (_Heuristic * MOST_PLANS)(), c_int()
        problem = self._handle, operation, *layouts, layouts[2], preference
        # It declines with more than one status.
        if self._library.cublasLtMatmulAlgoGetHeuristic(*problem, MOST_PLANS, found, byref(count)):
            count.value = 0
        self._call("MatmulPreferenceDestroy", preference)
        for heuristic in found[: count.value]:
            if not heuristic.status:
                yield self._plan(operation, layouts, heuristic)

    def _plan(self, operation: c_void_p, layouts: list[c_void_p], found: _Heuristic) -> LibraryPlan:
        def launch(addresses: Sequence[int], workspace: int) -> None:
            a, b, result = zip(addresses, layouts, strict=True)
            operands = byref(_ONE), *a, *b, byref(_ZERO), *result, *result
            means = found.algorithm, workspace, found.workspace, cupy.cuda.get_current_stream().ptr
            self._call("Matmul", self._handle, operation, *operands, *means)

        return LibraryPlan(launch, found.workspace)

    def _layout(self, matrix: Matrix, batch: int) -> c_void_p:
        layout = self._create("MatrixLayout", FLOAT32, matrix.rows, matrix.columns, matrix.leading)
        if batch > 1:
            self._set("MatrixLayout", layout, BATCH_COUNT, c_int32(batch))
            self._set("MatrixLayout", layout, BATCH_STRIDE, c_int64(matrix.batch_stride))
        return layout

    def _create(self, kind: str, *arguments: int) -> c_void_p:
        made = c_void_p()
        self._call(f"{kind}Create", byref(made), *arguments)
        return made

    def _set(self, kind: str, target: c_void_p, attribute: int, value: Any) -> None:
        self._call(f"{kind}SetAttribute", target, attribute, byref(value), ctypes.sizeof(value))

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, f"cublasLt{name}")(*arguments):
            raise RuntimeError(f"cublasLt{name} failed with status {status}")
