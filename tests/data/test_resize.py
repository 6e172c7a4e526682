import numpy as np
import pytest

from netrun.data.resize import resize

IMAGE = (np.arange(30).reshape(1, 5, 6) ** 2 * 37 % 256).astype(np.uint8)


# Recorded from OpenCV 4's `resize`.
@pytest.mark.parametrize(
    "expected",
    [
        [[35, 70, 143, 126], [145, 164, 174, 143]],
        [[208, 159, 105, 88, 109, 111, 22, 99, 197]],
        [[37, 80], [28, 101], [46, 83], [109, 0], [63, 174], [62, 174], [85, 80]],
        [[24, 116, 119], [159, 109, 99], [92, 157, 134]],
    ],
)
def test_gives_opencvs_pixels(expected):
    assert resize(IMAGE, *np.shape(expected)).tolist() == [expected]
