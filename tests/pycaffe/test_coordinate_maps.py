import pytest
from netrun.coord_map import coord_map_from_to, crop

import netrun
from netrun import layers as L


def up(top, **settings):
    return L.Deconvolution(top, convolution_param=settings)


def cropped_by_one(x):
    return L.Crop(L.ReLU(x), L.InnerProduct(x), offset=1)


@pytest.mark.parametrize(
    ("build", "offset"),
    [
        pytest.param(L.ReLU, [0], id="nothing-moves"),
        pytest.param(lambda x: L.Convolution(x, kernel_size=3, pad=4), [3], id="padding"),
        pytest.param(
            lambda x: L.Convolution(x, kernel_size=3, dilation=2, pad=4), [2], id="dilated"
        ),
        pytest.param(lambda x: L.Convolution(x, kernel_size=[3, 5], pad=3), [2, 1], id="oblong"),
        pytest.param(
            lambda x: L.Convolution(
                x, convolution_param={"kernel_size": 1, "pad_h": 2, "pad_w": 3}
            ),
            [2, 3],
            id="by-side",
        ),
        pytest.param(
            lambda x: up(
                L.Pooling(x, pooling_param={"kernel_size": 2, "stride": 2}), kernel_size=4, stride=2
            ),
            [1],
            id="down-and-up",
        ),
        pytest.param(
            lambda x: up(L.Pooling(x, kernel_size=3, stride=3, pad=1), kernel_size=5, stride=3),
            [2],
            id="thirds",
        ),
        pytest.param(
            lambda x: L.Convolution(cropped_by_one(x), kernel_size=1, pad=5), [4], id="after-a-crop"
        ),
    ],
)
def test_crop_finds_the_offset(build, offset):
    x = L.Input()
    settings = crop(build(x), x).to_proto().layer[-1].crop_param
    assert (settings.axis, settings.offset) == (2, offset)


def test_fcn_32s_has_its_published_offset():
    top = x = L.Input()
    top = L.Convolution(top, kernel_size=3, pad=100)
    for _ in range(5):
        top = L.Pooling(L.Convolution(top, kernel_size=3, pad=1), kernel_size=2, stride=2)
    top = up(L.Convolution(top, kernel_size=7), kernel_size=64, stride=32)
    assert crop(top, x).fn.params["crop_param"]["offset"] == [19]


def test_two_branches_are_related_through_their_ancestor():
    x = L.Input()
    half, quarter = (L.Pooling(x, kernel_size=size, stride=size) for size in (2, 4))
    # Position 0 of the quarter lies at 1.5 of x, which is 0.5 of the half.
    assert coord_map_from_to(quarter, half) == (1, 2, 0.5)


@pytest.mark.parametrize(
    ("build", "kind", "message"),
    [
        (L.InnerProduct, RuntimeError, "no chain of spatial layers"),
        (lambda x: L.Pooling(x, global_pooling=True), RuntimeError, "no chain"),
        (lambda x: L.Pooling(x, kernel_size=2, stride=2), AssertionError, "differ in scale"),
        (lambda x: L.Convolution(x, kernel_size=3), AssertionError, r"offset \[-1"),
        (lambda x: L.Convolution(x, kernel_size=2, pad=1), AssertionError, r"offset \[0.5"),
        (
            lambda x: L.Convolution(L.Convolution(x, kernel_size=1), kernel_size=1, axis=2),
            netrun.coord_map.AxisMismatchException,
            "both axis 2 and axis 1",
        ),
    ],
)
def test_an_impossible_crop_raises_what_pycaffe_does(build, kind, message):
    x = L.Input()
    with pytest.raises(kind, match=message) as caught:
        crop(build(x), x)
    assert isinstance(caught.value, netrun.NetrunError)
