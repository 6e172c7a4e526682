"""The compiled CPU back end: loop nests to vector code through LLVM, run on a thread pool."""

from netrun.backends.cpu.executable import CpuBackend

__all__ = ["CpuBackend"]
