"""The stand-in computes what a GPU computes, and catches the faults that are planted here."""

import ctypes
import subprocess
import sys
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

X = np.arange(120, dtype=np.float32)
ROW_SUMS = X.reshape(2, 60).sum(1)
SUM = """
extern "C" __global__ void __launch_bounds__(64) sum(const float* __restrict__ x, float* y, int n) {
  __shared__ float part[64], unused;
  int t = threadIdx.x;
  part[t] = t < n ? x[blockIdx.y * n + t] : 0;
  for (int step = 32; step; step /= 2) {
    __syncthreads();
    if (t < step) part[t] += part[t + step];
  }
  if (t == 0) y[blockIdx.y] = part[0];
}
"""


class Rig:
    """Sums the rows of X, on a stream."""

    def __init__(self, cupy, source=SUM):
        self.cupy, self.stream = cupy, cupy.cuda.Stream(non_blocking=True)
        self.kernel = cupy.RawModule(code=source).get_function("sum")
        with self.stream:
            self.x, self.y = cupy.asarray(X), cupy.empty(2, "float32")

    def launch(self, x=None, n=None, block=64):
        with self.stream:
            x = np.uint64(self.x.data.ptr) if x is None else x
            self.kernel((1, 2), (block,), (x, self.y, n or np.int32(60)))
        return self

    def capture(self, action):
        with self.stream:
            self.stream.begin_capture()
            try:
                action()
            finally:
                graph = self.stream.end_capture()
        return graph

    def result(self):
        return self.y.get(self.stream)


def test_a_kernel_runs_directly_and_in_a_graph(gpu):
    rig = Rig(gpu)
    assert_array_equal(rig.launch().result(), ROW_SUMS)
    graph = rig.capture(rig.launch)
    rig.x.set(2 * X, rig.stream)
    graph.launch(rig.stream)
    assert_array_equal(rig.result(), 2 * ROW_SUMS)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        pytest.param("__syncthreads();", "", id="missing-barrier"),
        pytest.param("part[t] = t < n ?", "if (t < n) part[t] = t < n ?", id="unset-shared-memory"),
        pytest.param("n + t]", "n + t + 1]", id="read-just-past-the-end"),
        pytest.param("t == 0", "t == 0 && blockIdx.y", id="output-not-written"),
    ],
)
def test_a_faulty_kernel_gives_a_wrong_result(gpu, standin, right, wrong):
    assert not np.allclose(Rig(gpu, SUM.replace(right, wrong)).launch().result(), ROW_SUMS)


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("__syncthreads();", "if (t < step) __syncthreads();", "same barrier"),
        ("y[blockIdx.y]", "y[blockIdx.y + 1]", "write outside"),
        ("n + t]", "n + t + 256]", "outside any allocation"),
        ("part[64]", "part[13000]", "48 KB"),
    ],
)
def test_a_faulty_kernel_is_stopped(gpu, standin, right, wrong, complaint):
    with pytest.raises(AssertionError, match=complaint):
        Rig(gpu, SUM.replace(right, wrong)).launch().result()
    assert_array_equal(Rig(gpu).launch().result(), ROW_SUMS)


def launch_after_free(rig):
    graph = rig.capture(rig.launch)
    del rig.x
    graph.launch(rig.stream)


def use_on_another_device(rig):
    with rig.cupy.cuda.Device(1):
        rig.x + 1


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda rig: np.asarray(rig.x), "Implicit conversion"),
        (lambda rig: rig.x + X, "Unsupported type"),
        (lambda rig: rig.x.set(X.astype(float)), "float32"),
        (lambda rig: rig.launch(n=60), "is `int`, but got int"),
        (lambda rig: rig.launch(n=np.float32(60)), "is `int`, but got float32"),
        (lambda rig: rig.launch(x=np.uint64(X.ctypes.data)), "not in live device memory"),
        (lambda rig: rig.launch(block=128), "cannot be launched"),
        (lambda rig: rig.capture(lambda: rig.x + 1), "allocation during"),
        (lambda rig: rig.capture(rig.x.get), "to the host during"),
        (lambda rig: rig.capture(lambda: rig.x.set(X)), "from the host during"),
        (lambda rig: rig.capture(rig.stream.synchronize), "waiting during"),
        (lambda rig: rig.capture(lambda: rig.x @ rig.x), "cuBLAS through CuPy during"),
        (launch_after_free, "freed memory"),
        (use_on_another_device, "of GPU 0 is used on GPU 1"),
    ],
)
def test_a_faulty_call_is_refused(gpu, standin, fault, complaint):
    with pytest.raises((AssertionError, TypeError), match=complaint):
        fault(Rig(gpu))


@pytest.mark.parametrize("waits", [True, False])
def test_another_stream_sees_a_result_only_after_waiting(gpu, standin, waits):
    rig, other = Rig(gpu).launch(), gpu.cuda.Stream(non_blocking=True)
    if waits:
        other.wait_event(rig.stream.record())
    assert np.array_equal(rig.y.get(other), ROW_SUMS) == waits


@pytest.mark.parametrize("waits", [True, False])
def test_a_pinned_buffer_is_free_only_after_waiting(gpu, standin, waits):
    import cupyx

    rig, pinned = Rig(gpu), cupyx.empty_pinned(X.shape, "float32")
    pinned[:] = X
    rig.x.set(pinned, rig.stream)
    if waits:
        rig.stream.record().synchronize()
    pinned[:] = 0
    assert np.array_equal(rig.launch().result(), ROW_SUMS) == waits


def test_memory_runs_out_and_comes_back(gpu, standin):
    standin.memory_limit = 1000
    held = gpu.empty(100)
    with pytest.raises(gpu.cuda.memory.OutOfMemoryError):
        gpu.empty(100)
    del held
    assert np.isnan(gpu.empty(100).get()).all()


def square(cupy, lead=4, offset=0):
    """Return cuBLASLt's status, and its square of a 4 x 4 matrix from `X[offset:]`."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    lt = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
    handle, operation, layout, preference = (c_void_p() for _ in range(4))
    lt.cublasLtCreate(byref(handle))
    lt.cublasLtMatmulDescCreate(byref(operation), 68, 0)
    lt.cublasLtMatrixLayoutCreate(byref(layout), 0, c_int64(4), c_int64(4), c_int64(lead))
    lt.cublasLtMatmulPreferenceCreate(byref(preference))
    choice, x, y = (c_int64 * 12)(), cupy.asarray(X)[offset:], cupy.empty((4, 4), "float32")
    a, d = (c_void_p(x.data.ptr), layout), (c_void_p(y.data.ptr), layout)
    operands = byref(c_float(1)), *a, *a, byref(c_float(0)), *d, *d
    status = lt.cublasLtMatmulAlgoGetHeuristic(
        handle, operation, *[layout] * 4, preference, 1, choice, byref(c_int())
    ) or lt.cublasLtMatmul(handle, operation, *operands, choice, None, c_size_t(0), None)
    return status, y.get()


def test_cublas_multiplies(gpu):
    status, product = square(gpu)
    assert status == 0
    assert_array_equal(product, X[:16].reshape(4, 4) @ X[:16].reshape(4, 4))


@pytest.mark.parametrize(
    ("fault", "complaint"), [({"lead": 3}, "leading dimension"), ({"offset": 1}, "less aligned")]
)
def test_cublas_refuses(gpu, standin, capsys, fault, complaint):
    assert square(gpu, **fault)[0] != 0
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize("wanted", "xwy")
def test_cudnn_convolves(gpu, wanted):
    cudnn = pytest.importorskip("cudnn")
    shapes = {"x": (2, 4, 7, 6), "w": (6, 2, 3, 2), "y": (2, 6, 4, 4)}
    random = np.random.default_rng(0)
    host = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    expected = np.zeros(shapes[wanted])
    for n, k, i, j, c, r, s in np.ndindex(*shapes["y"], *shapes["w"][1:]):
        if 0 <= (row := 2 * i + r - 1) < 7:
            at = {"x": (n, k // 3 * 2 + c, row, j + 2 * s), "w": (k, c, r, s), "y": (n, k, i, j)}
            expected[at[wanted]] += np.prod([host[t][at[t]] for t in "xwy" if t != wanted])

    handle = cudnn.create_handle()
    graph = cudnn.pygraph(io_data_type=cudnn.data_type.FLOAT, handle=handle)
    strides = {name: [step // 4 for step in array.strides] for name, array in host.items()}
    tensors = {
        t: graph.tensor(dim=list(shapes[t]), stride=strides[t]) for t in "xwy" if t != wanted
    }
    method, *operands = {"y": ("fprop", *"xw"), "x": ("dgrad", *"yw"), "w": ("wgrad", *"xy")}[
        wanted
    ]
    window = {"padding": [1, 0], "stride": [2, 1], "dilation": [1, 2]}
    tensors[wanted] = getattr(graph, f"conv_{method}")(*map(tensors.get, operands), **window)
    tensors[wanted].set_output(True).set_dim(list(shapes[wanted])).set_stride(strides[wanted])
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.deselect_numeric_notes([cudnn.numerical_note.TENSOR_CORE])
    graph.build_plans()
    arrays = {name: gpu.asarray(array) for name, array in host.items()}
    workspace = gpu.empty(graph.get_workspace_size(), "uint8")
    graph.execute({tensors[t]: arrays[t].data.ptr for t in "xwy"}, workspace.data.ptr, handle)
    assert_allclose(arrays[wanted].get(), expected, atol=1e-4)


@pytest.mark.parametrize(("knob", "status"), [("wrong_plans", 0), ("no_plans", 15)])
def test_plans_can_be_spoilt(gpu, standin, knob, status):
    right = square(gpu)[1]
    setattr(standin, knob, 1)
    returned, product = square(gpu)
    assert returned == status
    assert not np.allclose(product, right)


def test_a_child_process_runs_on_the_standin_with_its_own_knobs(standin, monkeypatch):
    monkeypatch.setenv("STANDIN_KNOBS", '{"devices": 3}')
    script = "import cupy; print(cupy.cuda.runtime.getDeviceCount())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3\n"
