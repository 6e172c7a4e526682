"""What all nets on one GPU share: a stream, the loaded kernels and the libraries."""

from __future__ import annotations

import functools
import hashlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import cupy

from netrun.backends.cuda import toolkit
from netrun.backends.cuda.cublaslt import CublasLt
from netrun.backends.cuda.cudnn import Cudnn
from netrun.backends.cuda.plans import LibraryPlan
from netrun.errors import NetrunError
from netrun.logs import log

KERNEL_NAME = "KERNEL"
"""Stands for a kernel's name in its source."""
OUT_OF_MEMORY = 2
"""The status of both the runtime and the driver."""

_FAILURES = (
    cupy.cuda.memory.OutOfMemoryError,
    cupy.cuda.runtime.CUDARuntimeError,
    cupy.cuda.driver.CUDADriverError,
    cupy.cuda.compiler.CompileException,
)
_Library = TypeVar("_Library")
_opening = threading.Lock()
_gpus: dict[int, Gpu] = {}


class Gpu:
    def __init__(self, number: int) -> None:
        self.number = number
        self._lock = threading.RLock()
        self._kernels: dict[str, Any] = {}
        self.plans: dict[Hashable, LibraryPlan | None] = {}
        """What has been chosen for each of the libraries' calls, or None if nothing will do."""
        with self._explaining_errors():
            # For good, as in Caffe: each return to GPU 0 would need a context, and memory, there.
            cupy.cuda.Device(number).use()
            # A blocking stream keeps order with the default one, on which other libraries work.
            self.stream = cupy.cuda.Stream(non_blocking=False)
            self.copy_stream = cupy.cuda.Stream(non_blocking=True)
            self._capture_stream = cupy.cuda.Stream(non_blocking=True)
        name = cupy.cuda.runtime.getDeviceProperties(number)["name"].decode()
        log.info("GPU %d: %s", number, name)
        log.info("Precision: %s", toolkit.describe_precision())

    @staticmethod
    def numbered(number: int) -> Gpu:
        with _opening:
            if number not in _gpus:
                toolkit.check_device(number)
                _gpus[number] = Gpu(number)
            return _gpus[number]

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make CuPy work on this GPU and its stream, for this thread alone."""
        with self._explaining_errors(), self._lock, cupy.cuda.Device(self.number), self.stream:
            yield

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            if isinstance(error, MemoryError) or getattr(error, "status", None) == OUT_OF_MEMORY:
                raise NetrunError(
                    f"GPU {self.number} is full. {error}",
                    help="lower `batch_size`, and raise `iter_size` to keep the same results",
                ) from None
            raise NetrunError(
                f"GPU {self.number} has failed: {error}",
                help="check `nvidia-smi`. A process cannot use a GPU if its parent did so before "
                "`fork`. NETRUN_BACKEND=array avoids netrun's own kernels",
            ) from error

    def finish(self) -> None:
        with self.active():
            self.stream.synchronize()

    def load(self, sources: Sequence[str]) -> list[Any]:
        """Return the kernel of each source. The new ones are compiled together."""
        names = ["netrun_" + hashlib.sha256(source.encode()).hexdigest()[:24] for source in sources]
        new = {n: s for n, s in zip(names, sources, strict=True) if n not in self._kernels}
        if new:
            code = "\n".join(source.replace(KERNEL_NAME, name) for name, source in new.items())
            # A value that two kernels compute must be rounded alike in both.
            module = cupy.RawModule(code=code, options=("--fmad=false",))
            self._kernels.update((name, module.get_function(name)) for name in new)
        return [self._kernels[name] for name in names]

    def capture(self, launch: Callable[[], None]) -> Any:
        """Return what `launch` puts on the current stream as a graph, or None if that fails."""
        try:
            with self._capture_stream as stream, cupy.cuda.using_allocator(_refuse_allocation):
                stream.begin_capture()
                try:
                    launch()
                finally:
                    graph = stream.end_capture()
        except RuntimeError as error:
            # A library may refuse, and another thread spoils it by waiting for the whole GPU.
            log.warning("A pass cannot become a CUDA graph, and will be slower: %s", error)
            return None
        return graph

    @functools.cached_property
    def cublas(self) -> CublasLt | None:
        return _optional(CublasLt, "cuBLASLt", "products")

    @functools.cached_property
    def cudnn(self) -> Cudnn | None:
        return _optional(Cudnn, "cuDNN", "convolutions")


def _optional(library: Callable[[], _Library], name: str, work: str) -> _Library | None:
    try:
        return library()
    except (ImportError, OSError, RuntimeError) as error:
        problem = f"{name} does not load, so large {work} will be slow: {error}"
        log.warning("%s", NetrunError(problem, help=toolkit.INSTALL))
        return None


def _refuse_allocation(size: int) -> NoReturn:
    # The pool would take the memory back while the graph still held its address.
    raise RuntimeError(f"{size} bytes were allocated while a graph was being captured")
