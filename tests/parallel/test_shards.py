"""What each rank reads. That takes no other rank, so these run in one process."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import netrun
from netrun.data.cursor import InOrder
from netrun.data.feed import Feed, Loader, Shard
from netrun.parallel import exchange
from netrun.parallel.nccl import NcclTeam
from netrun.parallel.shards import shard_training_data


class Numbers(Loader):
    def load(self, records, position):
        return [records]

    def batches_ahead(self, batch_size):
        return 2


@pytest.mark.parametrize(
    ("shard", "expected"),
    [
        pytest.param(Shard(), [0, 1, 2, 3, 4, 5], id="alone"),
        pytest.param(Shard(1, 3), [1, 4, 7, 10, 2, 5], id="in-turn"),
        pytest.param(Shard(2, 3, consecutive=True), [8, 9, 10, 0, 1, 2], id="consecutive"),
    ],
)
def test_a_feed_gives_a_rank_its_records(shard, expected):
    feed, batches = Feed(Numbers(), InOrder(partial(min, 11)), batch_size=2), np.zeros((3, 2))
    feed.shard = shard
    for batch in batches:
        feed.fill([batch])
    assert batches.ravel().tolist() == expected


def labels_of_rank(make_net, text, rank, passes, arrays=None):
    net = make_net(text)
    shard_training_data(net.assembly, NcclTeam(rank, 2))
    if arrays is not None:
        net.set_input_arrays(*arrays)
    return np.concatenate([net.forward()["label"].copy() for _ in range(passes)]).squeeze()


def test_text_streams_go_on_where_they_stopped_and_do_not_overlap(make_net, tmp_path):
    (tmp_path / "text").write_text("abcdefghijklmnop")
    text = f"""layer {{ name: "t" type: "TextData" top: ["data", "label", "cont"] text_data_param {{
        source: "{(tmp_path / "text").as_posix()}" steps: 2 batch_size: 2 holdout: 0 }} }}"""
    streams = [stream for rank in (0, 1) for stream in labels_of_rank(make_net, text, rank, 2).T]
    assert [bytes(x.astype("uint8")) for x in streams] == [b"abcd", b"ijkl", b"efgh", b"mnop"]


def test_memory_data_is_divided_and_each_rank_comes_to_see_all(make_net):
    text = """layer { name: "m" type: "MemoryData" top: ["data", "label"]
        memory_data_param { batch_size: 1 channels: 1 height: 1 width: 1 } }"""
    arrays = np.zeros((4, 1, 1, 1)), np.arange(4)
    found = [labels_of_rank(make_net, text, rank, 4, arrays) for rank in (0, 1)]
    assert_array_equal(found, [[0, 2, 1, 3], [1, 3, 0, 2]])


@pytest.mark.parametrize(
    ("batch", "width", "cuts"),
    [
        pytest.param(8, 100, [], id="small-gradients"),
        pytest.param(8, 3000, [3, 2], id="large-gradients"),
        pytest.param(100_000, 3000, [], id="far-larger-blobs"),
    ],
)
def test_the_backward_pass_is_cut_only_where_that_can_pay(make_net, batch, width, cuts):
    text = "".join(
        f"""layer {{ name: "x{n + 1}" type: "InnerProduct" bottom: "x{n}" top: "x{n + 1}"
            inner_product_param {{ num_output: {width} }} }}"""
        for n in range(3)
    )
    assert exchange._choose_cuts(make_net(text, x0=(batch, width)).assembly) == cuts


def test_a_numbered_solver_refuses_to_train_until_it_is_joined(tmp_path):
    assert (netrun.solver_count(), netrun.solver_rank()) == (1, 0)
    netrun.set_solver_count(4)
    netrun.set_solver_rank(3)
    netrun.set_multiprocess(True)
    assert (netrun.solver_count(), netrun.solver_rank()) == (4, 3)
    (tmp_path / "net").write_text('input: "x" input_shape { dim: 1 }')
    solver = netrun.get_solver(tmp_path / "net")
    with pytest.raises(netrun.NetrunError, match="solver 3 of 4 has not been joined"):
        solver.step(1)
    with pytest.raises(netrun.NetrunError, match="this one is on the CPU"):
        netrun.NCCL(solver, b"")
    netrun.set_solver_rank(4)
    with pytest.raises(netrun.NetrunError, match="no solver of rank 4 among 4"):
        netrun.get_solver(tmp_path / "net")
