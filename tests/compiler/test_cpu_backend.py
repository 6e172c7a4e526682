"""What is particular to the compiled back end: targets, threads, the cache, and the passes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import netrun
from netrun import compiler as ops
from netrun.backends import new_backend
from netrun.backends.cpu import CpuBackend, cache, jit, pool
from netrun.backends.cpu.codegen import generate
from netrun.backends.cpu.kernel import make_kernel
from netrun.backends.cpu.passes import plan_nests
from netrun.backends.cpu.runtime import runtime_module
from netrun.backends.cpu.schedule import make_schedule
from netrun.backends.cpu.target import neon
from netrun.compiler.gradient import gradients

from .random_nets import run_passes
from .running import normal, run, trace
from .test_primitives import matmul, recurrence

CONVNET = """force_backward: true
input: "x" input_shape { dim: [50, 3, 20, 20] }
layer { name: "a" type: "Convolution" bottom: "x" top: "a"
        convolution_param { num_output: 20 kernel_size: 5 } }
layer { name: "b" type: "Pooling" bottom: "a" top: "b" pooling_param { kernel_size: 3 stride: 2 } }
layer { name: "c" type: "InnerProduct" bottom: "b" top: "c" inner_product_param { num_output: 30 } }
"""
LSTM = """force_backward: true
input: "cont" input_shape { dim: [5, 21] } input: "x" input_shape { dim: [5, 21, 9] }
layer { name: "h" type: "LSTM" bottom: "x" bottom: "cont" top: "h"
        recurrent_param { num_output: 32 } }
"""


@pytest.fixture(autouse=True)
def _compiled(monkeypatch, _repeatable):
    monkeypatch.setenv("NETRUN_BACKEND", "compiled")


def python(code, **environment):
    command = [sys.executable, "-W", "ignore", "-c", code]
    return subprocess.run(
        command,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=True,
        timeout=120,
    ).stdout.strip()


@pytest.mark.parametrize(
    "triple", ["aarch64-unknown-linux-gnu", "arm64-apple-darwin", "aarch64-pc-windows-msvc"]
)
def test_neon_code_compiles_and_calls_no_library(triple):
    def formula(x, w, first):
        y = ops.log(1 + ops.exp(recurrence(x, w, first)))
        y = ops.reduce_max(ops.transpose(y, (2, 1, 0)), 1)
        return gradients([(y, ops.floor(y))], [x, w])

    target = neon(triple)
    function = trace(formula, normal(3, 9, 22), normal(22, 22), normal(9, 22))
    nests, layouts = plan_nests(function, target.lanes, 2)
    listing = ""
    for nest in nests:
        kernel, _ = make_kernel(nest, layouts, target.lanes, None)
        module = generate("kernel", kernel, make_schedule(kernel, target), target.lanes)
        listing += jit.assembly(module, target)
    instructions = {line.split()[0].split(".")[0] for line in listing.splitlines() if line.strip()}
    assert "fmla" in instructions
    assert instructions.isdisjoint(["bl", "blr"])
    assert "isb" in jit.assembly(runtime_module("runtime", target), target)


@pytest.mark.parametrize("text", [CONVNET, LSTM], ids=["convnet", "lstm"])
def test_the_bits_do_not_depend_on_the_number_of_threads(text, monkeypatch):
    results = []
    for threads in ("1", "2", "5"):
        monkeypatch.setenv("NETRUN_THREADS", threads)
        results.append(run_passes(text, 0))
    for name, alone in results[0].items():
        for other in results[1:]:
            assert_array_equal(other[name], alone)


def test_several_python_threads_can_run_at_once(monkeypatch):
    monkeypatch.setenv("NETRUN_THREADS", "2")
    pairs = [(normal(200, 100, seed=n), normal(100, 90, seed=n)) for n in range(12)]
    with ThreadPoolExecutor(4) as threads:
        for product, (a, b) in zip(
            threads.map(lambda p: run(matmul, *p), pairs), pairs, strict=True
        ):
            assert_allclose(product, a @ b, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("NETRUN_THREADS", "0", "not a number from 1"),
        ("NETRUN_THREADS", "two", "not a number from 1"),
        ("NETRUN_BACKEND", "fast", "unknown back end `fast`"),
    ],
)
def test_bad_settings_are_named(name, value, message, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(netrun.NetrunError, match=message):
        run(ops.exp, normal(3))


SCRIPT = """
import os, numpy as np, netrun
from netrun.backends.cpu import cache, jit
from netrun.proto import caffe_pb2
compiled, original = [], jit.compile_module
jit.compile_module = lambda *arguments: compiled.append(1) or original(*arguments)
spec = caffe_pb2.NetParameter(input=["x"], input_shape=[{"dim": [300, 1000]}])
spec.layer.add(name="y", type="Power", bottom=["x"], top=["y"], power_param={"scale": 2})
net = netrun.Net.from_message(spec, caffe_pb2.NetState())
total = lambda: int(net.forward(x=np.ones((300, 1000)))["y"].sum())
print(total(), bool(compiled), flush=True)
"""


def test_the_cache_spares_compiling_and_survives_damage(tmp_path):
    cache = str(tmp_path / "cache")
    assert python(SCRIPT, NETRUN_CACHE_DIR=cache) == "600000 True"
    assert python(SCRIPT, NETRUN_CACHE_DIR=cache) == "600000 False"
    for path in (tmp_path / "cache").iterdir():
        path.write_bytes(path.read_bytes()[:-40])
    assert python(SCRIPT, NETRUN_CACHE_DIR=cache) == "600000 True"


def test_the_cache_keeps_to_its_size_by_dropping_what_is_stale(tmp_path, monkeypatch):
    monkeypatch.setenv("NETRUN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MOST_BYTES", 10_000)
    (tmp_path / "notes").write_bytes(bytes(20_000))
    for number in range(40):
        cache.remembered(cache.name_for(str(number)), lambda: bytes(1000))
        os.utime(tmp_path / cache.name_for(str(number)), (number, number))
    assert len(list(tmp_path.iterdir())) == 1 + 9
    assert cache.remembered(cache.name_for("39"), bytes) == bytes(1000)


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    assert python(SCRIPT, NETRUN_CACHE_DIR=str(tmp_path / "file" / "cache")) == "600000 True"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_runs_nets():
    fork = "if os.fork(): os.wait()\nelse: print(total(), flush=True); os._exit(0)"
    assert python(SCRIPT + fork, NETRUN_THREADS="2").splitlines()[1] == "600000"


def test_the_callers_floating_point_mode_is_restored():
    run(ops.exp, normal(3))
    assert np.float32(1e-38) / np.float32(100) > 0


def test_an_epilogue_and_an_update_in_place_join_their_product():
    def formula(x, w, b, old):
        return old - 0.1 * ops.relu(matmul(x, w) + b)

    arrays = [normal(32, 40), normal(40, 64), normal(64), normal(32, 64)]
    expected = arrays[3] - 0.1 * np.maximum(arrays[0] @ arrays[1] + arrays[2], 0)
    function = trace(formula, *arrays, overwrites={0: 3})
    CpuBackend().compile(function).bind(arrays, arrays[3:])()
    assert_allclose(arrays[3], expected, atol=1e-5)
    computing = [nest for nest in plan_nests(function, 8, 1)[0] if len(nest.terms) > 1]
    assert [nest.totals for nest in computing] == [["dot"]]


def test_results_may_overwrite_what_other_results_read(backend):
    def formula(a, b, c):
        return b, a, ops.transpose(c, (1, 0))

    arrays = [normal(20, 20, seed=n) for n in range(3)]
    a, b, c = (x.copy() for x in arrays)
    function = trace(formula, *arrays, overwrites={0: 0, 1: 1, 2: 2})
    new_backend().compile(function).bind(arrays, arrays)()
    assert_array_equal(arrays, [b, a, c.T])


def test_work_on_steady_inputs_is_done_again_only_when_asked():
    x, w, y = normal(4, 16), normal(16), np.empty((4, 16), np.float32)
    function = trace(lambda x, w: x * ops.exp(w), x, w, steady=frozenset([1]))
    call = CpuBackend().compile(function).bind([x, w], [y])
    first = np.exp(w)
    call()
    x[...], w[...] = 2, 0
    call(refresh=False)
    assert_allclose(y[0], 2 * first, rtol=1e-6)
    call(refresh=True)
    assert_allclose(y, 2)


def test_scratch_memory_is_reused_along_a_chain():
    def chain(x, w):
        for _ in range(12):
            x = matmul(x, w)
        return x

    x = normal(256, 64)
    assert CpuBackend().compile(trace(chain, x, normal(64, 64))).program.arena_size < 4 * x.nbytes


def test_rows_are_added_to_a_table_in_place():
    def formula(table, rows, x):
        return table + gradients([(ops.gather(table, rows, 0), x)], [table])[0]

    table, rows, x = normal(50, 20), np.array([[7], [3], [7]], np.int32), normal(3, 20, seed=1)
    expected = table.copy()
    np.add.at(expected, rows[:, 0], x)
    executable = CpuBackend().compile(trace(formula, table, rows, x, overwrites={0: 0}))
    executable.bind([table, rows, x], [table])()
    assert_allclose(table, expected, atol=1e-6)
    assert executable.program.arena_size < table.nbytes


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        pytest.param({"cpu.max": "250000 100000\n"}, 3, id="cgroups-2"),
        pytest.param({"cpu.max": "max 100000\n"}, 8, id="cgroups-2-unlimited"),
        pytest.param({"cpu.max": "1600000 100000\n"}, 8, id="more-than-the-affinity"),
        pytest.param({"cpu/cpu.cfs_quota_us": "50000\n"}, 1, id="cgroups-1"),
        pytest.param({"cpu/cpu.cfs_quota_us": "-1\n"}, 8, id="cgroups-1-unlimited"),
        pytest.param({}, 8, id="no-container"),
    ],
)
def test_threads_follow_the_affinity_and_the_quota(files, threads, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in {"cpu/cpu.cfs_period_us": "100000\n", **files}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.delenv("NETRUN_THREADS", raising=False)
    monkeypatch.setattr(pool, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(8)), raising=False)
    assert pool.thread_count() == threads
