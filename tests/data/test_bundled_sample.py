from pathlib import Path

import numpy as np
import pytest

from netrun.data import find_idx_set, open_data
from netrun.formats.idx import read_idx
from netrun.formats.prototxt import read_prototxt
from netrun.proto import caffe_pb2

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.mark.parametrize(
    ("index", "phase", "batch_size", "per_class"),
    [
        pytest.param(0, caffe_pb2.TRAIN, 64, 400, id="train"),
        pytest.param(1, caffe_pb2.TEST, 100, 100, id="test"),
    ],
)
def test_lenet_reads_balanced_mixed_digits(next_batch, index, phase, batch_size, per_class):
    net, place = read_prototxt(CONFIGS / "lenet.prototxt", caffe_pb2.NetParameter)
    feed = open_data(net.layer[index], place.at("layer", index), phase, np.random.default_rng(0))
    assert feed.shapes() == [(batch_size, 1, 28, 28), (batch_size,)]
    feed.batch_size = feed.size
    images, labels = next_batch(feed)
    assert (images.min(), images.max()) == (0, 255 / 256)
    assert np.bincount(labels.astype(int)).tolist() == [per_class] * 10
    assert len(set(labels[:100])) == 10


def test_no_test_digit_is_trained_on():
    train, test = (read_idx(pair.images) for pair in find_idx_set(CONFIGS / "mnist-sample"))
    assert not {image.tobytes() for image in train} & {image.tobytes() for image in test}


def test_labels_belong_to_their_images():
    train, test = find_idx_set(CONFIGS / "mnist-sample")
    images, labels = map(read_idx, train)
    means = np.array([images[labels == digit].mean(axis=0) for digit in range(10)])
    distances = [np.square(read_idx(test.images) - mean).sum(axis=(1, 2)) for mean in means]
    # The nearest class mean reads about 80% of MNIST, and chance reads 10%.
    assert np.mean(np.argmin(distances, axis=0) == read_idx(test.labels)) > 0.7
