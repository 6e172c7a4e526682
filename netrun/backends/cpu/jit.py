"""LLVM text to machine code in this process."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Mapping

import llvmlite.binding as llvm

from netrun.backends.cpu import cache
from netrun.backends.cpu.target import Target, host_target

_lock = threading.RLock()


class Library:
    """Functions that are ready to call. Their code is freed with the library."""

    def __init__(self, objects: Mapping[str, bytes]) -> None:
        """Load object code, given by the name of the function that each piece defines."""
        with _lock:
            # The engine takes over the machine that it is given, so it gets one of its own.
            machine = _machine.__wrapped__(host_target())
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
            for code in objects.values():
                engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            self.addresses: dict[str, int] = {x: engine.get_function_address(x) for x in objects}
        weakref.finalize(self, _close, engine).atexit = False


@functools.cache
def load_for_good(description: str, generate: Callable[[str, Target], str], target: Target) -> int:
    """Return the address of the function that `generate(name, target)` defines."""
    name = cache.name_for(f"{target} {description}")
    library = Library(
        {name: cache.remembered(name, lambda: compile_module(generate(name, target), target))}
    )
    # Worker threads are still inside such code when the interpreter exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    return library.addresses[name]


def compile_module(text: str, target: Target) -> bytes:
    """Return object code."""
    with _lock:
        code: bytes = _machine(target).emit_object(_optimised(text, target))
    return code


def assembly(text: str, target: Target) -> str:
    listing: str = _machine(target).emit_assembly(_optimised(text, target))
    return listing


def _optimised(text: str, target: Target) -> llvm.ModuleRef:
    machine = _machine(target)
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    # The generator has already tiled, unrolled and vectorised. What is left is tidying up.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)))
    return module


@functools.cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, jit=True
    )


def _close(engine: llvm.ExecutionEngine) -> None:
    with _lock:
        engine.close()


if hasattr(os, "register_at_fork"):
    # A child must not inherit LLVM in the middle of another thread's work.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
