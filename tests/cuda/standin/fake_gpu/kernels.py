"""Runs CUDA C on the CPU, and checks each launch against the kernel's declaration."""

import ctypes
import functools
import itertools
import operator
import re

import numpy as np

from fake_gpu import Misuse, current_device, machine, require, require_device
from fake_gpu.arrays import ndarray
from fake_gpu.memory import MemoryPointer, block_at
from fake_gpu.native import HERE, CompileException, build
from fake_gpu.streams import queue_for

KERNEL = re.compile(
    r'extern\s+"C"\s+__global__\s+void\s+(?:__launch_bounds__\((\d+)[^)]*\)\s*)?(\w+)\s*\(([^)]*)\)'
)
SHARED = re.compile(r"__shared__([^;]*);")
SCALARS = {
    "float": np.float32,
    "double": np.float64,
    "int": np.int32,
    "unsigned": np.uint32,
    "unsigned int": np.uint32,
    "long long": np.int64,
    "unsigned long long": np.uint64,
    "bool": np.bool_,
}
ALIGNMENTS = {"float4": 16, "float2": 8} | {c: np.dtype(t).itemsize for c, t in SCALARS.items()}
_launch_numbers = itertools.count()


@functools.cache
def _scheduler():
    library = ctypes.CDLL(build((HERE / "scheduler.cpp").read_text(), "-O2"))
    library.launch.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_uint]
    library.launch.restype = ctypes.c_char_p
    return library


def _types(parameters):
    """Return the C types in a parameter list, without names and qualifiers."""
    bare = re.sub(r"\b(const|volatile|__restrict__|void(?=\s*$))\b", "", parameters)
    return [" ".join(re.findall(r"\w+|\*", text)[:-1]) for text in bare.split(",") if text.strip()]


def _declare_shared(match):
    declarators = re.sub(r"\[[^]]*\]", "", match[1]).split(",")
    names = [re.findall(r"\w+", text)[-1] for text in declarators]
    return f"static{match[1]};" + "".join(f" standin::share(&{x}, sizeof {x});" for x in names)


def _entry(name, types):
    """Return a function that calls the kernel with arguments from 8-byte slots."""
    arguments = ", ".join(f"*({kind}*)(slots + {8 * n})" for n, kind in enumerate(types))
    head = f'extern "C" __attribute__((visibility("default"))) void enter_{name}(char* slots)'
    return f"{head} {{ {name}({arguments}); }}"


class RawModule:
    def __init__(self, *, code, options=()):
        if not isinstance(options, tuple):
            raise TypeError("options must be a tuple")
        self.code, self.options, self._library = code, options, None
        self._kernels = {
            name: (int(bound or 1024), _types(parameters))
            for bound, name, parameters in KERNEL.findall(code)
        }

    def compile(self):
        current_device()
        if self._library:
            return
        if re.search(r"^\s*#\s*include", self.code, re.MULTILINE):
            raise CompileException("NVRTC has no standard headers")
        machine.sources.append(self.code)
        entries = [_entry(name, types) for name, (_, types) in self._kernels.items()]
        code = SHARED.sub(_declare_shared, self.code)
        source = "\n".join([(HERE / "cuda_c.h").read_text(), "#line 1", code, *entries])
        self._library = ctypes.CDLL(build(source, "-fvisibility=hidden", _scheduler()._name))

    def get_function(self, name):
        self.compile()
        require(name in self._kernels, f"the module has no kernel `{name}`")
        return RawKernel(name, self._library[f"enter_{name}"], *self._kernels[name])


class RawKernel:
    def __init__(self, name, entry, most_threads, types):
        self.name, self._entry, self._most_threads, self._types = name, entry, most_threads, types
        self._device = current_device()

    def __call__(self, grid, block, args, *, stream=None):
        require_device(self._device, "a kernel")
        sizes = self._sizes(grid, block)
        count = len(self._types)
        require(len(args) == count, f"`{self.name}` takes {count} arguments, not {len(args)}")
        blocks = set()
        values = [self._value(n, argument, blocks) for n, argument in enumerate(args)]
        slots = b"".join(value.tobytes().ljust(8, b"\0") for value in values)

        def work():
            fault = _scheduler().launch(self._entry, slots, sizes, next(_launch_numbers))
            if fault or any(block.overrun() for block in blocks):
                why = fault.decode() if fault else "a write outside an allocation"
                raise Misuse(f"in `{self.name}`: {why}")

        machine.kernel_launches += 1
        queue_for(stream).submit(work, blocks)

    def _sizes(self, grid, block):
        if not isinstance(grid, tuple) or not isinstance(block, tuple):
            raise TypeError("the grid and the block must be tuples")
        sizes = [operator.index(n) for shape in (grid, block) for n in (*shape, 1, 1)[:3]]
        limits = [2**31 - 1, 65535, 65535, min(1024, self._most_threads), 1, 1]
        fits = all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True))
        require(fits, f"`{self.name}` cannot be launched with grid {grid} and block {block}")
        return (ctypes.c_uint * 6)(*sizes)

    def _value(self, number, argument, blocks):
        """CuPy passes the bytes of whatever it is given, so the type must be exactly right."""
        kind, what = self._types[number], f"argument {number} of `{self.name}`"
        if isinstance(argument, ndarray):
            require(argument.flags.c_contiguous, f"{what} is not contiguous")
            argument = argument.data
        if isinstance(argument, MemoryPointer):
            argument = np.uint64(argument.ptr)
        pointer = kind.endswith("*")
        right = isinstance(argument, np.uint64 if pointer else SCALARS[kind])
        require(right, f"{what} is `{kind}`, but got {type(argument).__name__}")
        if pointer and (address := int(argument)):
            blocks.add(block_at(address, what=what))
            require(address % ALIGNMENTS.get(kind[:-2], 1) == 0, f"{what} is misaligned")
        return argument
