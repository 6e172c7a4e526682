import numpy as np
import pytest

from netrun import TEST, TRAIN, NetrunError


@pytest.fixture
def sums(make_net):
    def make(settings, phase=TRAIN):
        text = f"""layer {{ name: "sums" type: "AdditionData" top: ["data", "label", "cont"]
                   addition_data_param {{ {settings} }} }}"""
        return make_net(text, phase)

    return make


@pytest.mark.parametrize("digits", [2, 3, 9])
def test_the_labels_are_the_sum_with_its_lowest_digit_first(sums, digits):
    tops = sums(f"digits: {digits} batch_size: 50").forward()
    columns = (tops[name].T.astype(int).tolist() for name in ("data", "label", "cont"))
    for data, label, cont in zip(*columns, strict=True):
        text = "".join("0123456789+="[symbol] for symbol in data)
        a, b = map(int, text.rstrip("=").split("+"))
        assert text == f"{a}+{b}" + "=" * (digits + 1)
        assert len(str(a)) == len(str(b)) == digits
        answer = [int(digit) for digit in reversed(f"{a + b:0{digits + 1}}")]
        assert label == [-1] * (2 * digits + 1) + answer
        assert cont == [0] + [1] * (len(text) - 1)


def test_no_test_sum_is_trained_on_in_either_order(sums):
    def whole_set(phase):
        net = sums("batch_size: 1", phase)
        net.layers[0].feed.batch_size = net.layers[0].feed.size
        data = net.forward()["data"].astype(int)
        return [100, 10, 1] @ data[:3], [100, 10, 1] @ data[4:7]

    trained, (a, b) = np.zeros((1000, 1000), bool), whole_set(TEST)
    trained[whole_set(TRAIN)] = True
    assert trained.sum() == pytest.approx(0.9 * 900**2, rel=0.01)
    assert len(set(zip(a, b, strict=True))) == len(a) == 10_000
    assert not (trained[a, b] | trained[b, a]).any()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("digits: 1 batch_size: 1", "`digits` must be from 2 to 9"),
        ("digits: 10 batch_size: 1", "`digits` must be from 2 to 9"),
        ("", "`batch_size` must be at least 1"),
        ("batch_size: 4000000000", "more than a blob's limit"),
    ],
)
def test_error(sums, settings, words):
    with pytest.raises(NetrunError, match=words):
        sums(settings)
