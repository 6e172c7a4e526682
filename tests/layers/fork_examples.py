"""Examples of the forks' layers and fields, with their formulas."""

from functools import partial

import numpy as np

from netrun import TEST

from . import fork_references as fork
from . import references as ref
from .one_layer import Example as E

IMAGES, ROWS, MAPS = (2, 4, 5, 6), (5, 7), (2, 8, 9, 11)
# Ordinary, a single cell, partly outside, wholly outside, inside out, and on halves.
BOXES = [[0, 0, 0, 21, 17], [1, 6, 4, 6, 4], [1, -7, 3, 30, 12], [0, 40, 40, 50, 50],
         [0, 9, 9, 2, 3], [1, 2.5, 1, 13, 14.5]]  # fmt: skip
# Of 3x3 windows with a stride of 2 over 5x7, where some neighbours have the same maximum.
MASK = [[[[0, 16, 4], [16, 16, 34]]]]
PRIORS = fork.prior_boxes((2, 3), (20, 30), [8], ratios=[2], variances=[0.1, 0.1, 0.2, 0.2])
PSPNET = "bn_param { slope_filler { value: 1 } eps: 0.01 %s }"


def prior_box(settings, **formula):
    expected = lambda x, image: fork.prior_boxes(x.shape[2:], image.shape[2:], **formula)  # noqa: E731
    return E("PriorBox", f"prior_box_param {{ {settings} }}", IMAGES, (2, 3, 40, 50),
             expected=expected)  # fmt: skip


def interp(settings, size, crop=slice(None)):
    return E("Interp", f"interp_param {{ {settings} }}", IMAGES,
             expected=lambda x: fork.bilinear(x[..., crop, crop], size))  # fmt: skip


# fmt: off
FORKS = [
    E("Permute", "permute_param { order: [3, 0, 1, 2] }", IMAGES,
      expected=lambda x: np.moveaxis(x, 3, 0)),
    E("Permute", "permute_param { order: 2 }", IMAGES, expected=lambda x: np.moveaxis(x, 2, 0)),
    E("ShuffleChannel", "shuffle_channel_param { group: 2 }", MAPS,
      expected=lambda x: x[:, [0, 4, 1, 5, 2, 6, 3, 7]]),
    prior_box("min_size: 12", smaller=[12]),
    prior_box("min_size: [9.7, 20] max_size: [20.2, 45] aspect_ratio: [2, 0.5, 1, 3] clip: true "
              "variance: [0.1, 0.2, 0.3, 0.4]", smaller=[9, 20], larger=[20, 45],
              ratios=[2, 1 / 2, 3, 1 / 3], clip=True, variances=[0.1, 0.2, 0.3, 0.4]),
    prior_box("min_size: 8 aspect_ratio: 2 flip: false step: 4 offset: 0 variance: 0.5",
              smaller=[8], ratios=[2], steps=(4, 4), offset=0, variances=[0.5] * 4),
    E("PriorBox", "prior_box_param { min_size: 8 img_h: 20 img_w: 30 step_h: 2 step_w: 3 }",
      IMAGES, IMAGES, expected=lambda *_: fork.prior_boxes((5, 6), (20, 30), [8], steps=(2, 3))),
    E("DetectionOutput", "detection_output_param { num_classes: 3 code_type: CENTER_SIZE }",
      (2, 48), (2, 36), PRIORS, expected=partial(fork.detections, classes=3, code="CENTER_SIZE")),
    E("Normalize", "", IMAGES,
      expected=lambda x, s: s * x / np.sqrt((x * x).sum((1, 2, 3), keepdims=True))),
    E("Normalize", "norm_param { across_spatial: false channel_shared: false eps: 0.5 }", IMAGES,
      expected=lambda x, s: s[:, None, None] * x / np.sqrt((x * x).sum(1, keepdims=True) + 0.5)),
    E("BN", "", IMAGES, phase=TEST, expected=partial(fork.bn, eps=1e-9)),
    E("BN", "bn_param { bn_mode: INFERENCE }", IMAGES, expected=lambda x, a, b: a * x + b),
    E("BN", PSPNET % "", IMAGES, expected=lambda x, a, b, *_: fork.bn(x, a, b, eps=0.01)),
    E("BN", PSPNET % "", IMAGES, phase=TEST, expected=partial(fork.bn, eps=0.01)),
    E("BN", PSPNET % "frozen: true", IMAGES, expected=partial(fork.bn, eps=0.01)),
    E("BN", "param { } " * 4, IMAGES, phase=TEST, expected=partial(fork.bn, eps=1e-5)),
    E("BN", "bn_param { var_eps: 0.1 across_spatial: false }", IMAGES,
      expected=partial(fork.bn, eps=0.1, over=0)),
    E("BN", "bn_param { moving_average: true }", IMAGES, phase=TEST,
      expected=partial(fork.bn, eps=1e-10)),
    E("BN", "bn_param { scale_filler { value: 2 } }", ROWS,
      expected=lambda x, a, b: fork.bn(x[..., None, None], a, b, eps=1e-9)[..., 0, 0]),
    E("ConvolutionDepthwise", "convolution_param { kernel_size: 3 pad: 1 stride: 2 }", IMAGES,
      expected=partial(ref.convolution, pad=1, stride=2, groups=4)),
    E("DepthwiseConvolution", "convolution_param { num_output: 8 group: 4 kernel_size: 3 }", IMAGES,
      expected=partial(ref.convolution, groups=4)),
    E("ReLU6", "", ROWS, expected=lambda x: x.clip(0, 6)),
    E("Axpy", "", (2, 4, 1, 1), IMAGES, IMAGES, expected=lambda a, x, y: a * x + y),
    E("Axpy", "", (2, 4), IMAGES, IMAGES, expected=lambda a, x, y: a[..., None, None] * x + y),
    E("SmoothL1Loss", "", ROWS, ROWS, expected=fork.smooth_l1),
    E("SmoothL1Loss", "smooth_l1_loss_param { sigma: 2 }", (2, 3), (2, 3),
      [[1, 0, 2], [0.1, 0.1, 1]], [[3, 1, 1], [2, 1, 0]],
      expected=partial(fork.smooth_l1, sigma=2)),
    E("Upsample", "upsample_param { scale: 3 }", IMAGES,
      expected=lambda x: x.repeat(3, 2).repeat(3, 3)),
    E("Upsample", "", IMAGES, expected=lambda x: x),
    E("Upsample", "upsample_param { upsample_h: 5 upsample_w: 7 }", (1, 1, 2, 3), MASK,
      expected=partial(fork.unpool, size=(5, 7))),
    E("Upsample", "upsample_param { pad_out_w: true }", (2, 1, 1, 2), [[[[4, 2]]], [[[0, 5]]]],
      expected=partial(fork.unpool, size=(2, 3))),
    interp("height: 7 width: 4", (7, 4)),
    interp("height: 1 width: 6", (1, 6)),
    interp("zoom_factor: 3", (13, 16)),
    interp("shrink_factor: 2", (3, 3)),
    interp("shrink_factor: 2 zoom_factor: 3", (7, 7)),
    interp("zoom_factor: 2 pad_beg: -1 pad_end: -2", (3, 5), crop=slice(1, -2)),
    E("Interp", "", (2, 3, 1, 1), IMAGES, expected=lambda x, _: np.tile(x, (5, 6))),
    E("ROIPooling", "roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 }", MAPS, BOXES,
      expected=partial(fork.roi_pooling, bins=(2, 3), scale=0.5)),
    E("PSROIPooling", "psroi_pooling_param { output_dim: 2 group_size: 2 spatial_scale: 0.5 }",
      MAPS, BOXES, expected=partial(fork.psroi_pooling, side=2, scale=0.5)),
    E("Pooling", "pooling_param { kernel_size: 2 stride: 2 ceil_mode: false }", IMAGES,
      expected=lambda x: x[:, :, :4].reshape(2, 4, 2, 2, 3, 2).max((3, 5))),
    E("Dropout", "dropout_param { dropout_ratio: 0.25 scale_train: false }", ROWS, phase=TEST,
      expected=lambda x: 0.75 * x),
]
# fmt: on
