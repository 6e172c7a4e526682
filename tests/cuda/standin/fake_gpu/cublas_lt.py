"""cuBLASLt for float32: a shared library whose functions call back into this module."""

import ctypes
import functools
import itertools
import sys
import traceback
from ctypes import c_float, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p

import numpy as np

from fake_gpu import current_device, machine, require, require_device, to_tf32
from fake_gpu.memory import POISON, bytes_at, floats_at
from fake_gpu.native import build
from fake_gpu.streams import queue_of

INVALID_VALUE, NOT_SUPPORTED = 7, 15
COMPUTE_32F, COMPUTE_32F_PEDANTIC, COMPUTE_32F_FAST_TF32, REAL_32F = 68, 69, 77, 0
WORKSPACES = [4096, 1024, 0, 0]  # The bytes that each algorithm needs.

ATTRIBUTES = {
    "MatmulDesc": {3: ("transa", c_int32), 4: ("transb", c_int32)},
    "MatrixLayout": {5: ("batch", c_int32), 6: ("batch_stride", c_int64)},
    "MatmulPreference": {1: ("workspace", c_uint64)}
    | {number: (name, c_uint32) for number, name in enumerate("ABCD", 5)},
}


class Algorithm(ctypes.Structure):
    """Opaque to the caller: 8 words."""

    _fields_ = [
        *[(name, c_uint64) for name in ["problem", "rank", "workspace", *"ABCD"]],
        ("unused", c_uint64),
    ]


class HeuristicResult(ctypes.Structure):
    _fields_ = [
        ("algorithm", Algorithm),
        ("workspace", c_size_t),
        ("state", c_int32),
        ("waves", c_float),
        ("reserved", c_int32 * 4),
    ]


_objects = {}
_handles = itertools.count(0x7100_0000_0000, 64)


def _create(kind, out, **fields):
    handle = c_void_p.from_address(out).value = next(_handles)
    _objects[kind, handle] = fields


def _get(kind, handle):
    require((kind, handle) in _objects, f"{handle:#x} is no live {kind}")
    return _objects[kind, handle]


def _destroy(kind, handle):
    _get(kind, handle)
    del _objects[kind, handle]


def _set_attribute(kind, handle, number, address, size):
    name, ctype = ATTRIBUTES[kind][number]
    require(size == ctypes.sizeof(ctype), f"`{name}` has {ctypes.sizeof(ctype)} bytes, not {size}")
    _get(kind, handle)[name] = ctype.from_address(address).value


def _create_operation(out, compute, scale):
    known = compute in (COMPUTE_32F, COMPUTE_32F_PEDANTIC, COMPUTE_32F_FAST_TF32)
    require(known and scale == REAL_32F, "the types are not float32")
    _create("MatmulDesc", out, compute=compute, transa=0, transb=0)


def _create_layout(out, dtype, rows, columns, lead):
    require(dtype == REAL_32F, "the type is not float32")
    _create("MatrixLayout", out, rows=rows, columns=columns, lead=lead, batch=1, batch_stride=0)


def _problem(handle, operation, *layouts):
    """Check the descriptors. Return them, and a number that tells this problem from others."""
    require_device(_get("Handle", handle)["device"], "a cuBLASLt handle")
    operation, layouts = _get("MatmulDesc", operation), [_get("MatrixLayout", x) for x in layouts]
    for layout in layouts:
        require(0 < layout["rows"] <= layout["lead"], f"bad leading dimension in {layout}")
        require(layout["batch"] == layouts[0]["batch"] > 0, "the batch counts differ")
    a, b, c, d = ((layout["rows"], layout["columns"]) for layout in layouts)
    (m, k), (depth, n) = (
        a[:: -1 if operation["transa"] else 1],
        b[:: -1 if operation["transb"] else 1],
    )
    require(k == depth and c == d == (m, n), f"shapes {a}, {b}, {c} and {d} make no product")
    return operation, layouts, hash(repr([operation, layouts])) % 2**64


def _heuristic(handle, operation, a, b, c, d, preference, wanted, results, found):
    *_, problem = _problem(handle, operation, a, b, c, d)
    limits = _get("MatmulPreference", preference)
    require(wanted > 0, "no algorithm is asked for")
    sizes = [size for size in WORKSPACES if size <= limits["workspace"] and not machine.no_plans]
    for rank, size in enumerate(sizes[:wanted]):
        algorithm = Algorithm(problem, rank, size, *(limits[name] for name in "ABCD"))
        (HeuristicResult * wanted).from_address(results)[rank] = HeuristicResult(algorithm, size)
    c_int32.from_address(found).value = len(sizes[:wanted])
    return 0 if sizes else NOT_SUPPORTED


def _matrices(address, layout, name):
    shape = layout["batch"], layout["rows"], layout["columns"]
    return floats_at(address, shape, (layout["batch_stride"], 1, layout["lead"]), f"matrix {name}")


def _matmul(
    handle, operation, alpha, a, la, b, lb, beta, c, lc, d, ld, chosen, space, size, stream
):
    operation, layouts, problem = _problem(handle, operation, la, lb, lc, ld)
    algorithm = Algorithm.from_address(chosen) if chosen else Algorithm(problem, 0, 0, 4, 4, 4, 4)
    require(algorithm.problem == problem, "the algorithm was chosen for another problem")
    for name, address in zip("ABCD", (a, b, c, d), strict=True):
        require(address % getattr(algorithm, name) == 0, f"{name} is less aligned than promised")
    require(size >= algorithm.workspace and space % 256 == 0, "the workspace is small or unaligned")
    operands = list(map(_matrices, (a, b, c, d), layouts, "ABCD"))
    operands += [bytes_at(space, size, "the workspace")] if size else []
    (a, b, c, d, *workspace), blocks = zip(*operands, strict=True)
    a, b = (x.swapaxes(1, 2) if operation[t] else x for x, t in [(a, "transa"), (b, "transb")])
    alpha, beta = (c_float.from_address(address).value for address in (alpha, beta))
    read = to_tf32 if operation["compute"] == COMPUTE_32F_FAST_TF32 else np.ascontiguousarray
    rank, used = algorithm.rank, algorithm.workspace

    @np.errstate(all="ignore")
    def work():
        for scratch in workspace:
            scratch[:used] = POISON
        product = machine.plan_result(rank, alpha * (read(a) @ read(b)))
        d[...] = product + beta * c if beta else product

    machine.library_calls += 1
    queue_of(stream).submit(work, blocks)


# Each function's parameters, as the header has them: i is a 32-bit enum or int, and w is 64 bits.
FUNCTIONS = {
    "Create": ("w", lambda out: _create("Handle", out, device=current_device())),
    "Destroy": ("w", functools.partial(_destroy, "Handle")),
    "GetVersion": ("", lambda: 130100),
    "MatmulDescCreate": ("wii", _create_operation),
    "MatrixLayoutCreate": ("wiwww", _create_layout),
    "MatmulPreferenceCreate": (
        "w",
        lambda out: _create("MatmulPreference", out, workspace=0, **dict.fromkeys("ABCD", 256)),
    ),
    "MatmulAlgoGetHeuristic": ("wwwwwwwiww", _heuristic),
    "Matmul": ("w" * 16, _matmul),
}
for _kind in ATTRIBUTES:
    FUNCTIONS[f"{_kind}SetAttribute"] = "wiww", functools.partial(_set_attribute, _kind)
    FUNCTIONS[f"{_kind}Destroy"] = "w", functools.partial(_destroy, _kind)


@ctypes.CFUNCTYPE(c_int32, ctypes.c_char_p, ctypes.POINTER(c_uint64))
def _dispatch(name, arguments):
    parameters, function = FUNCTIONS[name.decode()]
    try:
        return function(*arguments[: len(parameters)]) or 0
    except Exception:
        # Only a status can cross the C interface.
        traceback.print_exc(file=sys.stderr)
        return INVALID_VALUE


def _export(name, parameters):
    declared = ", ".join(f"{code} x{n}" for n, code in enumerate(parameters))
    values = "".join(f"x{n}, " for n in range(len(parameters)))
    body = f'w values[] = {{{values}0}}; return dispatch("{name}", values);'
    return f'extern "C" w cublasLt{name}({declared}) {{ {body} }}'


@functools.cache
def library_path():
    head = "typedef unsigned i; typedef unsigned long w; int (*dispatch)(const char*, w*);"
    exports = [_export(name, parameters) for name, (parameters, _) in FUNCTIONS.items()]
    path = build("\n".join([head, *exports]))
    c_void_p.in_dll(ctypes.CDLL(path), "dispatch").value = ctypes.cast(_dispatch, c_void_p).value
    return path
