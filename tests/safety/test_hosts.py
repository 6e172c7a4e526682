"""Compiled nets in threads, in other processes and in a notebook, and the cache that they share."""

import gc
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import netrun
from netrun.backends.cpu.cache import remembered

from .mutations import DATA, DROPOUT, HEAD, SOLVER, new_solver, write_databases

NET = """input: "x" input_shape { dim: [200, 300] }
layer { name: "y" type: "InnerProduct" bottom: "x" top: "y"
        inner_product_param { num_output: 100 weight_filler { value: 1 } } }
"""
SCRIPT = """
import numpy as np, netrun
net = netrun.Net("net.prototxt", netrun.TEST)
def total(n):
    return int(net.forward(x=np.full((200, 300), n))["y"][-1, -1])
"""
posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX")


@pytest.fixture(autouse=True)
def _compiled(monkeypatch, _repeatable, _in_a_new_folder):
    monkeypatch.setenv("NETRUN_BACKEND", "compiled")
    monkeypatch.setenv("NETRUN_THREADS", "2")
    Path("net.prototxt").write_text(NET)


def test_each_thread_runs_its_own_net_on_shared_weights():
    trained = netrun.Net("net.prototxt", netrun.TEST)
    weights = np.random.default_rng(0).normal(size=(100, 300))
    trained.params["y"][0].data[...] = weights

    def work(seed):
        net = netrun.Net("net.prototxt", netrun.TEST)
        net.share_with(trained)
        for x in np.random.default_rng(seed).normal(size=(5, 200, 300)):
            assert_allclose(net.forward(x=x)["y"], x @ weights.T, atol=1e-3)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(8)))


def test_threads_take_turns_with_one_net():
    net = netrun.Net("net.prototxt", netrun.TEST)

    def total(n):
        return set(net.forward_all(x=np.full((600, 300), n))["y"].flat)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(total, range(12))) == [{300 * n} for n in range(12)]


@pytest.mark.parametrize("method", [pytest.param("fork", marks=posix), "spawn"])
def test_a_pool_of_processes_runs_a_net_that_their_parent_has_run(method, start):
    Path("script.py").write_text(
        f"{SCRIPT}\nif __name__ == '__main__':\n"
        "    import multiprocessing\n"
        "    total(0)\n"
        f"    with multiprocessing.get_context('{method}').Pool(2) as pool:\n"
        "        print(pool.map(total, [1, 2, 3]), total(4))\n"
    )
    output, _ = start("-W", "ignore", "script.py").communicate(timeout=300)
    assert output == "[300, 600, 900] 1200\n"


@posix
def test_a_notebook_outlives_a_mistake():
    pytest.importorskip("ipykernel")
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", ip="kernel")
    manager.start_kernel(env=os.environ | {"IPYTHONDIR": "ipython"})
    client, cells = manager.client(), [SCRIPT, "net.forward(x=[1])", "assert total(2) == 600"]
    try:
        client.start_channels()
        client.wait_for_ready(300)
        replies = [client.execute_interactive(cell, timeout=300)["content"] for cell in cells]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert [reply.get("ename") for reply in replies] == [None, "NetrunError", None]


def test_a_dropped_solver_frees_its_memory():
    write_databases()
    solver = new_solver(SOLVER + DATA + DROPOUT + HEAD)
    solver.step(2)
    owners = [weakref.ref(blob.data.base) for blob in solver.net.params["fit"]]
    del solver
    gc.collect()
    assert [owner() for owner in owners] == [None, None]


def test_processes_fill_one_cache_at_once(start, tmp_path):
    cache = tmp_path / "cache"
    script = SCRIPT + "print(total(2))"
    children = [start("-c", script, NETRUN_CACHE_DIR=str(cache)) for _ in range(3)]
    assert [child.communicate(timeout=300)[0] for child in children] == ["600\n"] * 3
    assert {path.name[:7] for path in cache.iterdir()} == {"netrun_"}


@posix
@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "other_owner", "is_loaded"),
    [
        pytest.param(0o700, 0o600, False, True, id="private"),
        pytest.param(0o755, 0o644, False, True, id="others-can-only-read"),
        pytest.param(0o770, 0o600, False, False, id="group-can-write"),
        pytest.param(0o1777, 0o600, False, False, id="all-can-write"),
        pytest.param(0o755, 0o666, False, False, id="file-is-open-to-all"),
        pytest.param(0o700, 0o600, True, False, id="another-users"),
    ],
)
def test_only_private_code_is_loaded(folder_mode, file_mode, other_owner, is_loaded, monkeypatch):
    cache, compiled = Path("cache").absolute(), []
    monkeypatch.setenv("NETRUN_CACHE_DIR", str(cache))

    def load():
        remembered("entry", lambda: compiled.append(1))

    load()
    (entry,) = cache.iterdir()
    assert (cache.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    cache.chmod(folder_mode)
    entry.chmod(file_mode)
    if other_owner:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    load()
    assert len(compiled) == (1 if is_loaded else 2)
