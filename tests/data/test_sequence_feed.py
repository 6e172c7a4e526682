import re
from pathlib import Path

import numpy as np
import pytest

from netrun import TEST, TRAIN, NetrunError
from netrun.solver.scores import evaluate

NAN = np.nan
LENGTHS = [2, 3, 1]
END_TO_END = {"x": [1, 2, 3, 4, 5, 6], "tag": [0, 1, 1, 0, 1, 0], "y": [7, 8, 9]}
PADDED = {
    "x": [[1, 2, NAN, NAN], [3, 4, 5, 99], [6, 99, 99, 99]],
    "tag": [[0, 1, 5, 5], [1, 0, 1, 5], [0, 5, 5, 5]],
    "y": [7, 8, 9],
}


@pytest.fixture
def sequence_net(tmp_path, monkeypatch, make_net):
    monkeypatch.chdir(tmp_path)

    def make(arrays, settings="batch_size: 3", phase=TEST, tops=("x", "y")):
        if arrays is not None:
            np.savez("set.npz", **{"lengths": LENGTHS, **arrays})
        text = f"""layer {{ name: "set" type: "SequenceData" top: {list(tops)}
                   sequence_data_param {{ source: "set.npz" {settings} }} }}"""
        return make_net(text, phase)

    return make


@pytest.mark.parametrize("arrays", [END_TO_END, PADDED], ids=["end-to-end", "padded"])
def test_tops_have_time_first_and_clean_padding(sequence_net, arrays):
    net = sequence_net(arrays, tops=["x", "cont", "tag", "lengths", "y", "mask"])
    assert {name: top.T.tolist() for name, top in net.forward().items()} == {
        "x": [[1, 2, 0], [3, 4, 5], [6, 0, 0]],
        "tag": [[0, 1, -1], [1, 0, 1], [0, -1, -1]],
        "cont": [[0, 1, 0], [0, 1, 1], [0, 0, 0]],
        "mask": [[1, 1, 0], [1, 1, 1], [1, 0, 0]],
        "lengths": LENGTHS,
        "y": [7, 8, 9],
    }


@pytest.mark.parametrize("dtype", ["u1", ">i4", "f2", "f8", "?"])
def test_features_and_targets_keep_their_axes(sequence_net, dtype):
    arrays = {
        "x": np.ones((6, 4, 5), dtype),
        "y": np.ones((3, 2), dtype),
        "z": np.ones((6, 2), dtype),
    }
    tops = sequence_net(arrays, "batch_size: 2 label_padding: -7", tops="xyz").forward()
    assert [top.shape for top in tops.values()] == [(3, 2, 4, 5), (2, 2), (3, 2, 2)]
    assert tops["z"][:, 0, 0].tolist() == [1, 1, -7]


NUMBERED = {"lengths": [2] * 40, "x": np.zeros(80), "y": np.arange(40)}


def one_pass(net):
    seen = []
    evaluate(net.assembly, after_batch=lambda _: seen.extend(net.blobs["y"].data.tolist()))
    return seen


def test_the_held_out_part_is_fixed_and_comes_from_all_over_the_file(sequence_net):
    train, test, again = (
        one_pass(sequence_net(NUMBERED, "batch_size: 7 holdout: 0.25", phase))
        for phase in (TRAIN, TEST, TEST)
    )
    assert sorted(train + test) == list(range(40))
    assert (len(test), test) == (10, again)
    assert min(test) < 20 < max(test)


@pytest.mark.parametrize(
    ("phase", "settings", "in_order"),
    [(TRAIN, "", False), (TRAIN, "shuffle: false", True), (TEST, "", True)],
)
def test_only_training_shuffles(sequence_net, phase, settings, in_order):
    seen = one_pass(sequence_net(NUMBERED, f"batch_size: 7 {settings}", phase))
    assert (seen == list(range(40))) == in_order


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"lengths": [2, 3, 2]}, "`x` in `set.npz` has the shape (6,), which does not fit"),
        ({"x": np.ones((3, 2))}, "padded, as (3, 3 or more, ...)"),
        ({"x": 1}, "has the shape ()"),
        ({"y": [1, 2]}, "`y` in `set.npz` has the shape (2,), for 3 sequences with 6 steps"),
        ({"y": 1}, "has the shape ()"),
        ({"y": ["a", "b", "a"]}, "holds <U1, not real numbers"),
        ({"x": np.ones(6, complex)}, "not real numbers"),
        (
            {"x": [1, 2, NAN, 4, 5, 6]},
            "`x` in `set.npz` holds NaN or infinity, first in sequence 1",
        ),
        ({"y": [0, 0, 1e300]}, "first in sequence 2"),
        ({"lengths": [3, 0, 3]}, "sequence 1 of `set.npz` has the length 0"),
        ({"lengths": [2.5, 2.5, 1]}, "has the length 2.5"),
        ({"lengths": [2, NAN, 1]}, "has the length nan"),
        ({"lengths": [2, 2**62, 1]}, "sequence 1"),
        ({"lengths": [1] * 6}, "every sequence in `set.npz` has the length 1"),
        ({"lengths": []}, "one number for each sequence"),
        ({"lengths": [[2, 4], [1, 1]]}, "one number for each sequence"),
    ],
)
def test_a_bad_array_is_named(sequence_net, change, words):
    with pytest.raises(NetrunError, match=re.escape(words)) as caught:
        sequence_net(END_TO_END | change)
    assert "--> net.prototxt:2:" in str(caught.value)
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tops": ["X"]}, "did you mean `x`"),
        ({"tops": ["frames"]}, "it holds `lengths`, `x`, `tag`, `y`"),
        ({"tops": ["cont", "x"]}, "the first top must name the array of the sequences"),
        ({"settings": ""}, "`batch_size`"),
        ({"settings": "batch_size: 4000000000"}, "more than a blob's limit"),
        ({"settings": "batch_size: 1 holdout: 0.1"}, "of only 3 sequences"),
    ],
)
def test_a_bad_setting_is_named(sequence_net, options, words):
    with pytest.raises(NetrunError, match=re.escape(words)) as caught:
        sequence_net(END_TO_END, **options)
    assert "damaged" not in str(caught.value)


def test_nothing_is_unpickled(sequence_net):
    class LeavesATrace:
        def __reduce__(self):
            return Path.touch, (Path("trace"),)

    with pytest.raises(NetrunError, match=r"(?s)not a plain array.*np\.concatenate"):
        sequence_net(END_TO_END | {"x": np.array([LeavesATrace()])})
    assert not Path("trace").exists()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_file_gives_an_error_or_the_right_numbers(sequence_net, save):
    save("set.npz", lengths=LENGTHS, x=END_TO_END["x"])
    whole = Path("set.npz").read_bytes()
    cuts = [whole[:end] for end in range(0, len(whole), 37)]
    flips = [whole[:n] + bytes([whole[n] ^ 0x49]) + whole[n + 1 :] for n in range(len(whole))]
    for content in cuts + flips:
        Path("set.npz").write_bytes(content)
        try:
            net = sequence_net(None, tops="x")
        except NetrunError:
            continue
        assert net.forward()["x"].T.tolist() == [[1, 2, 0], [3, 4, 5], [6, 0, 0]]


def test_a_lone_array_is_not_a_set(sequence_net):
    with Path("set.npz").open("wb") as file:
        np.save(file, np.ones((3, 3)))
    with pytest.raises(NetrunError, match=r"(?s)not a NumPy \.npz file.*np\.savez"):
        sequence_net(None)
