import gc
import multiprocessing
import threading
import time

import numpy as np
import pytest

from netrun.data import Feed, Loader
from netrun.data.cursor import InOrder
from netrun.data.prefetch import stop_if_unwanted
from netrun.errors import NetrunError


class Numbers(Loader):
    """Serves the records' numbers, and notes where each batch was loaded."""

    def __init__(self, before_load=lambda position: None):
        self.before_load, self.threads = before_load, {}

    def batches_ahead(self, batch_size):
        return 3

    def load(self, records, position):
        self.threads[position] = threading.current_thread()
        self.before_load(position)
        return [records]


def feed_of(loader):
    return Feed(loader, InOrder(lambda limit: min(limit, 7)), batch_size=2)


def test_later_batches_load_on_other_threads(next_batch):
    feed = feed_of(loader := Numbers())
    assert [next_batch(feed)[0].tolist() for _ in range(4)] == [[0, 1], [2, 3], [4, 5], [6, 0]]
    assert threading.current_thread() not in [loader.threads[position] for position in (2, 4, 6)]


def test_rewinding_and_resizing_overrule_what_was_loaded(next_batch):
    feed = feed_of(Numbers())
    next_batch(feed)
    feed.batch_size = 3
    assert next_batch(feed)[0].tolist() == [2, 3, 4]
    feed.rewind()
    assert next_batch(feed)[0].tolist() == [0, 1, 2]


def test_an_error_is_raised_in_the_caller_when_its_batch_is_due(next_batch):
    def fail(position):
        if position == 4:
            raise NetrunError("bad record")

    feed = feed_of(Numbers(fail))
    assert [next_batch(feed)[0][0] for _ in range(2)] == [0, 2]
    with pytest.raises(NetrunError, match="bad record"):
        next_batch(feed)


def test_threads_end_with_their_feed(next_batch):
    def load_forever(position):
        while position:
            stop_if_unwanted()
            time.sleep(0.001)

    before = set(threading.enumerate())
    feed = feed_of(Numbers(load_forever))
    next_batch(feed)
    threads = set(threading.enumerate()) - before
    del feed
    gc.collect()
    for thread in threads:
        thread.join(30)
    assert [thread.is_alive() for thread in threads] == [False] * 3


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_child_carries_on(next_batch):
    feed = feed_of(Numbers(lambda position: time.sleep(0.02)))
    next_batch(feed)

    def firsts():
        return [next_batch(feed)[0][0] for _ in range(5)]

    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(firsts()), daemon=True)
    child.start()
    assert results.get(timeout=30) == firsts() == [2, 4, 6, 1, 3]
    child.join()


def test_random_crops_do_not_depend_on_prefetching(open_feed, next_batch, write_idx, monkeypatch):
    monkeypatch.setattr("netrun.data.images.LARGE_BATCH", 1)
    write_idx("images", np.arange(75).reshape(3, 5, 5))
    runs = []
    for prefetch in 0, 4:
        feed = open_feed(
            'type: "Data" top: "x" transform_param { crop_size: 2 mirror: true } '
            f'data_param {{ backend: IDX source: "images" batch_size: 3 prefetch: {prefetch} }}'
        )
        runs.append([next_batch(feed)[0].tolist() for _ in range(6)])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]
