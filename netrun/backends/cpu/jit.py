"""LLVM text to machine code in this process, by way of a cache on disk."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import stat
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import llvmlite.binding as llvm
import platformdirs

from netrun.backends.cpu.target import Target, host_target
from netrun.logs import log

_lock = threading.Lock()
_addresses: dict[str, int] = {}


def load(description: str, target: Target, generate: Callable[[str], str]) -> int:
    """Return the address of the function that `generate(name)` defines.

    `description` must differ wherever the code does: while it is known, `generate` is not called.
    """
    key = f"{_compiler_version()} {target} {description}"
    name = "netrun_" + hashlib.sha256(key.encode()).hexdigest()[:40]
    with _lock:
        if name not in _addresses:
            code = _read_cache(name)
            if code is None:
                code = compile_module(generate(name), target)
                _write_cache(name, code)
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _addresses[name] = _engine().get_function_address(name)
        return _addresses[name]


def compile_module(text: str, target: Target) -> bytes:
    """Return object code."""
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


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    # The engine takes over the machine that it is given, so it gets one of its own.
    machine = _machine.__wrapped__(host_target())
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    # Never freed, because worker threads are still inside its code when the interpreter exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


@functools.cache
def _compiler_version() -> str:
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), here.parents[1] / "compiler" / "scalar_ops.py"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    return f"{digest.hexdigest()} {llvm.llvm_version_info}"


def cache_folder() -> Path:
    return Path(os.environ.get("NETRUN_CACHE_DIR") or platformdirs.user_cache_dir("netrun", False))


def _read_cache(name: str) -> bytes | None:
    """Return cached code, unless it is missing or damaged: a bad cache only costs time."""
    with contextlib.suppress(OSError):
        path = cache_folder() / name
        if _may_use(path.parent):
            with path.open("rb") as file:
                digest, code = file.read(32), file.read()
                # The open file is asked too, since the folder may have been swapped meanwhile.
                if _is_private(os.fstat(file.fileno())) and digest == _digest(name, code):
                    return code
    return None


def _write_cache(name: str, code: bytes) -> None:
    folder = cache_folder()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _may_use(folder):
            descriptor, draft = tempfile.mkstemp(dir=folder)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(_digest(name, code) + code)
                Path(draft).replace(folder / name)
            finally:
                Path(draft).unlink(missing_ok=True)


def _may_use(folder: Path) -> bool:
    """Whoever can write to the cache chooses the code that this process runs."""
    if not (private := _is_private(folder.stat())):
        _warn_of_shared(folder)
    return private


def _is_private(status: os.stat_result) -> bool:
    if sys.platform == "win32":
        return True  # The modes say nothing there: the profile's access list guards the folder.
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@functools.cache
def _warn_of_shared(folder: Path) -> None:
    log.warning(
        "Kernels are not cached, because other users can write to `%s`. "
        "Set NETRUN_CACHE_DIR to a folder of your own with the mode 700.",
        folder,
    )


def _digest(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


if hasattr(os, "register_at_fork"):
    # A child must not inherit LLVM in the middle of another thread's work.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
