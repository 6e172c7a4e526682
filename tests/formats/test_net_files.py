import tracemalloc

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from netrun.errors import NetrunError
from netrun.formats import wire
from netrun.formats.hdf5_weights import read_solver_state, write_solver_state
from netrun.formats.weights import read_weights
from netrun.proto.caffe_pb2 import NetParameter, SolverState

SAVERS = ["save", "save_hdf5"]


def dense(name, outputs=2, fields=""):
    return f"""layer {{
      name: "{name}" type: "InnerProduct" bottom: "x" top: "{name}_top" {fields}
      inner_product_param {{
        num_output: {outputs} weight_filler {{ type: "xavier" }} bias_filler {{ type: "uniform" }}
      }}
    }}"""


def params(net):
    return {name: [blob.data.tolist() for blob in blobs] for name, blobs in net.params.items()}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "weights"


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize(
    "text",
    [
        pytest.param(dense("a") + dense("a/0") + dense("é") + dense(""), id="odd-names"),
        pytest.param(
            dense("a", 2, 'param { name: "w" }') + dense("b", 2, 'param { name: "w" }'), id="shared"
        ),
        pytest.param(
            'layer { name: "s" type: "Scale" bottom: "x" top: "y" '
            'scale_param { num_axes: 0 filler { type: "uniform" } } }',
            id="scalar",
        ),
    ],
)
def test_round_trip(make_net, file, saver, text):
    source, target = make_net(text, x=(1, 3)), make_net(text, x=(1, 3))
    assert params(source) != params(target)
    getattr(source, saver)(file)
    target.copy_from(file)
    assert params(source) == params(target)


def test_protobuf_reads_a_caffemodel(make_net, file):
    net = make_net('name: "n"' + dense("a"), x=(1, 3))
    net.params["a"][0].diff[...] = 5
    net.save(file, True)
    saved = NetParameter.FromString(file.read_bytes())
    assert (saved.name, [layer.type for layer in saved.layer]) == ("n", ["Input", "InnerProduct"])
    blob = saved.layer[1].blobs[0]
    assert (list(blob.shape.dim), list(blob.diff)) == ([2, 3], [5] * 6)
    assert list(blob.data) == net.params["a"][0].data.ravel().tolist()


def test_hdf5_has_caffes_layout(make_net, file):
    text = dense("a", 2, 'param { name: "w" }') + dense("b", 2, 'param { name: "w" }')
    net = make_net(text, x=(1, 3))
    net.save_hdf5(file)
    with h5py.File(file) as saved:
        assert (list(saved["data/a"]), list(saved["data/b"])) == (["0", "1"], ["1"])
        assert_array_equal(saved["data/a/0"], net.params["a"][0].data, strict=True)


def test_reads_doubles_in_nested_groups(make_net, file):
    with h5py.File(file, "w") as saved:
        saved["data/a/b/0"], saved["data/a/b/1"] = [[1.0, 2, 3]], [4.0]
    net = make_net(dense("a/b", 1), x=(1, 3))
    net.copy_from(file)
    assert params(net) == {"a/b": [[[1, 2, 3]], [4]]}


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(dense("c"), r"none of the net's layers\n.*`a`, `b`.*`c`", id="no-match"),
        pytest.param(dense("a") + dense("b", 4), "shape 4x3, but .* 2x3", id="other-shape"),
        pytest.param(
            dense("a").replace("num_output", "bias_term: false num_output"),
            "has 1 params, but .* has 2",
            id="other-count",
        ),
    ],
)
def test_a_failed_load_changes_nothing(make_net, file, saver, text, message):
    getattr(make_net(dense("a") + dense("b"), x=(1, 3)), saver)(file)
    net = make_net(text, x=(1, 3))
    before = params(net)
    with pytest.raises(NetrunError, match=message):
        net.copy_from(file)
    assert params(net) == before


def test_reports_the_layers_that_got_no_weights(make_net, file, caplog):
    make_net(dense("a") + dense("b"), x=(1, 3)).save(file)
    make_net(dense("a") + dense("renamed"), x=(1, 3)).copy_from(file)
    assert caplog.text.rstrip().endswith("has no weights for `renamed`")


@pytest.mark.parametrize("saver", SAVERS)
def test_saving_and_loading_copy_nothing(make_net, file, saver):
    net = make_net(dense("a", 1000), x=(1, 1000))
    getattr(net, saver)(file)
    tracemalloc.start()
    try:
        getattr(net, saver)(file)
        net.copy_from(file)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < file.stat().st_size / 4


def test_a_net_too_large_for_the_binary_format(make_net, file, monkeypatch):
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 1000)
    with pytest.raises(NetrunError, match=r"exceed the 2 GB.*\n.*HDF5"):
        make_net(dense("a", 100), x=(1, 3)).save(file)
    assert not file.exists()


def test_weights_that_are_replaced_are_not_mixed(make_net, file):
    make_net(dense("a"), x=(1, 3)).save(file)
    blob = read_weights(file)["a"][0]
    make_net(dense("a", 5), x=(1, 3)).save(file)
    with pytest.raises(NetrunError, match="changed while it was being read"):
        blob.read_into(np.empty(6, np.float32))


def test_hdf5_solver_state(file):
    history = [{"shape": {"dim": [1, 2]}, "data": [n, -n]} for n in range(12)]
    state = SolverState(iter=7, current_step=2, learned_net="é.caffemodel.h5", history=history)
    write_solver_state(file, state)
    assert read_solver_state(file) == state
    with h5py.File(file) as saved:
        assert_array_equal(saved["iter"], np.int32([7]), strict=True)
        assert saved["learned_net"].dtype.itemsize == len(state.learned_net.encode()) + 1
    with pytest.raises(NetrunError, match="not a valid HDF5 caffemodel: it has no group `data`"):
        read_weights(file)
