"""Each error says what is wrong, and underlines the text that caused it."""

import re

import numpy as np
import pytest

from netrun import NetrunError

from .examples import CONT, EXPOSED, FIVE, IMAGES, ROWS, SEQUENCES, STATE
from .one_layer import Example as E


def conv(settings, kind="Convolution", shape=IMAGES):
    return E(kind, f"convolution_param {{ num_output: 6 {settings} }}", shape)


def pooling(settings, **options):
    return E("Pooling", f"pooling_param {{ {settings} }}", IMAGES, **options)


def reshape(settings):
    return E("Reshape", f"reshape_param {{ {settings} }}", ROWS)


def sliced(settings):
    return E("Slice", f"slice_param {{ {settings} }}", ROWS, tops=3)


def filler(settings):
    return E("Bias", f"bias_param {{ filler {{ {settings} }} }}", ROWS)


def embed(indices):
    return E("Embed", "embed_param { num_output: 2 input_dim: 5 }", indices)


def with_lengths(lengths):
    return E("TemporalSubSampling", "", SEQUENCES, lengths)


X0, X1, X2 = '"x0"', '"x1"', '"x2"'

# fmt: off
ERRORS = [
    (conv(""), "needs `kernel_size`", "convolution_param"),
    (conv("kernel_size: 7"), "window of 7x7, which is larger than its input", "7"),
    (conv("kernel_size: 3 dilation: 3"), "window of 7x7", "3"),
    (conv("kernel_size: [1, 2, 3]"), "3 times for 2 spatial axes", "1"),
    (conv("kernel_size: 2 kernel_h: 3"), "both `kernel_size` and `kernel_h`", "3"),
    (conv("kernel_h: 3"), "needs both `kernel_h` and `kernel_w`", "3"),
    (conv("kernel_h: 3 kernel_w: 2", shape=SEQUENCES), "so it needs `kernel_size`", "3"),
    (conv("kernel_size: 1 stride: 0"), "`stride` of 0", "0"),
    (conv("kernel_size: 1 group: 3"), "4 input and 6 output channels into 3 groups", "3"),
    (conv("kernel_size: 1 axis: 4"), "no axis 4", "4"),
    (conv("kernel_size: 1 pad: 4", "Deconvolution"), "no top is left", "4"),
    (conv("kernel_size: 1 stride: 99999", "Deconvolution"), "too much", "convolution_param"),
    (conv("kernel_size: 1 pad: 4294967295"), "more than 2,147,483,647", "convolution_param"),
    (conv("kernel_size: 7", "Im2col"), "larger than its input", "7"),
    (E("Convolution", "convolution_param { kernel_size: 1 }", IMAGES, IMAGES),
     "one top for each bottom", '"y0"'),
    (E("InnerProduct", "inner_product_param { num_output: 0 }", ROWS), "at least 1", "0"),
    (E("Embed", "embed_param { num_output: 2 }", [0]), "`input_dim` of at least 1", "embed_param"),
    (E("Parameter", "parameter_param { shape { dim: -2 } }"), "negative size", "layer"),
    (embed([0, 5]), "index 5, but can look up only 0 to 4", X0),
    (embed([-0.5]), "index -0.5", X0),
    (embed([np.nan]), "index nan", X0),
    (embed([2.0**32]), "index 4.2949673e+09", X0),

    (E("Pooling", "pooling_param { kernel_size: 2 }", ROWS), "four axes", X0),
    (pooling("kernel_size: 7"), "larger than its input", "7"),
    (pooling("kernel_size: 1 stride: 4294967295"), "cover too much", "pooling_param"),
    (pooling("kernel_size: 2 pad: 3"), "smaller than its kernel", "3"),
    (pooling("global_pooling: true kernel_size: 2"), "pools globally", "true"),
    (pooling("kernel_size: 2 pool: AVE", tops=2), "only with `pool: MAX`", '"y1"'),
    (E("SPP", "spp_param { pyramid_height: 9999 }", IMAGES), "5x6 planes into 4x4 bins", "9999"),
    (E("LRN", "lrn_param { local_size: 4 }", IMAGES), "odd `local_size`", "4"),
    (E("LRN", "lrn_param { beta: nan }", IMAGES), "finite `beta`", "nan"),
    (E("BatchNorm", "", ()), "at least one axis", X0),
    (E("Softmax", "softmax_param { axis: -3 }", ROWS), "no axis -3", "-3"),

    (E("Clip", "", ROWS), "both `min` and `max`", "layer"),
    (E("Clip", "clip_param { min: 2 max: 1 }", ROWS), "above its `max`", "2"),
    (E("Dropout", "dropout_param { dropout_ratio: 1 }", ROWS), "ratio of 1", "1"),
    (E("Exp", "exp_param { base: -2 }", ROWS), "`base` of -2", "-2"),
    (E("Log", "log_param { base: 1 }", ROWS), "base 1", "1"),
    (E("Power", "power_param { power: inf }", ROWS), "finite `power`", "inf"),
    (E("PReLU", "", (3,)), "channels on axis 1", X0),

    (E("Scale", "", IMAGES, (2, 4)), "matches 2x4x5x6 from axis 1 on", X1),
    (E("Bias", "bias_param { num_axes: 4 }", IMAGES), "4 axes from axis 1 on", "4"),
    (E("Bias", "blobs { shape { dim: 1 } data: 1 }", ROWS), "weights of shape 7", "blobs"),
    (E("Eltwise", "", ROWS, ROWS, IMAGES), "one shape, and the first is 5x7", X2),
    (E("Eltwise", "eltwise_param { coeff: 2 }", ROWS, ROWS), "for 2 bottoms", "2"),
    (E("Eltwise", "eltwise_param { operation: PROD coeff: [2, 3] }", ROWS, ROWS), "a sum", "2"),
    (E("Reduction", "reduction_param { axis: 2 }", ROWS), "no axis 2", "2"),
    (filler('type: "Xavier"'), "did you mean `xavier`", '"Xavier"'),
    (filler("sparse: 3"), "cannot use `sparse`", "3"),
    (filler('type: "uniform" min: 2'), "above its `max`", "2"),
    (filler('type: "bilinear"'), "four axes and a square kernel", '"bilinear"'),

    (sliced(""), "3 tops can share equally", X0),
    (sliced("slice_point: 2"), "3 tops need 2", "2"),
    (sliced("slice_point: [4, 3]"), "cannot cut at 3", "3"),
    (sliced("slice_point: [4, 8]"), "ends at 7", "8"),
    (sliced("axis: 1 slice_dim: 0"), "both `axis` and `slice_dim`", "0"),
    (E("Concat", "", ROWS, (4, 7)), "differ only on axis 1", X1),
    (E("Concat", "", ROWS, (5,)), "differ only on axis 1", X1),
    (E("Tile", "", ROWS), "`tiles` of at least 1", "layer"),
    (E("Tile", "tile_param { tiles: 2000000000 }", ROWS), "more than 2,147,483,647", '"y0"'),
    (E("Crop", "crop_param { offset: 1 }", IMAGES, IMAGES), "6 entries on axis 2", X0),
    (E("Crop", "crop_param { offset: [1, 2, 3] }", IMAGES, IMAGES), "3 times for the 2 axes", "1"),
    (E("Crop", "", IMAGES, ROWS), "with 4 axes", X1),
    (E("Flatten", "flatten_param { axis: 3 end_axis: 1 }", IMAGES), "before its `axis`", "1"),
    (reshape("shape { dim: [2, -1] }"), "35 elements the shape 2x-1", "shape"),
    (reshape("shape { dim: [-1, -1] }"), "only one `dim` of -1", "-1"),
    (reshape("shape { dim: [-5, -7] }"), "`dim` of -5", "-5"),
    (reshape("shape { dim: [5, 7, 0] }"), "no size to copy", "0"),
    (reshape("axis: -4"), "no axis -4", "-4"),
    (reshape("num_axes: -2"), "cannot take -2 axes", "-2"),

    (E("ArgMax", "argmax_param { top_k: 8 }", ROWS), "only 7 to choose from", "8"),
    (E("BatchReindex", "", ROWS, [5]), "index 5, but can look up only 0 to 4", X1),
    (E("BatchReindex", "", ROWS, [[0]]), "indices with one axis", X1),
    (E("BatchReindex", "", (0, 2), [0]), "examples to pick from", X0),
    (E("Filter", "", ROWS, ROWS), "one number for each example", X1),
    (E("Filter", "", ROWS, (4,)), "4 examples in each bottom", X0),
    (E("Filter", "", ROWS, ROWS, (5,)), "one top for each bottom but the last", '"y0"'),
    (E("Filter", 'top: "x0"', ROWS, (5,), tops=0), "in place", X0),

    *(
        (E(kind, "", (2, 3), [0, label]), f"label {label}, but its 3 classes are 0 to 2", X1)
        for kind in ("SoftmaxWithLoss", "HingeLoss", "MultinomialLogisticLoss", "Accuracy")
        for label in (3, -1, np.nan)
    ),
    (E("InfogainLoss", "", (1, 2), [2], (2, 2)), "label 2", X1),
    (E("InfogainLoss", "", (1, 2), [0], (3, 3)), "2x2 matrix", X2),
    (E("InfogainLoss", "", (1, 2), [0]), "third bottom or as a `source`", "layer"),
    (E("InfogainLoss", 'infogain_loss_param { source: "gone" }', (1, 2), [0]),
     "cannot find the infogain matrix", '"gone"'),
    (E("SoftmaxWithLoss", "", ROWS, ROWS), "needs 5 labels", X1),
    (E("Accuracy", "accuracy_param { top_k: 8 }", ROWS, (5,)), "only 7 classes", "8"),
    (E("EuclideanLoss", "", ROWS, (7, 5)), "batch size", X1),
    (E("SigmoidCrossEntropyLoss", "", ROWS, (5,)), "element count of 5x7", X1),
    (E("ContrastiveLoss", "", ROWS, ROWS, (4,)), "each of its 5 pairs", X2),

    (E("TemporalMean", "", ROWS), "three axes: time, batch, features", X0),
    (E("TemporalMean", "", SEQUENCES, [1, 0, 1]), "length 0, but needs a whole number from 1", X1),
    (E("TemporalConvolution", "temporal_convolution_param { num_output: 1 }", (4, 1, 1)),
     "larger than its input", "temporal_convolution_param"),
    (E("TemporalSubSampling", "subsampling_param { stride_h: 3 }", SEQUENCES), "`stride`", "3"),
    (with_lengths([2, 2]), "each of its 3 sequences", X1),
    (with_lengths([2, 1, 2]), "length 1, but needs a whole number from 2 to 9", X1),
    (with_lengths([2, 10, 2]), "length 10", X1),
    (with_lengths([2, 2.5, 2]), "length 2.5", X1),
    (with_lengths([2, np.nan, 2]), "length nan", X1),
    (E("SpatialSubSampling", "", ROWS), "describe flat frames with `frame_param", X0),
    (E("SpatialSubSampling", "frame_param { height: 2 width: 3 }", ROWS), "frames of 6 values", X0),
    (E("SpatialSubSampling", "frame_param { height: 7 }", ROWS), "`width`", "frame_param"),
    (E("SpatialSubSampling", "subsampling_param { kernel_size: 6 }", IMAGES), "larger than", "6"),
    (conv("axis: 2", "SpatialConvolution"), "third axis from the end", "2"),
    (E("Permute", "permute_param { order: [1, 2] }", ROWS), "no axis 2", "2"),
    (E("Permute", "permute_param { order: [1, 1] }", ROWS), "axis 1 twice", "1"),
    (E("SequenceAccuracy", "", ROWS, [0] * 5), "three axes: time, batch, classes", X0),
    (E("SequenceAccuracy", "accuracy_param { axis: 1 }", SEQUENCES, [0] * 36), "of the batch", "1"),
    (E("LSTM", "recurrent_param { }", SEQUENCES, CONT), "`num_output`", "recurrent_param"),
    (E("LSTM", "recurrent_param { num_output: 2147483647 }", SEQUENCES, CONT), "at most",
     "2147483647"),
    (E("LSTM", FIVE, SEQUENCES), "has 1 bottom, but type `LSTM` takes at least 2", '"LSTM"'),
    (E("LSTM", FIVE, (9,), (9,)), "first bottom of shape (T, N, ...)", X0),
    (E("LSTM", FIVE, (0, 3, 4), (0, 3)), "T from 1 to 100,000", X0),
    (E("LSTM", FIVE, (100_001, 1, 1), (100_001, 1)), "T from 1 to 100,000", X0),
    (E("LSTM", FIVE, (9, 3), CONT), "an Embed layer", X0),
    (E("GRU", FIVE, SEQUENCES, CONT.T), "flags of shape (T, N), which is 9x3", X1),
    (E("RNN", FIVE, SEQUENCES, CONT, (2, 4)), "one entry for each of its 3 streams", X2),
    (E("LSTM", FIVE, SEQUENCES, CONT, STATE, STATE), "need `expose_hidden: true`", X0),
    (E("LSTM", FIVE, SEQUENCES, CONT, tops=3), "final states need `expose_hidden: true`", '"y1"'),
    (E("LSTM", EXPOSED, SEQUENCES, CONT, STATE), "and 2 initial states", X0),
    (E("LSTM", EXPOSED, SEQUENCES, CONT, STATE, (3, 5)), "initial state of shape 1x3x5", '"x3"'),
    (E("GRU", EXPOSED, SEQUENCES, CONT, STATE, tops=3), "has only 2 tops", '"y2"'),
    (E("LSTM", 'recurrent_param { num_output: 5 weight_filler { type: "xaver" } }',
       SEQUENCES, CONT), "did you mean `xavier`", "recurrent_param"),
    (E("LSTMUnit", "", (3, 5), (3, 20), (3,), tops=2), "cell state of shape (1, N, D)", X0),
    (E("LSTMUnit", "", STATE, STATE, (1, 3), tops=2), "the shape 1x3x20", X1),
    (E("LSTMUnit", "", STATE, (1, 3, 20), (3,), tops=2), "the shape 1x3", X2),
]
# fmt: on


def underlined(error):
    line, indent, carets = re.search(r"\|(.*)\n *\|( *)(\^+)", str(error)).groups()
    return line[len(indent) :][: len(carets)]


@pytest.mark.parametrize(("example", "words", "culprit"), ERRORS, ids=str)
def test_error(example, words, culprit):
    with pytest.raises(NetrunError, match=re.escape(words)) as caught:
        example.net().forward()
    assert underlined(caught.value) == culprit


def test_a_reshape_cannot_change_the_weights():
    net = conv("kernel_size: 1").net()
    net.blobs["x0"].reshape(1, 3, 5, 5)
    with pytest.raises(NetrunError, match=r"shape 6x3x1x1 for its present input, but has 6x4x1x1"):
        net.forward()
