import numpy as np
import pytest
from numpy.testing import assert_array_equal

from netrun.errors import NetrunError

IMAGES = np.random.default_rng(0).integers(256, size=(2, 3, 4, 6), dtype=np.uint8)


@pytest.fixture
def open_list(tmp_path, open_feed, write_image):
    def open_with(content, settings='root_folder: "set/"'):
        write_image("set/a.png", IMAGES[0])
        write_image("set/my café 2.png", IMAGES[1])
        (tmp_path / "list.txt").write_bytes(content.encode())
        param = f'source: "list.txt" batch_size: 2 {settings}'
        return open_feed(f'type: "ImageData" top: "x" top: "y" image_data_param {{ {param} }}')

    return open_with


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        pytest.param("a.png 3\nmy café 2.png 4\n", [3, 4], id="clean"),
        pytest.param("\ufeffa.png 3\r\nmy café 2.png 4", [3, 4], id="bom-and-crlf"),
        pytest.param("\n a.png\t3 \n\nmy café 2.png   4\t\n\n", [3, 4], id="blanks-and-tabs"),
        pytest.param('# set 1\na.png 3\n"my café 2.png" 4', [3, 4], id="comment-and-quotes"),
        pytest.param("a.png 1.75\nmy café 2.png -2e1", [1.75, -20], id="fractions-are-kept"),
        pytest.param("a.png\nmy café 2.png", [0, 0], id="no-labels"),
    ],
)
def test_reads_lists_as_people_save_them(open_list, next_batch, content, labels):
    images, found = next_batch(open_list(content))
    assert_array_equal(images, IMAGES)
    assert found.tolist() == labels


def test_resizes_and_turns_grey(open_list, next_batch, write_image):
    write_image("grey.png", np.full((3, 9, 9), 77))
    images, _ = next_batch(open_list("grey.png 0", "is_color: false new_height: 2 new_width: 3"))
    assert_array_equal(images, np.full((2, 1, 2, 3), 77, np.float32), strict=True)


def test_survives_a_change_of_directory(open_list, next_batch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    feed = open_list("a.png 3\nmy café 2.png 4")
    monkeypatch.chdir(tmp_path / "set")
    assert_array_equal(next_batch(feed)[0], IMAGES)


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        pytest.param("\n", "", "lists no images", id="empty"),
        pytest.param("file label\nset/a.png 0", "", "line 1 .* not end in a label", id="header"),
        pytest.param("set/a.png 0\nset/a.png nan", "", "line 2 .* not end in a label", id="nan"),
        pytest.param("set/a.png 0\nb.png 1", "", r"`b\.png` \(line 2 of", id="missing-image"),
        pytest.param("set/a.png 0 1", "", "a space and one number", id="two-labels"),
        pytest.param("set/a.png,0", "", "a space and one number", id="commas"),
        pytest.param("list.txt 0", "", "not an image", id="not-an-image"),
        pytest.param("a.png 0", 'root_folder: "set"', "with a slash", id="no-slash"),
        pytest.param("set/a.png 0", "new_width: 3", "go together", id="one-size"),
    ],
)
def test_names_the_fault(open_list, next_batch, tmp_path, monkeypatch, content, settings, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NetrunError, match=message):
        next_batch(open_list(content, settings))
