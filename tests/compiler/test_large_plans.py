"""Training steps that take the paths of large nets, and the plans of those nets themselves."""

from collections import Counter

import numpy as np
import pytest

import netrun
from netrun.backends.cpu import executable, regions
from netrun.backends.cpu.errands import plan_errands
from netrun.backends.cpu.kernel import make_kernel
from netrun.backends.cpu.passes import plan_nests
from netrun.backends.cpu.schedule import make_schedule
from netrun.backends.cpu.target import neon
from netrun.compiler import fusion, recomputing, winograd
from netrun.compiler.affine import positions
from netrun.compiler.nest import Region
from netrun.compiler.stages import lay_out_memory

from ..cuda.nets import lenet, make_solver, recurrent, residual, weights
from .random_nets import run_passes

TARGET = neon("aarch64-unknown-linux-gnu")


@pytest.mark.parametrize(
    "text",
    [residual(batch=6, size=10), residual(batch=16, planes=3), lenet(batch=12), recurrent()],
    ids=["residual", "thin", "lenet", "lstm"],
)
def test_recomputing_and_regions_change_no_result(text, tmp_path, monkeypatch):
    reference = make_solver(tmp_path, text)
    reference.step(2)
    monkeypatch.setenv("NETRUN_BACKEND", "compiled")
    monkeypatch.setenv("NETRUN_CACHE_DIR", str(tmp_path))
    for module in (recomputing, fusion):
        monkeypatch.setattr(module, "LARGE", 100)
    monkeypatch.setattr(recomputing, "LARGE_TOGETHER", 0)
    monkeypatch.setattr(regions, "SMALLEST_FLOATS", 16)
    monkeypatch.setattr(regions, "saving", lambda members, *rest: len(members))
    monkeypatch.setattr(winograd, "SMALLEST_PRODUCT", 0)
    monkeypatch.setattr(winograd, "DATA_COST", 0)
    results = []
    for threads in ("2", "3"):
        monkeypatch.setenv("NETRUN_THREADS", threads)
        solver = make_solver(tmp_path, text)
        solver.step(2)
        results.append(weights(solver))
    np.testing.assert_allclose(results[0], weights(reference), rtol=1e-3, atol=2e-5)
    np.testing.assert_array_equal(*results)


CONVOLUTION = """layer {{ name: "{0}" type: "Convolution" bottom: "x" top: "{0}"
                          convolution_param {{ num_output: 16 kernel_size: 3 pad: 1 }} }}"""
BEHIND_A_TRANSFORM = {
    "one-part-of-a-concat": CONVOLUTION.format("a")
    + CONVOLUTION.format("b")
    + """layer { name: "both" type: "Concat" bottom: "a" bottom: "b" top: "both" }
         layer { name: "y" type: "ReLU" bottom: "both" top: "y" }
         layer { name: "z" type: "Convolution" bottom: "y" top: "z"
                 convolution_param { num_output: 16 kernel_size: 1 } }""",
    "a-broadcast-gradient": CONVOLUTION.format("a")
    + """layer { name: "y" type: "Pooling" bottom: "a" top: "y"
                 pooling_param { pool: AVE global_pooling: true } }""",
}


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("name", BEHIND_A_TRANSFORM)
def test_what_follows_a_winograd_convolution(name, batch, tmp_path, monkeypatch):
    text = f'force_backward: true input: "x" input_shape {{ dim: [{batch}, 16, 12, 11] }}'
    expected = run_passes(text + BEHIND_A_TRANSFORM[name], 0)
    monkeypatch.setenv("NETRUN_BACKEND", "compiled")
    monkeypatch.setenv("NETRUN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(winograd, "SMALLEST_PRODUCT", 0)
    for cost in ("DATA_COST", "FILTER_COST"):
        monkeypatch.setattr(winograd, cost, 0)
    for blob, array in run_passes(text + BEHIND_A_TRANSFORM[name], 0).items():
        np.testing.assert_allclose(array, expected[blob], rtol=1e-4, atol=1e-3, err_msg=blob)


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Return the nests and layouts of a training step, without compiling it."""

    def planned(text, threads):
        class Found(Exception):
            pass

        def stop(function, *rest):
            raise Found(plan_nests(function, TARGET.lanes, threads))

        monkeypatch.setenv("NETRUN_BACKEND", "compiled")
        monkeypatch.setattr(executable, "compile_program", stop)
        with pytest.raises(Found) as found:
            make_solver(tmp_path, text).step(1)
        return found.value.args[0]

    return planned


@pytest.mark.parametrize(("batch", "planes", "size"), [(16, 64, 56), (128, 32, 32), (32, 256, 14)])
def test_a_large_net_has_tasks_for_64_cores(batch, planes, size, plan):
    nests, layouts = plan(residual(batch, planes, size), threads=64)
    work = shared = 0
    for nest in nests:
        kernel, _ = make_kernel(nest, layouts, TARGET.lanes, None)
        is_chunk = isinstance(nest.stage, Region)
        tasks = nest.stage.time.extent if is_chunk else make_schedule(kernel, TARGET).task_count
        own = positions(nest.axes) * len(nest.terms) * (tasks if is_chunk else 1)
        work, shared = work + own, shared + own / min(tasks, 64)
    assert work / shared > 56


def test_of_each_convolution_only_one_blob_lasts_until_the_backward_pass(plan):
    nests, _ = plan(residual(batch=256, planes=16, size=32), threads=2)
    blob = 256 * 16 * 32 * 32
    # Three results and the sum of two, and two gradients at a time.
    assert lay_out_memory(nests, lambda buffer: buffer.size).size < 6.5 * blob


def test_products_fetch_only_their_own_chunks_memory(plan):
    nests, layouts = plan(residual(batch=128, planes=32, size=32), threads=2)
    errands = plan_errands(nests, layouts, TARGET.lanes)
    assert errands
    for product, own in errands.items():
        assert "dot" in product.totals
        for buffer, start, stride, length, latest in own:
            floats = layouts[buffer].floats(buffer.size, TARGET.lanes)
            assert buffer not in product.stage.local
            # Windows reach a row or two into the padding around a blob.
            margin = 2 * 33 * TARGET.lanes
            assert length <= stride + 2 * margin
            assert -margin <= start <= latest <= floats - length + margin


def test_a_transforms_slabs_fall_into_different_cache_sets(plan):
    nests, layouts = plan(residual(batch=128, planes=32, size=32), threads=2)
    transforms = [(nest, buffer) for nest in nests for buffer in nest.slab_depths]
    assert transforms
    for nest, buffer in transforms:
        own = {access for access in nest.accesses if access.buffer is buffer}
        offsets = [layouts[buffer].locate(access, TARGET.lanes).linear.offset for access in own]
        sets = Counter(offset // 16 % 64 for offset in offsets if buffer.size > 8192)
        assert max(sets.values(), default=0) <= 4


def test_only_shapes_that_keep_changing_are_left_uncompiled(make_net, monkeypatch):
    monkeypatch.setenv("NETRUN_BACKEND", "compiled")
    compiled, original = [], executable.compile_program
    monkeypatch.setattr(
        executable, "compile_program", lambda *x: compiled.append(1) or original(*x)
    )
    net = make_net('layer { name: "y" type: "TanH" bottom: "x" top: "y" }', netrun.TEST, x=(1,))
    counts = []
    for size in (1, 2, 3, 4, 3, 5, 5, 5, 5, 1):
        x = np.linspace(-1, 1, size)
        net.blobs["x"].reshape(size)
        np.testing.assert_allclose(net.forward(x=x)["y"], np.tanh(x), atol=1e-6)
        counts.append(len(compiled))
    assert counts == [1, 2, 2, 2, 2, 2, 2, 3, 3, 3]
