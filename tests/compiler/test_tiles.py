"""Nets whose images keep changing size run their convolutions on tiles that are compiled once."""

import numpy as np
import pytest

import netrun
from netrun.backends import reluctant
from netrun.backends.cpu import executable

from .running import normal

LAYER = """layer {{ name: "y" type: "{}" bottom: "x" top: "y"
            convolution_param {{ num_output: 12 {} weight_filler {{ type: "xavier" }} }} }}"""
SIZES = (48, 48), (97, 70), (45, 130), (101, 99)


def results(make_net, text, batch=1):
    netrun.set_random_seed(0)
    net = make_net(text, netrun.TEST, x=(batch, 12, 20, 20))
    for size in SIZES:
        x = normal(batch, 12, *size)
        net.blobs["x"].reshape(*x.shape)
        yield net.forward(x=x)["y"].copy()


@pytest.fixture
def eager(monkeypatch):
    """Return a switch to compiling every tile at once, which lists the programs that are made."""

    def switch():
        programs, original = [], executable.compile_program
        monkeypatch.setenv("NETRUN_BACKEND", "compiled")
        monkeypatch.setattr(reluctant, "TILE_COST", 0)
        monkeypatch.setattr(reluctant, "LEAST_TILED_COST", 0)
        monkeypatch.setattr(
            executable, "compile_program", lambda *x: programs.append(x) or original(*x)
        )
        return programs

    return switch


@pytest.mark.parametrize(
    ("kind", "settings", "batch", "tiles"),
    [
        pytest.param("Convolution", "kernel_size: 3 pad: 1", 1, 1, id="padded"),
        pytest.param("Convolution", "kernel_size: 5 group: 3", 2, 1, id="grouped"),
        pytest.param("Convolution", "kernel_size: 3 group: 12 pad: 1", 1, 1, id="depthwise"),
        pytest.param("Convolution", "kernel_size: 3 stride: 2 stride: 1", 3, 1, id="strided"),
        pytest.param("Convolution", "kernel_h: 1 kernel_w: 3 dilation: 2", 1, 1, id="dilated"),
        pytest.param("Convolution", "kernel_size: 1", 1, 0, id="no-window"),
        pytest.param("Deconvolution", "kernel_size: 4 stride: 2", 1, 0, id="transposed"),
    ],
)
def test_one_tile_serves_all_sizes(kind, settings, batch, tiles, make_net, eager):
    text = LAYER.format(kind, settings)
    expected = list(results(make_net, text, batch))
    programs = eager()
    for got, wanted in zip(results(make_net, text, batch), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)
    assert len(programs) == tiles


def test_tiles_are_made_once_for_all_batch_sizes_and_only_so_many(make_net, eager, monkeypatch):
    programs = eager()
    monkeypatch.setattr(reluctant, "MOST_TILES", 2)
    layers = (LAYER.format("Convolution", f"kernel_size: {n}") for n in (2, 3, 4))
    text = "".join(layer.replace('"y"', f'"y{n}"') for n, layer in enumerate(layers))
    net = make_net(text, netrun.TEST, x=(2, 12, 20, 20))
    for batch in range(2, 6):
        net.blobs["x"].reshape(batch, 12, 50, 50)
        net.forward()
    assert len(programs) == 2


def test_a_tile_keeps_nothing_of_earlier_weights_or_images(make_net, eager):
    eager()
    net = make_net(LAYER.format("Convolution", "kernel_size: 3"), netrun.TEST, x=(1, 64, 20, 20))
    net.blobs["x"].reshape(1, 64, 50, 50)
    net.forward(x=np.full((1, 64, 50, 50), np.nan))
    net.params["y"][0].data[...] = 2
    net.blobs["x"].reshape(1, 64, 43, 41)
    y = net.forward(x=np.ones((1, 64, 43, 41)))["y"]
    np.testing.assert_allclose(y, 2 * 64 * 9, rtol=1e-4)
