import numpy as np
import pytest

from netrun.layers import registry


@pytest.fixture(autouse=True)
def _private_registry(monkeypatch):
    monkeypatch.setattr(registry, "_TYPES", registry.layer_types())


class Exported:
    """A net's model in ONNX Runtime, without the check that exporting makes by itself."""

    def __init__(self, net, path, **options):
        onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
        from netrun.export.exporting import export_net

        result = export_net(net, path, verify=False, **options)
        onnx.checker.check_model(path, full_check=True)
        settings = runtime.SessionOptions()
        settings.intra_op_num_threads = 1
        self.session = runtime.InferenceSession(path, settings)
        self.net, self.inputs, self.outputs = net, result.inputs, result.outputs
        self.nodes = result.model.graph.node
        self.operators = [node.op_type for node in self.nodes]

    def run(self, **arrays):
        feeds = {name: np.asarray(array, np.float32) for name, array in arrays.items()}
        return dict(zip(self.outputs, self.session.run(None, feeds), strict=True))

    def assert_agrees(self, picks=None):
        """Compare with netrun on the net's present inputs, or on these examples of them."""
        feeds = {name: self.net.blobs[name].data.copy() for name in self.inputs}
        for name, sizes in self.inputs.items():
            for axis in (n for n, size in enumerate(sizes) if picks and isinstance(size, str)):
                feeds[name] = feeds[name].take(picks, axis, mode="wrap")
            self.net.blobs[name].reshape(*feeds[name].shape)
            self.net.blobs[name].data[...] = feeds[name]
        self.net.forward()
        for name, got in self.run(**feeds).items():
            want = self.net.blobs[name].data
            assert got.shape == want.shape
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.fixture
def exported(tmp_path):
    return lambda net, **options: Exported(net, tmp_path / "model.onnx", **options)
