import itertools

import numpy as np
import pytest

from netrun.data.transform import Transform
from netrun.errors import NetrunError
from netrun.proto import caffe_pb2

IMAGES = np.arange(3 * 2 * 4 * 5, dtype=np.uint8).reshape(3, 2, 4, 5)
LABELS = np.array([7, 8, 9], np.uint8)
MEAN = np.random.default_rng(0).uniform(0, 100, (2, 4, 5)).astype(np.float32)
BOTH_FILES = 'backend: IDX source: "images" label_source: "labels"'


@pytest.fixture(autouse=True)
def files(tmp_path, write_idx):
    write_idx("images", IMAGES)
    write_idx("labels", LABELS)
    mean = caffe_pb2.BlobProto(num=1, channels=2, height=4, width=5, data=MEAN.ravel())
    (tmp_path / "mean").write_bytes(mean.SerializeToString())


def data_layer(data=f"{BOTH_FILES} batch_size: 2", transform="", tops=("data", "label")):
    """The tops are on line 2, `data_param` on line 3 and `transform_param` on line 4."""
    top_fields = " ".join(f'top: "{top}"' for top in tops)
    return f'type: "Data"\n{top_fields}\ndata_param {{ {data} }}\ntransform_param {{ {transform} }}'


def transformed(image, mean=0, scale=1, corner=(0, 0), size=(4, 5), mirror=False):
    """Caffe's transform of one image, pixel by pixel."""
    mean = np.broadcast_to(np.float32(mean), image.shape)
    out = np.empty((len(image), *size), np.float32)
    for channel, row, column in np.ndindex(out.shape):
        source = channel, corner[0] + row, corner[1] + column
        value = (np.float32(image[source]) - mean[source]) * np.float32(scale)
        out[channel, row, -1 - column if mirror else column] = value
    return out


def test_batches_wrap_as_in_caffe(open_feed, next_batch):
    feed = open_feed(data_layer())
    for records in [0, 1], [2, 0], [1, 2]:
        images, labels = next_batch(feed)
        np.testing.assert_array_equal(images, IMAGES[records])
        np.testing.assert_array_equal(labels, LABELS[records])


def test_a_smaller_last_batch_covers_the_set_once(open_feed, next_batch):
    feed = open_feed(data_layer())
    next_batch(feed)
    feed.rewind()
    assert next_batch(feed)[1].tolist() == [7, 8]
    feed.batch_size = feed.size - 2
    assert feed.shapes() == [(1, 2, 4, 5), (1,)]
    assert next_batch(feed)[1].tolist() == [9]


def test_shuffle_keeps_images_with_their_labels(open_feed, next_batch):
    images, labels = next_batch(open_feed(data_layer(f"{BOTH_FILES} batch_size: 60 shuffle: true")))
    np.testing.assert_array_equal(images, IMAGES[labels.astype(int) - 7])
    assert len(np.unique(labels.reshape(20, 3), axis=0)) > 1


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        pytest.param((3, 6), (2, 6, 1, 1), id="vectors"),
        pytest.param((3, 4, 5), (2, 1, 4, 5), id="grey"),
        pytest.param((3, 2, 4, 5), (2, 2, 4, 5), id="planes"),
    ],
)
def test_one_top_needs_no_labels(open_feed, write_idx, stored, expected):
    write_idx("images", np.zeros(stored))
    feed = open_feed(data_layer('backend: IDX source: "images" batch_size: 2', tops=["data"]))
    assert feed.shapes() == [expected]


@pytest.mark.parametrize(("stored", "named"), [("other.gz", "other"), ("other", "other.gz")])
def test_finds_a_file_with_or_without_gz(open_feed, next_batch, write_idx, stored, named):
    write_idx(stored, [4, 5, 6])
    data = f'backend: IDX source: "images" label_source: "{named}" batch_size: 3'
    assert next_batch(open_feed(data_layer(data)))[1].tolist() == [4, 5, 6]


@pytest.mark.parametrize(
    ("transform", "deprecated", "reference"),
    [
        pytest.param("scale: 0.1", "", {"scale": 0.1}, id="scale"),
        pytest.param("mean_value: 9", "", {"mean": 9}, id="one-mean-for-all-channels"),
        pytest.param(
            "mean_value: [1.5, 200] scale: 0.3",
            "",
            {"mean": [[[1.5]], [[200]]], "scale": 0.3},
            id="mean-comes-before-scale",
        ),
        pytest.param('mean_file: "mean"', "", {"mean": MEAN}, id="mean-file"),
        pytest.param(
            "crop_size: 2 mean_value: 3",
            "",
            {"mean": 3, "corner": (1, 1), "size": (2, 2)},
            id="centre-rounds-down",
        ),
        pytest.param(
            'crop_size: 3 mean_file: "mean" scale: 2',
            "",
            {"mean": MEAN, "scale": 2, "corner": (0, 1), "size": (3, 3)},
            id="mean-is-cropped-too",
        ),
        pytest.param("scale: 3", "scale: 2", {"scale": 3}, id="old-fields-are-ignored-as-in-caffe"),
    ],
)
def test_fixed_transforms(open_feed, next_batch, transform, deprecated, reference):
    layer = data_layer(f"{BOTH_FILES} batch_size: 3 {deprecated}", transform)
    images, _ = next_batch(open_feed(layer, caffe_pb2.TEST))
    np.testing.assert_array_equal(images, [transformed(image, **reference) for image in IMAGES])


@pytest.mark.parametrize(
    ("phase", "mirror", "corners"),
    [
        pytest.param(caffe_pb2.TRAIN, False, list(np.ndindex(2, 3)), id="train-crops-anywhere"),
        pytest.param(caffe_pb2.TRAIN, True, list(np.ndindex(2, 3)), id="train-mirrors"),
        pytest.param(caffe_pb2.TEST, True, [(0, 1)], id="test-mirrors-too"),
    ],
)
def test_random_transforms_give_every_view_and_no_other(
    open_feed, next_batch, phase, mirror, corners
):
    transform = f'crop_size: 3 mean_file: "mean" scale: 0.5 mirror: {mirror}'
    images, _ = next_batch(open_feed(data_layer(f"{BOTH_FILES} batch_size: 900", transform), phase))
    assert {image.tobytes() for image in images} == {
        transformed(image, MEAN, 0.5, corner, (3, 3), mirrored).tobytes()
        for image, corner, mirrored in itertools.product(IMAGES, corners, {False, mirror})
    }


@pytest.mark.parametrize(
    ("source", "label_source", "message"),
    [
        pytest.param("labels", "images", "labels` does not hold images.*swapped", id="swapped"),
        pytest.param("images", "images", "images` does not hold one label", id="images-twice"),
        pytest.param("images", "few", "few` has 2 labels, but `images` has 3", id="counts-differ"),
        pytest.param("absent", "labels", "image file `absent`", id="missing-images"),
        pytest.param("images", "mean", "mean` is not an IDX file", id="not-idx"),
        pytest.param("images", "", "`label` needs a `label_source`", id="no-label-source"),
        pytest.param("", "labels", "needs a `source`", id="no-source"),
    ],
)
def test_refuses_the_wrong_files(open_feed, write_idx, source, label_source, message):
    write_idx("few", [0, 1])
    data = f'backend: IDX source: "{source}" label_source: "{label_source}" batch_size: 1'
    with pytest.raises(NetrunError, match=f"(?s){message}") as caught:
        open_feed(data_layer(data))
    assert "net.prototxt:3:" in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "line", "message"),
    [
        ({"data": BOTH_FILES}, 3, "`batch_size` for `images` must be at least 1"),
        ({"data": f"{BOTH_FILES} batch_size: 0"}, 3, "must be at least 1"),
        ({"data": f"{BOTH_FILES} batch_size: 100000000"}, 3, "more than a blob's limit"),
        ({"transform": "crop_size: 5"}, 4, "5 does not fit in image 0, which is 4x5"),
        ({"transform": "mean_value: [1, 2, 3]"}, 4, "3 of `mean_value` for 2-channel images"),
        ({"transform": 'mean_value: 1 mean_file: "mean"'}, 4, "exclude each other"),
        ({"transform": 'mean_file: "absent"'}, 4, "mean file `absent`"),
        ({"transform": 'mean_file: "images"'}, 4, "images`"),
    ],
)
def test_points_at_the_faulty_setting(open_feed, settings, line, message):
    with pytest.raises(NetrunError, match=message) as caught:
        open_feed(data_layer(**settings))
    assert f"net.prototxt:{line}:" in str(caught.value)


def test_refuses_a_mean_of_another_size(open_feed, write_idx):
    write_idx("images", np.zeros((3, 2, 5, 4)))
    with pytest.raises(NetrunError, match="is 2x4x5, but image 0 is 2x5x4"):
        open_feed(data_layer(transform='mean_file: "mean"'))


@pytest.mark.parametrize("mean", ['mean_file: "mean"', "mean_value: [1, 2]", ""])
@pytest.mark.parametrize("phase", [caffe_pb2.TRAIN, caffe_pb2.TEST])
def test_a_list_of_images_is_transformed_like_a_stack(parse_layer, mean, phase):
    layer, place = parse_layer(f"transform_param {{ crop_size: 3 mirror: true scale: 2 {mean} }}")
    transform = Transform(layer.transform_param, place, phase)
    images = IMAGES.repeat(9, axis=0)
    listed, stacked = (transform.apply(form, (5,)) for form in (list(images), images))
    np.testing.assert_array_equal(listed, stacked)


def test_warns_of_a_transform_in_the_wrong_block(open_feed, caplog):
    open_feed(data_layer(f"{BOTH_FILES} batch_size: 1 scale: 2"))
    assert "`scale` has no effect here" in caplog.text
