"""The processor that code is generated for. Instruction sets differ only in these numbers."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

import llvmlite.binding as llvm

from netrun.errors import NetrunError


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    lanes: int
    """Floats in a vector."""
    registers: int
    """Vector registers."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")


# From the widest down: name -> (the feature that it needs, LLVM's processor, lanes, registers).
X86_LEVELS = {
    "avx512": ("avx512dq", "x86-64-v4", 16, 32),
    "avx2": ("avx2", "x86-64-v3", 8, 16),
    "sse2": ("sse2", "x86-64", 4, 16),
}


def neon(triple: str, cpu: str = "generic", features: str = "+neon") -> Target:
    return Target(triple, cpu, features, lanes=4, registers=32)


def host_target() -> Target:
    """Return this machine, held to the instruction set that NETRUN_ISA names, if it names one."""
    return _host_target(os.environ.get("NETRUN_ISA", "").strip().lower())


@functools.cache
def _host_target(level: str) -> Target:
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    try:
        present = llvm.get_host_cpu_features()
    except RuntimeError:
        # LLVM cannot list them on every system. The processor's name then implies them.
        present = llvm.FeatureMap()
    if not triple.startswith("x86_64"):
        return neon(triple, cpu, present.flatten())
    levels = [name for name, (feature, *_) in X86_LEVELS.items() if present.get(feature)]
    if not level:
        return Target(triple, cpu, present.flatten(), *X86_LEVELS[(levels or ["sse2"])[0]][2:])
    if level not in levels:
        raise NetrunError(
            f"NETRUN_ISA asks for `{level}`, which this processor lacks",
            help=f"it has {', '.join(levels)}",
        )
    _, generic, lanes, registers = X86_LEVELS[level]
    return Target(triple, generic, "", lanes, registers)
