import numpy as np
import pytest
from numpy.testing import assert_array_equal

from netrun.data import sources
from netrun.errors import NetrunError
from netrun.proto.caffe_pb2 import TEST, Datum

IMAGES = np.random.default_rng(0).integers(256, size=(5, 3, 4, 6), dtype=np.uint8)
LABELS = [0, 1, 200, -1, 70000]


def raw(image, label=0, **fields):
    channels, height, width = image.shape
    fields = fields or {"data": image.tobytes()}
    return Datum(channels=channels, height=height, width=width, label=label, **fields)


def data_layer(settings="backend: LMDB batch_size: 2", transform=""):
    return f"""type: "Data" top: "x" top: "label"
        data_param {{ source: "db" {settings} }} transform_param {{ {transform} }}"""


@pytest.mark.parametrize("cache_bytes", [0, 1 << 20], ids=["streamed", "cached"])
@pytest.mark.parametrize("backend", ["LMDB", "LEVELDB"])
@pytest.mark.parametrize("kind", ["bytes", "floats", "encoded"])
def test_serves_each_kind_of_datum(
    open_feed, next_batch, write_database, write_image, monkeypatch, kind, backend, cache_bytes
):
    monkeypatch.setattr(sources, "CACHE_BYTES", cache_bytes)
    images = IMAGES / 4 if kind == "floats" else IMAGES
    make = {
        "bytes": raw,
        "floats": lambda image, label: raw(image, label, float_data=image.ravel()),
        "encoded": lambda image, label: Datum(
            data=write_image("image.png", image), label=label, encoded=True
        ),
    }[kind]
    write_database(map(make, images, LABELS), backend.lower())
    feed = open_feed(data_layer(f"backend: {backend} batch_size: 2"))
    for records in [0, 1], [2, 3], [4, 0], [1, 2]:
        batch, labels = next_batch(feed)
        assert_array_equal(batch, images[records])
        assert labels.tolist() == [LABELS[record] for record in records]
    assert feed.size == 5


def test_shuffles(open_feed, next_batch, write_database):
    write_database(map(raw, IMAGES, range(5)))
    images, labels = next_batch(open_feed(data_layer("backend: LMDB batch_size: 50 shuffle: true")))
    assert_array_equal(images, IMAGES[labels.astype(int)])
    assert_array_equal(np.sort(labels.reshape(10, 5)), [range(5)] * 10)
    assert len(np.unique(labels.reshape(10, 5), axis=0)) > 1


def test_a_batch_takes_the_shape_of_its_first_record(open_feed, next_batch, write_database):
    images = [IMAGES[0], IMAGES[1, :, :2, :3]]
    write_database(map(raw, images))
    feed = open_feed(data_layer("backend: LMDB batch_size: 1"))
    for image in images * 2:
        assert_array_equal(next_batch(feed)[0], [image])


def test_a_crop_evens_out_the_sizes(open_feed, next_batch, write_database):
    write_database([raw(IMAGES[0]), raw(IMAGES[1, :, :2, :3])])
    batch, _ = next_batch(open_feed(data_layer(transform="crop_size: 2"), TEST))
    assert_array_equal(batch, [IMAGES[0, :, 1:3, 2:4], IMAGES[1, :, :2, :2]])


@pytest.mark.parametrize(("transform", "channels"), [("force_color", 3), ("force_gray", 1)])
def test_forced_channels(open_feed, next_batch, write_database, write_image, transform, channels):
    files = [write_image("image.png", np.full((count, 2, 2), 9)) for count in (1, 3)]
    write_database(Datum(data=content, encoded=True) for content in files)
    batch, _ = next_batch(open_feed(data_layer(transform=f"{transform}: true")))
    assert_array_equal(batch, np.full((2, channels, 2, 2), 9, np.float32), strict=True)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        pytest.param(b"\xff\xff", "not a Datum", id="not-a-datum"),
        pytest.param(raw(IMAGES[0], data=b"abc"), "3 values for the shape 3x4x6", id="too-short"),
        pytest.param(raw(IMAGES[0]).SerializeToString()[:-5], "not a Datum", id="cut-short"),
        pytest.param(Datum(data=b"abc", encoded=True), "not an image", id="not-an-image"),
        pytest.param(raw(IMAGES[0, :, :2]), "is 3x2x6, but the first", id="another-size"),
    ],
)
def test_names_a_bad_record_when_its_turn_comes(
    open_feed, next_batch, write_database, record, message
):
    write_database([*map(raw, IMAGES[:3]), record])
    feed = open_feed(data_layer())
    next_batch(feed)
    with pytest.raises(NetrunError, match=f"the record 'key0003' of `.*db`.*{message}"):
        next_batch(feed)
