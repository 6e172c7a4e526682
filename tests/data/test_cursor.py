from functools import partial

import numpy as np
import pytest

from netrun.data.cursor import InOrder, Shuffled


def shuffled(group_sizes, seed=0):
    return Shuffled(group_sizes, np.random.default_rng(seed))


@pytest.mark.parametrize(
    ("size", "position", "expected"),
    [
        pytest.param(4, 2, [2, 3], id="exact-fit"),
        pytest.param(3, 2, [2, 0], id="wraps-within-a-batch"),
        pytest.param(3, 7, [1, 2], id="later-epoch"),
        pytest.param(2, 0, [0, 1, 0, 1, 0], id="batch-larger-than-the-set"),
    ],
)
def test_order_without_shuffle(size, position, expected):
    assert InOrder(partial(min, size)).records(position, len(expected)).tolist() == expected


def test_each_epoch_is_a_new_permutation():
    epochs = shuffled([50]).records(0, 150).reshape(3, 50).tolist()
    assert all(sorted(epoch) == list(range(50)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 3


def test_shuffle_permutes_groups_but_keeps_each_together():
    groups = shuffled([10, 10, 10]).records(0, 600).reshape(20, 3, 10) // 10
    assert (groups == groups[:, :, :1]).all()
    assert set(groups[:, 0, 0]) == {0, 1, 2}


def test_order_depends_on_the_seed_and_not_on_the_batches():
    cursor = shuffled([20])
    in_batches = np.concatenate([cursor.records(7 * n, 7) for n in range(10)]).tolist()
    assert in_batches == shuffled([20]).records(0, 70).tolist()
    assert in_batches != shuffled([20], seed=1).records(0, 70).tolist()


@pytest.mark.parametrize("position", [0, 7, 20, 65])
def test_the_stream_repeats_from_any_position(position):
    cursor = shuffled([20])
    stream = cursor.records(0, 100).tolist()
    assert cursor.records(position, 100 - position).tolist() == stream[position:]
