"""Torch3's layers have a default for each size, which must not hide a misplaced setting."""

import pytest

from netrun import NetrunError

from .one_layer import Example


@pytest.mark.parametrize(
    ("kind", "shape", "given", "wanted"),
    [
        ("SpatialSubSampling", (1, 2, 6, 6), "pooling_param", "subsampling_param"),
        ("SpatialConvolution", (1, 2, 6, 6), "temporal_convolution_param", "convolution_param"),
        ("TemporalSubSampling", (6, 2, 3), "convolution_param", "subsampling_param"),
        ("TemporalConvolution", (6, 2, 3), "convolution_param", "temporal_convolution_param"),
    ],
)
def test_a_window_in_another_layers_block_is_refused(kind, shape, given, wanted):
    with pytest.raises(NetrunError, match=f"from `{wanted}`, not `{given}`"):
        Example(kind, f"{given} {{ kernel_size: 3 }}", shape).net()
