import numpy as np
import pytest

from netrun.data.cursor import Cursor


def shuffled(group_sizes, seed=0):
    return Cursor(group_sizes, np.random.default_rng(seed), shuffle=True)


@pytest.mark.parametrize(
    ("group_sizes", "batches"),
    [
        pytest.param([4], [[0, 1], [2, 3], [0, 1]], id="exact-fit"),
        pytest.param([3], [[0, 1], [2, 0], [1, 2]], id="wraps-within-a-batch"),
        pytest.param([2], [[0, 1, 0, 1, 0], [1]], id="batch-larger-than-the-set"),
        pytest.param([2, 0, 1], [[0, 1], [2, 0]], id="groups-run-on"),
    ],
)
def test_order_without_shuffle(group_sizes, batches):
    cursor = Cursor(group_sizes, np.random.default_rng(0), shuffle=False)
    assert [cursor.take(len(batch)).tolist() for batch in batches] == batches


def test_each_epoch_is_a_new_permutation():
    epochs = shuffled([50]).take(150).reshape(3, 50).tolist()
    assert all(sorted(epoch) == list(range(50)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 3


def test_shuffle_permutes_groups_but_keeps_each_together():
    groups = shuffled([10, 10, 10]).take(600).reshape(20, 3, 10) // 10
    assert (groups == groups[:, :, :1]).all()
    assert set(groups[:, 0, 0]) == {0, 1, 2}


def test_order_depends_on_the_seed_and_not_on_the_batches():
    cursor = shuffled([20])
    in_batches = np.concatenate([cursor.take(7) for _ in range(10)]).tolist()
    assert in_batches == shuffled([20]).take(70).tolist()
    assert in_batches != shuffled([20], seed=1).take(70).tolist()


@pytest.mark.parametrize("position", [0, 7, 20, 65])
def test_setting_the_position_repeats_the_stream_from_there(position):
    cursor = shuffled([20])
    stream = cursor.take(100).tolist()
    cursor.position = position
    assert cursor.take(100 - position).tolist() == stream[position:]
