import pytest

import netrun
from netrun.formats.prototxt import parse_prototxt
from netrun.proto import caffe_pb2


@pytest.fixture(scope="session", autouse=True)
def _private_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NETRUN_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    """Tests run on the array back end, which compiles nothing, unless they ask for `backend`."""
    monkeypatch.setenv("NETRUN_BACKEND", "array")
    netrun.set_random_seed(0)


@pytest.fixture(params=["array", "compiled"])
def backend(request, monkeypatch, _repeatable):
    monkeypatch.setenv("NETRUN_BACKEND", request.param)
    return request.param


@pytest.fixture
def make_net():
    """Build a net from prototxt text. Keywords become the tops of an Input layer, by shape."""

    def make(text, phase=netrun.TRAIN, **inputs):
        for name, shape in inputs.items():
            dims = " ".join(f"dim: {size}" for size in shape)
            text = f'{text}\ninput: "{name}" input_shape {{ {dims} }}'
        spec, place = parse_prototxt(text, caffe_pb2.NetParameter, "net.prototxt")
        return netrun.Net.from_message(spec, caffe_pb2.NetState(phase=phase), place)

    return make
