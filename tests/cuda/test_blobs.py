"""Blobs stay live NumPy arrays on a GPU, and cross only when they have to."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import netrun

from ..net.test_random_scripts import Script, _layer_module  # noqa: F401

SCALE = """
layer { name: "scale" type: "Scale" bottom: "x" top: "inner" scale_param { filler { value: 2 } } }
layer { name: "abs" type: "AbsVal" bottom: "inner" top: "y" }
"""
X = np.arange(6.0).reshape(2, 3)


@pytest.fixture
def net(tuned, make_net):
    return make_net(SCALE, netrun.TEST, x=X.shape)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_script_sees_what_it_would_in_caffe(seed, gpu, tmp_path):
    Script(seed, tmp_path).run(length=4 + seed % 20)


@pytest.mark.parametrize("seed", range(1000, 1004))
def test_the_same_with_generated_kernels(seed, tuned, tmp_path):
    Script(seed, tmp_path).run(length=12)


def test_arrays_that_a_script_keeps_stay_live(net):
    x, scale, y = net.blobs["x"].data, net.params["scale"][0].data[:], net.blobs["y"].data
    for factor in (1, 3, 5):
        x[...], scale[...] = X * factor, factor
        net.forward()
        np.testing.assert_array_equal(y, X * factor**2)


def test_only_the_input_and_the_output_cross(standin, net):
    net.forward(x=X)
    uploads, downloads = standin.uploads, standin.downloads
    np.testing.assert_array_equal(net.forward(x=-X)["y"], 2 * X)
    assert (standin.uploads - uploads, standin.downloads - downloads) == (1, 1)


@pytest.mark.parametrize("protocol", ["from_dlpack", "asarray"])
def test_another_library_shares_a_blobs_memory(protocol, gpu, net):
    net.forward(x=X)
    x, y, scale = map(
        getattr(gpu, protocol), (net.blobs["x"], net.blobs["y"], *net.params["scale"])
    )
    for factor in (3, 5):
        x[...], scale[...] = gpu.asarray(X, "float32"), factor
        net.forward()
        np.testing.assert_array_equal(y.get(), factor * X)
        np.testing.assert_array_equal(net.params["scale"][0].data, [factor] * 3)


def test_on_the_cpu_dlpack_gives_the_numpy_array(make_net):
    blob = make_net(SCALE, x=X.shape).blobs["x"]
    assert np.shares_memory(np.from_dlpack(blob), blob.data)
    assert not hasattr(blob, "__cuda_array_interface__")


def test_a_net_keeps_its_gpu_whichever_thread_calls_it(standin, tuned, make_net):
    netrun.set_device(1)
    net = make_net(SCALE, x=X.shape)
    netrun.set_device(0)

    def call():
        netrun.set_mode_cpu()
        return net.forward(x=X)["y"]

    with ThreadPoolExecutor() as pool:
        np.testing.assert_array_equal(pool.submit(call).result(), 2 * X)
    assert net.blobs["y"].__dlpack_device__() == (2, 1)


def test_the_chosen_gpu_stays_current_so_that_gpu_0_needs_no_context(gpu, standin, make_net):
    netrun.set_device(1)
    make_net(SCALE, x=X.shape).forward(x=X)
    assert gpu.cuda.runtime.getDevice() == 1


def test_a_net_follows_the_mode_of_the_thread_that_made_it(net):
    for choose, kind in [(netrun.set_mode_cpu, 1), (netrun.set_mode_gpu, 2)] * 2:
        net.forward(x=-X * kind)
        choose()
        np.testing.assert_array_equal(net.blobs["inner"].data, -2 * X * kind)
        np.testing.assert_array_equal(net.forward(x=X)["y"], 2 * X)
        assert net.blobs["y"].__dlpack_device__()[0] == kind


def test_nets_on_two_gpus_can_share_weights(standin, net, make_net):
    netrun.set_device(1)
    other = make_net(SCALE, x=X.shape)
    other.share_with(net)
    for factor in (3, 5):
        net.params["scale"][0].data[...] = factor
        for one in (net, other, net):
            np.testing.assert_array_equal(one.forward(x=X)["y"], factor * X)
