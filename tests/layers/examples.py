"""At least one example of every layer type that computes something, with its formula."""

from functools import partial

import numpy as np

from netrun import TEST

from . import references as ref
from .fork_examples import FORKS
from .one_layer import Example as E
from .one_layer import Positive

IMAGES, ROWS, SEQUENCES = (2, 4, 5, 6), (5, 7), (9, 3, 4)
LABELS, LENGTHS = [0, 6, 3, 3, 1], [9, 4, 7]
# For scores shaped (2, 3, 4). 9 is the label to ignore.
PIXEL_LABELS = [[0, 9, 2, 1], [9, 9, 1, 1]]
# For SEQUENCES: the second stream starts anew at step 4, and the third never does.
CONT = np.ones((9, 3))
CONT[0, :2] = CONT[4, 1] = 0
MATRIX = np.arange(1, 10).reshape(3, 3) / 8

# fmt: off
NEURONS = [
    E("AbsVal", "", ROWS, expected=abs),
    E("BNLL", "", ROWS, expected=lambda x: np.log1p(np.exp(x))),
    E("Clip", "clip_param { min: -0.5 max: 1 }", ROWS, expected=lambda x: x.clip(-0.5, 1)),
    E("Dropout", "", IMAGES),
    E("Dropout", "", ROWS, phase=TEST, expected=lambda x: x),
    E("ELU", "elu_param { alpha: 2 }", ROWS,
      expected=lambda x: np.where(x > 0, x, 2 * np.expm1(x))),
    E("Exp", "", ROWS, expected=np.exp),
    E("Exp", "exp_param { base: 3 scale: 0.5 shift: -1 }", ROWS,
      expected=lambda x: 3 ** (x / 2 - 1)),
    E("Log", "", Positive(ROWS), expected=np.log),
    E("Log", "log_param { base: 2 scale: 3 shift: 1 }", Positive(ROWS),
      expected=lambda x: np.log2(3 * x + 1)),
    E("Power", "power_param { scale: 2 shift: 1 }", ROWS, expected=lambda x: 2 * x + 1),
    E("Power", "power_param { power: 3 shift: 1 }", ROWS, expected=lambda x: (x + 1) ** 3),
    E("Power", "power_param { power: -1 scale: -1 }", Positive(ROWS), expected=lambda x: -1 / x),
    E("Power", "power_param { power: 0.5 }", Positive(ROWS), expected=np.sqrt),
    E("Power", "power_param { power: -1.5 }", Positive(ROWS), expected=lambda x: x**-1.5),
    E("Power", "power_param { power: 0.5 scale: 0 }", ROWS, expected=np.zeros_like),
    E("Power", "power_param { power: 0 }", ROWS, expected=np.ones_like),
    E("PReLU", "", IMAGES, expected=lambda x, a: np.where(x > 0, x, a[:, None, None] * x)),
    E("PReLU", "prelu_param { channel_shared: true }", ROWS,
      expected=lambda x, a: np.where(x > 0, x, a.item() * x)),
    E("ReLU", "", ROWS, expected=lambda x: x.clip(0)),
    E("ReLU", "relu_param { negative_slope: -2 }", ROWS, expected=lambda x: np.maximum(x, -2 * x)),
    E("Sigmoid", "", ROWS, expected=ref.sigmoid),
    E("Swish", "swish_param { beta: 2 }", ROWS, expected=lambda x: x * ref.sigmoid(2 * x)),
    E("TanH", "", ROWS, expected=np.tanh),
    E("Threshold", "threshold_param { threshold: 0.5 }", ROWS, expected=lambda x: x > 0.5),
]

PRODUCTS = [
    E("Convolution", "convolution_param { num_output: 3 kernel_size: 3 }", IMAGES,
      expected=ref.convolution),
    E("Convolution", """convolution_param { num_output: 6 group: 2 kernel_h: 3 kernel_w: 2
      stride: [2, 1] pad_h: 2 dilation: 2 }""", IMAGES,
      expected=partial(ref.convolution, stride=(2, 1), pad=(2, 0), dilation=2, groups=2)),
    E("Convolution", "convolution_param { num_output: 4 group: 4 kernel_size: 3 pad: 1 }", IMAGES,
      expected=partial(ref.convolution, pad=1, groups=4)),
    E("Convolution", "convolution_param { num_output: 2 kernel_size: 2 bias_term: false }",
      (1, 2, 3, 4, 3), expected=ref.convolution),
    E("Convolution", "convolution_param { num_output: 2 kernel_size: 3 axis: 2 }", IMAGES,
      expected=lambda x, w, b: np.stack([ref.convolution(part, w, b) for part in x])),
    E("Convolution", "convolution_param { num_output: 2 kernel_size: 1 }", IMAGES, IMAGES, tops=2,
      expected=lambda x, z, w, b: (ref.convolution(x, w, b), ref.convolution(z, w, b))),
    E("Deconvolution", "convolution_param { num_output: 3 kernel_size: 4 stride: 2 pad: 1 }",
      IMAGES, expected=partial(ref.deconvolution, stride=2, pad=1)),
    E("Deconvolution", "convolution_param { num_output: 6 group: 2 kernel_size: 2 dilation: 2 }",
      IMAGES, expected=partial(ref.deconvolution, dilation=2, groups=2)),
    E("Deconvolution", "convolution_param { num_output: 2 kernel_size: 2 stride: 3 }", (2, 3, 4),
      expected=partial(ref.deconvolution, stride=3)),
    E("Im2col", "convolution_param { kernel_size: [3, 2] stride: 2 pad: 1 }", IMAGES,
      expected=partial(ref.im2col, kernel=(3, 2), stride=2, pad=1)),
    E("InnerProduct", "inner_product_param { num_output: 3 }", IMAGES,
      expected=lambda x, w, b: x.reshape(2, -1) @ w.T + b),
    E("InnerProduct", "inner_product_param { num_output: 3 axis: -1 transpose: true }", SEQUENCES,
      expected=lambda x, w, b: x @ w + b),
    E("InnerProduct", "inner_product_param { num_output: 1 bias_term: false }", ROWS,
      expected=lambda x, w: x @ w.T),
    E("Embed", "embed_param { num_output: 3 input_dim: 10 }", PIXEL_LABELS,
      expected=lambda x, w, b: w[x.astype(int)] + b),
    E("Embed", "embed_param { num_output: 1 input_dim: 7 bias_term: false }", LABELS,
      expected=lambda x, w: w[LABELS]),
    E("Parameter", "parameter_param { shape { dim: [2, 3] } }", expected=lambda w: w.reshape(2, 3)),
]

POOLING = [
    E("Pooling", "pooling_param { kernel_size: 3 stride: 2 pad: 1 }", IMAGES, tops=2,
      expected=lambda x: ref.maxima_and_positions(x, (3, 4), 3, 2, 1)),
    E("Pooling", "pooling_param { kernel_size: 2 stride: 2 round_mode: FLOOR }", IMAGES,
      expected=lambda x: ref.pool(x, ref.largest, (2, 3), 2, 2)),
    E("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }", IMAGES,
      expected=lambda x: ref.pool(x, ref.average, (3, 4), 3, 2, 1)),
    E("Pooling", "pooling_param { pool: AVE kernel_h: 2 kernel_w: 3 }", IMAGES,
      expected=lambda x: ref.pool(x, ref.average, (4, 4), (2, 3), 1)),
    E("Pooling", "pooling_param { pool: AVE global_pooling: true }", IMAGES,
      expected=lambda x: x.mean((2, 3), keepdims=True)),
    E("Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 2 stride: 2 }", Positive(IMAGES)),
    E("Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 2 stride: 2 }", Positive(IMAGES),
      phase=TEST, expected=lambda x: ref.pool(x, ref.expected_pick, (3, 3), 2, 2)),
    E("SPP", "spp_param { pyramid_height: 1 }", IMAGES,
      expected=lambda x: x.max((2, 3), keepdims=True)),
    E("SPP", "spp_param { pyramid_height: 2 }", IMAGES,
      expected=lambda x: ref.pyramid(x, ref.largest, (1, (5, 6), 0), (2, 3, (1, 0)))),
    E("SPP", "spp_param { pyramid_height: 3 pool: AVE }", (2, 3, 7, 7),
      expected=lambda x: ref.pyramid(x, ref.average, (1, 7, 0), (2, 4, 1), (4, 2, 1))),
]

NORMALIZATION = [
    E("BatchNorm", "", IMAGES, expected=lambda x, *_: ref.standardize(x, (0, 2, 3), 1e-5)),
    E("BatchNorm", "", (6,), expected=lambda x, *_: ref.standardize(x, 0, 1e-5)),
    E("BatchNorm", "batch_norm_param { use_global_stats: false eps: 0.5 }", ROWS, phase=TEST,
      expected=lambda x, *_: ref.standardize(x, 0, 0.5)),
    E("BatchNorm", "", IMAGES, phase=TEST, expected=ref.stored_batch_norm),
    E("BatchNorm", "batch_norm_param { use_global_stats: true }", ROWS,
      expected=ref.stored_batch_norm),
    E("LRN", "", (2, 7, 2, 3), expected=partial(ref.lrn, axes=[1])),
    E("LRN", "lrn_param { local_size: 99 alpha: 50 beta: 2 k: 3 }", IMAGES,
      expected=partial(ref.lrn, axes=[1], size=99, alpha=50, beta=2, k=3)),
    E("LRN", "lrn_param { norm_region: WITHIN_CHANNEL local_size: 3 k: 2 }", IMAGES,
      expected=partial(ref.lrn, axes=[2, 3], size=3, k=2)),
    E("MVN", "mvn_param { eps: 0.5 }", IMAGES,
      expected=lambda x: ref.standardize(x, (2, 3), outside=0.5)),
    E("MVN", "mvn_param { across_channels: true }", ROWS,
      expected=lambda x: ref.standardize(x, 1)[..., None, None]),
    E("MVN", "mvn_param { normalize_variance: false }", IMAGES,
      expected=lambda x: x - x.mean((2, 3), keepdims=True)),
    E("Softmax", "", IMAGES, expected=ref.softmax),
    E("Softmax", "softmax_param { axis: -1 }", SEQUENCES, expected=partial(ref.softmax, axis=2)),
]

ARITHMETIC = [
    E("Bias", "", IMAGES, expected=lambda x, b: x + b[:, None, None]),
    E("Bias", "bias_param { axis: 2 num_axes: -1 }", IMAGES,
      expected=lambda x, b: x + b.reshape(5, 6)),
    E("Bias", "bias_param { axis: 0 }", SEQUENCES, (9, 3), expected=lambda x, b: x + b[..., None]),
    E("Scale", "scale_param { bias_term: true }", IMAGES,
      expected=lambda x, a, b: x * a[:, None, None] + b[:, None, None]),
    E("Scale", "scale_param { num_axes: 0 }", ROWS, expected=lambda x, a: x * a.item()),
    E("Scale", "", (3,), (), expected=np.multiply),
    E("Scale", "scale_param { axis: 0 bias_term: true }", SEQUENCES, (9, 3),
      expected=lambda x, a, b: x * a[..., None] + b[..., None]),
    E("Eltwise", "", ROWS, ROWS, expected=np.add),
    E("Eltwise", "eltwise_param { coeff: [1, -1, 0.5] }", ROWS, ROWS, ROWS,
      expected=lambda a, b, c: a - b + c / 2),
    E("Eltwise", "eltwise_param { operation: PROD }", ROWS, ROWS, ROWS,
      expected=lambda a, b, c: a * b * c),
    E("Eltwise", "eltwise_param { operation: MAX }", ROWS, ROWS, ROWS,
      expected=lambda *bottoms: np.max(bottoms, 0)),
    E("Reduction", "", ROWS, expected=np.sum),
    E("Reduction", "reduction_param { operation: ASUM axis: 1 }", IMAGES,
      expected=lambda x: abs(x).sum((1, 2, 3))),
    E("Reduction", "reduction_param { operation: SUMSQ axis: -1 }", IMAGES,
      expected=lambda x: (x * x).sum(-1)),
    E("Reduction", "reduction_param { operation: MEAN axis: 2 coeff: 3 }", IMAGES,
      expected=lambda x: 3 * x.mean((2, 3))),
]

ROUTING = [
    E("Concat", "", IMAGES, (2, 1, 5, 6), expected=lambda *bottoms: np.hstack(bottoms)),
    E("Concat", "concat_param { concat_dim: 0 }", ROWS, (0, 7), (2, 7),
      expected=lambda *bottoms: np.vstack(bottoms)),
    E("Crop", "crop_param { offset: [1, 2] }", IMAGES, (1, 1, 3, 4),
      expected=lambda x, _: x[..., 1:4, 2:]),
    E("Crop", "crop_param { axis: 1 offset: 1 }", IMAGES, (1, 2, 3, 4),
      expected=lambda x, _: x[:, 1:3, 1:4, 1:5]),
    E("Crop", "", IMAGES, (1, 1, 3, 4), expected=lambda x, _: x[..., :3, :4]),
    E("Flatten", "", IMAGES, expected=lambda x: x.reshape(2, 120)),
    E("Flatten", "flatten_param { axis: 0 end_axis: -3 }", IMAGES,
      expected=lambda x: x.reshape(8, 5, 6)),
    E("Reshape", "reshape_param { shape { dim: [0, -1, 3] } }", IMAGES,
      expected=lambda x: x.reshape(2, 40, 3)),
    E("Reshape", "reshape_param { shape { dim: [2, 2] } axis: 1 num_axes: 1 }", IMAGES,
      expected=lambda x: x.reshape(2, 2, 2, 5, 6)),
    E("Reshape", "reshape_param { shape { dim: 1 } axis: -1 }", ROWS,
      expected=lambda x: x[..., None]),
    E("Silence", "", ROWS, IMAGES, tops=0, expected=lambda *_: ()),
    E("Slice", "", IMAGES, tops=2, expected=lambda x: (x[:, :2], x[:, 2:])),
    E("Slice", "slice_param { axis: -1 slice_point: [1, 4] }", IMAGES, tops=3,
      expected=lambda x: tuple(np.split(x, [1, 4], -1))),
    E("Split", "", ROWS, tops=2, expected=lambda x: (x, x)),
    E("Tile", "tile_param { tiles: 3 }", IMAGES, expected=lambda x: np.hstack([x, x, x])),
]

SELECTION = [
    E("ArgMax", "", ROWS, expected=lambda x: x.argmax(1).reshape(5, 1, 1)),
    E("ArgMax", "argmax_param { top_k: 3 out_max_val: true }", IMAGES, differentiable=False,
      expected=lambda x: np.stack(ref.ranking(x.reshape(2, -1), 3, 1), 1)[..., None]),
    E("ArgMax", "argmax_param { top_k: 4 axis: 1 }", IMAGES,
      expected=lambda x: ref.ranking(x, 4, 1)[0]),
    E("ArgMax", "argmax_param { top_k: 2 axis: -1 out_max_val: true }", ROWS, differentiable=False,
      expected=lambda x: ref.ranking(x, 2, 1)[1]),
    E("BatchReindex", "", SEQUENCES, LABELS, expected=lambda x, _: x[LABELS]),
    E("Filter", "", ROWS, (5,), [1, 0, 0, -2, 0.5], tops=2,
      expected=lambda x, z, _: (x[[0, 3, 4]], z[[0, 3, 4]])),
]

LOSSES = [
    E("Accuracy", "", (40, 3), [0, 1, 2, 1] * 10, tops=2, expected=ref.accuracy),
    E("Accuracy", "accuracy_param { top_k: 2 ignore_label: 9 }", (2, 3, 4), PIXEL_LABELS, tops=2,
      expected=partial(ref.accuracy, top_k=2)),
    E("ContrastiveLoss", "contrastive_loss_param { margin: 4 }", ROWS, ROWS, [1, 0, 0, 1, 0],
      expected=partial(ref.contrastive, repulsion=lambda d: (4 - d).clip(0) ** 2)),
    E("ContrastiveLoss", "contrastive_loss_param { margin: 16 legacy_version: true }",
      ROWS, ROWS, [1, 0, 0, 1, 0],
      expected=partial(ref.contrastive, repulsion=lambda d: (16 - d**2).clip(0))),
    E("EuclideanLoss", "", IMAGES, (2, 120),
      expected=lambda a, b: ((a.ravel() - b.ravel()) ** 2).sum() / 4),
    E("HingeLoss", "", ROWS, LABELS, expected=lambda x, t: ref.hinge(x, t).sum() / 5),
    E("HingeLoss", "hinge_loss_param { norm: L2 }", ROWS, LABELS,
      expected=lambda x, t: (ref.hinge(x, t) ** 2).sum() / 5),
    E("InfogainLoss", "loss_param { ignore_label: 9 }", (2, 3, 4), PIXEL_LABELS, MATRIX, tops=2,
      expected=lambda x, t, h: (ref.infogain(x, t, h) / 5, ref.softmax(x))),
    E("InfogainLoss", "infogain_loss_param { axis: -1 }", (2, 2, 3), [0, 2, 1, 2], MATRIX,
      expected=lambda x, t, h: ref.infogain(x, t, h, 2) / 4),
    E("MultinomialLogisticLoss", "", Positive(ROWS), LABELS,
      expected=lambda p, _: -np.log(p[range(5), LABELS]).mean()),
    E("SequenceAccuracy", "", (2, 40, 2), [[0, 1] * 20, [1] * 40],
      expected=lambda x, t: (x.argmax(2) == t).all(0).mean()),
    E("SequenceAccuracy", "accuracy_param { ignore_label: -1 }", np.eye(3)[[[0, 1, 2, 0]] * 2],
      [[0, -1, 2, -1], [0, 1, 1, -1]], expected=lambda *_: 2 / 3),
    E("SigmoidCrossEntropyLoss", "", (3, 3), MATRIX / 2,
      expected=lambda x, t: ref.cross_entropy(x, t).sum() / 3),
    E("SigmoidCrossEntropyLoss", "loss_param { ignore_label: -1 normalize: true }",
      (2, 3), [[1, -1, 0], [0, -1, 1]],
      expected=lambda x, t: ref.cross_entropy(x, t)[t >= 0].mean()),
    E("SoftmaxWithLoss", "", ROWS, LABELS, tops=2,
      expected=lambda x, t: (ref.surprise(x, t) / 5, ref.softmax(x))),
    E("SoftmaxWithLoss", "softmax_param { axis: 2 }", (2, 4, 10), PIXEL_LABELS,
      expected=lambda x, t: ref.surprise(x, t, 2) / 8),
    *(
        E("SoftmaxWithLoss", f"loss_param {{ ignore_label: 9 {mode} }}", (2, 3, 4), PIXEL_LABELS,
          expected=lambda x, t, divisor=divisor: ref.surprise(x, t) / divisor)
        for mode, divisor in [
            ("", 5),
            ("normalization: FULL", 8),
            ("normalization: BATCH_SIZE", 2),
            ("normalize: false", 2),
            ("normalize: true normalization: NONE", 1),
        ]
    ),
]

TORCH3 = [
    E("TemporalConvolution", "temporal_convolution_param { num_output: 2 }", SEQUENCES, tops=2,
      expected=lambda x, w, b: ref.temporal_convolution(x, [9] * 3, w.reshape(2, 5, 4), b)),
    E("TemporalConvolution", """temporal_convolution_param { num_output: 5 kernel_size: 3
      stride: 2 bias_term: false }""", SEQUENCES, LENGTHS, tops=2,
      expected=partial(ref.temporal_convolution, stride=2)),
    E("TemporalSubSampling", "", SEQUENCES,
      expected=lambda x, c, b: ref.temporal_subsampling(x, [9] * 3, c, b)[0]),
    E("TemporalSubSampling", "subsampling_param { kernel_size: 3 stride: 1 }",
      SEQUENCES, [LENGTHS], tops=2, expected=partial(ref.temporal_subsampling, size=3, stride=1)),
    E("TemporalMean", "", SEQUENCES, expected=lambda x: x.mean(0, keepdims=True)),
    E("TemporalMean", "", SEQUENCES, LENGTHS, tops=2,
      expected=lambda x, _: ([[x[:end, n].mean(0) for n, end in enumerate(LENGTHS)]], [1] * 3)),
    E("SpatialConvolution", "convolution_param { num_output: 3 }", IMAGES,
      expected=lambda x, w, b: ref.convolution(x, w.reshape(3, 4, 5, 5), b)),
    E("SpatialConvolution", """convolution_param { num_output: 3 kernel_size: 2 pad: 1
      stride_h: 1 stride_w: 2 } frame_param { planes: 2 height: 3 width: 4 }""", (3, 2, 24),
      expected=lambda x, w, b:
          ref.convolution(x.reshape(6, 2, 3, 4), w, b, (1, 2), 1).reshape(3, 2, -1)),
    E("SpatialSubSampling", "", IMAGES, expected=partial(ref.spatial_subsampling, counts=(2, 3))),
    E("SpatialSubSampling", "subsampling_param { kernel_size: 3 stride_h: 1 stride_w: 2 }",
      (2, *IMAGES),
      expected=partial(ref.spatial_subsampling, counts=(3, 2), size=3, stride=(1, 2))),
    E("SpatialSubSampling", "frame_param { planes: 4 height: 5 width: 6 }", IMAGES,
      expected=partial(ref.spatial_subsampling, counts=(2, 3))),
    E("SpatialSubSampling", "frame_param { planes: 4 height: 5 width: 6 }", (2, 120, 1, 1),
      expected=lambda x, c, b:
          ref.spatial_subsampling(x.reshape(IMAGES), c, b, (2, 3)).reshape(2, 24)),
]

FIVE = "recurrent_param { num_output: 5 }"
EXPOSED = "recurrent_param { num_output: 5 expose_hidden: true }"
STATE, STATIC = (1, 3, 5), (3, 2, 2)
RECURRENT = [
    E("LSTMUnit", "", STATE, (1, 3, 20), [[1, 0, 1]], tops=2, expected=ref.lstm_unit),
    *(
        example
        for kind, cell, n in [("LSTM", ref.lstm, 2), ("RNN", ref.rnn, 1), ("GRU", ref.gru, 1)]
        for example in [
            E(kind, FIVE, SEQUENCES, CONT, expected=partial(ref.recurrent, cell)),
            E(kind, FIVE, (2, 3, 2, 2), CONT[:2], STATIC,
              expected=partial(ref.recurrent, cell, static=True)),
            E(kind, EXPOSED, (1, 3, 4), CONT[:1], *[STATE] * n, tops=1 + n,
              expected=partial(ref.recurrent, cell, exposed=n)),
            E(kind, EXPOSED, SEQUENCES, CONT, STATIC, *[STATE] * n, tops=1 + n,
              expected=partial(ref.recurrent, cell, static=True, exposed=n)),
        ]
    ),
]
# fmt: on

EXAMPLES = [
    *NEURONS,
    *PRODUCTS,
    *POOLING,
    *NORMALIZATION,
    *ARITHMETIC,
    *ROUTING,
    *SELECTION,
    *LOSSES,
    *TORCH3,
    *RECURRENT,
    *FORKS,
]
