import pytest

from netrun.data import find_idx_set
from netrun.errors import NetrunError

MNIST = [
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
]
GZIPPED = [f"{name}.gz" for name in MNIST]
DOTTED = [name.replace("-idx", ".idx") for name in MNIST]


def emnist(subset):
    return [f"emnist-{subset}-{name.replace('t10k', 'test')}" for name in GZIPPED]


def folder_with(folder, names):
    for name in names:
        if name.endswith("/"):
            (folder / name).mkdir()
        else:
            (folder / name).touch()
    return folder


@pytest.mark.parametrize(
    ("expected", "others"),
    [
        pytest.param(MNIST, ["README.md"], id="plain"),
        pytest.param(GZIPPED, [], id="gzipped"),
        pytest.param(DOTTED, [], id="dot-before-idx"),
        pytest.param([name.upper() for name in GZIPPED], [], id="upper-case"),
        pytest.param(emnist("digits"), ["emnist-digits-mapping.txt"], id="emnist"),
        pytest.param(MNIST[:2] + GZIPPED[2:], [], id="partly-unpacked"),
        pytest.param(MNIST, GZIPPED, id="unpacked-file-wins-over-its-archive"),
        pytest.param(DOTTED, [f"{name}/" for name in MNIST], id="folders-are-ignored"),
        pytest.param(MNIST, [f"._{name}" for name in MNIST], id="macos-metadata-is-ignored"),
        pytest.param(GZIPPED, [f"{GZIPPED[0]}.part"], id="partial-download-is-ignored"),
    ],
)
def test_finds_the_four_files(tmp_path, expected, others):
    train, test = find_idx_set(folder_with(tmp_path, expected + others))
    found = [train.images, train.labels, test.images, test.labels]
    assert found == [tmp_path / name for name in expected]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        pytest.param([], "no IDX file of train images", id="empty"),
        pytest.param(MNIST[:3], "no IDX file of test labels", id="one-missing"),
        pytest.param(MNIST + DOTTED[:1], "several files of train images", id="two-spellings"),
        pytest.param(emnist("digits") + emnist("letters"), "several data sets", id="two-sets"),
        pytest.param(MNIST[:2] + emnist("digits")[2:], "several data sets", id="halves-of-two"),
    ],
)
def test_refuses_a_missing_or_ambiguous_set(tmp_path, names, message):
    with pytest.raises(NetrunError, match=message):
        find_idx_set(folder_with(tmp_path, names))


def test_refuses_a_missing_folder(tmp_path):
    with pytest.raises(NetrunError, match=r"cannot list the folder .*nowhere"):
        find_idx_set(tmp_path / "nowhere")
