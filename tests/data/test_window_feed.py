import numpy as np
import pytest
from numpy.testing import assert_array_equal

from netrun.errors import NetrunError

IMAGE = np.random.default_rng(0).integers(1, 256, size=(3, 12, 12), dtype=np.uint8)
HEADER = "# 0\na.png\n3\n12\n12\n"


@pytest.fixture
def open_windows(tmp_path, open_feed, write_image):
    def open_with(windows, settings="", transform="crop_size: 4"):
        write_image("a.png", IMAGE)
        (tmp_path / "windows.txt").write_text(f"{HEADER}{len(windows)}\n" + "\n".join(windows))
        return open_feed(
            f'type: "WindowData" top: "x" top: "y" transform_param {{ {transform} }} '
            f'window_data_param {{ source: "windows.txt" batch_size: 8 {settings} }}'
        )

    return open_with


def test_background_comes_first_and_has_class_0(open_windows, next_batch):
    windows = ["7 0.9 1 2 4 5", "7 0.1 8 8 11 11", "9 0.4 0 0 3 3"]
    transform = "crop_size: 4 mean_value: 10 scale: 2"
    images, labels = next_batch(open_windows(windows, "bg_threshold: 0.3", transform))
    assert labels.tolist() == [0] * 6 + [7] * 2
    expected = np.float32([IMAGE[:, 8:, 8:]] * 6 + [IMAGE[:, 2:6, 1:5]] * 2)
    assert_array_equal(images, (expected - 10) * 2)


@pytest.mark.parametrize(
    ("window", "settings", "rows", "columns"),
    [
        pytest.param("0 0 3 3", "context_pad: 1", (-1, 6), (-1, 6), id="context-leaves-the-image"),
        pytest.param("7 3 12 4", 'crop_mode: "square"', (1, 8), (7, 14), id="square"),
    ],
)
def test_what_lies_outside_the_image_is_0(
    open_windows, next_batch, window, settings, rows, columns
):
    # A crop of 7 makes both of these warps copies.
    feed = open_windows(
        [f"1 1 {window}"], f"fg_fraction: 1 {settings}", "crop_size: 7 mirror: true"
    )
    padded = np.pad(IMAGE, [(0, 0), (5, 5), (5, 5)]).astype(np.float32)
    view = padded[:, rows[0] + 5 : rows[1] + 5, columns[0] + 5 : columns[1] + 5]
    seen = {image.tobytes() for _ in range(3) for image in next_batch(feed)[0]}
    assert seen == {view.tobytes(), view[..., ::-1].tobytes()}


@pytest.mark.parametrize(
    ("windows", "settings", "message"),
    [
        ([], "", "has no windows"),
        (["1 0.9 0 0 3"], "", "line 7 .* whole coordinate, found the end"),
        (["cat 0.9 0 0 3 3"], "", "line 7 .* a class, found 'cat'"),
        (["1 0.9 0 0 3 3"], "", "overlap below `bg_threshold`"),
        (["1 0.1 0 0 3 3"], "", "overlap of `fg_threshold` or more"),
        (["0 0.9 0 0 3 3"], "", "class below 1"),
        (["1 0.9 20 0 23 3"], "fg_fraction: 1", "line 2 .* window 20 0 23 3 covers none"),
        (["1 0.9 0 0 3 3"], "context_pad: 2", "`crop_size` above 4"),
        (["1 0.9 0 0 3 3"], 'crop_mode: "Square"', "must be"),
    ],
)
def test_names_the_fault(open_windows, next_batch, windows, settings, message):
    with pytest.raises(NetrunError, match=message):
        next_batch(open_windows(windows, settings))
