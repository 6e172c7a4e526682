import io
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from netrun.data import sources
from netrun.data.sets.arrays import Rows
from netrun.data.sets.base import DataSet
from netrun.data.sets.find import open_set
from netrun.data.sets.source import part_of
from netrun.errors import NetrunError
from netrun.formats.diagnostics import Place
from netrun.formats.image import decode_fitted
from netrun.proto.caffe_pb2 import TEST, TRAIN

CLEAN = "a,b,kind\n1.5,20,big cat\n-2,0.25,dog\n3,4,dog\n"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def opened(content, name="set.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return open_set(Path(name))


def everything(examples):
    return np.array(examples.read(np.arange(examples.size), examples.shape_of(0)))


def photo(name, value=0):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (2, 2), value).save(name, "PNG")


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN, id="clean"),
        pytest.param("\ufeff" + CLEAN.replace("\n", "\r\n"), id="bom-and-crlf"),
        pytest.param(CLEAN.replace("\n", "\r"), id="cr"),
        pytest.param(CLEAN.replace(",", "\t"), id="tabs"),
        pytest.param(CLEAN.replace(",", " , "), id="padded"),
        pytest.param(CLEAN.replace(",", ";").replace(".", ","), id="decimal-commas"),
        pytest.param(CLEAN.replace("\n", ",\n,,,\n\n"), id="empty-rows-and-column"),
        pytest.param("Pets of 2020,,\nweighed by me\n\n" + CLEAN, id="titles"),
        pytest.param("# 数据\n".encode("gbk") + CLEAN.encode() + b"# caf\xe9", id="comments"),
        pytest.param(CLEAN.replace("kind", "kind\ncm,kg,"), id="units"),
        pytest.param(CLEAN.replace("\n", ",checked\n"), id="remarks"),
        pytest.param(CLEAN.partition("\n")[2], id="no-header"),
        pytest.param(",a,b,kind\n0,1.5,20,big cat\n1,-2,.25,dog\n2,3,4,dog", id="pandas-index"),
        pytest.param('kind,a,b\n"big cat",1.5,2e1\ndog,-2,"0.25"\ndog,3,4', id="label-first"),
    ],
)
def test_tables_as_people_save_them(content):
    rows = opened(content).train
    assert everything(rows).reshape(3, 2).tolist() == [[1.5, 20], [-2, 0.25], [3, 4]]
    assert rows.labels.tolist() == ["big cat", "dog", "dog"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param("\n", "has no rows", id="empty"),
        pytest.param("a,b,kind\n", "no rows of numbers", id="header-alone"),
        pytest.param(CLEAN.replace("0.25", ""), "line 3 .* no value in the column `b`", id="gap"),
        pytest.param(CLEAN.replace("0.25", "nan"), "line 3 .* no value", id="nan"),
        pytest.param(CLEAN.replace("20", "20 kg"), "line 2 .* '20 kg'", id="unit"),
        pytest.param(CLEAN.replace("20", '"1,234"'), "line 2 .* '1,234'", id="thousands"),
        pytest.param("a;b;c\n1,5;1.234;0\n2;3;1", "line 2 .* '1.234'", id="both-marks"),
        pytest.param(CLEAN + "1,2,3,dog", "line 5 .* has 4 cells", id="long-row"),
        pytest.param(CLEAN + "1,2", "line 5 .* no value in the column `kind`", id="short-row"),
        pytest.param(CLEAN.encode() + b"1,2,caf\xe9", "line 5 .* not UTF-8", id="latin-1"),
        pytest.param(CLEAN.encode("utf-16"), "UTF-16", id="utf-16"),
        pytest.param(b"PK\x03\x04", "workbook", id="xlsx"),
        pytest.param("a.png 0\nb.png 1", r"`b\.png` \(line 2 ", id="missing-image"),
        pytest.param("a.png 0\na.png", "line 2 .* no label", id="missing-label"),
        pytest.param("a.png 0 1\na.png 1 1", "line 1 .* several labels", id="two-labels"),
    ],
)
def test_a_faulty_text_file_is_explained(content, message):
    photo("a.png")
    with pytest.raises(NetrunError, match=message):
        opened(content)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param("x/a.png 3\nx/b, c.PNG 4\n", id="clean"),
        pytest.param("\ufeffx/a.png\t3\r\n\r\nx\\b, c.PNG   4 \r\n", id="windows"),
        pytest.param("My photos\nfile label\n# no\nx/a.png 3\nx/b, c.PNG 4", id="title"),
        pytest.param('file,label\nx/a.png,3\n"x/b, c.PNG",4', id="csv"),
        pytest.param("id;class;file\n1;3;x/a.png\n2;4;x/b, c.PNG", id="more-columns"),
        pytest.param("a.png 3\nb, c.PNG 4", id="in-a-folder-beside-the-list"),
    ],
)
def test_lists_as_people_save_them(content):
    photo("x/a.png", 10), photo("x/b, c.PNG", 20)
    photos = opened(content, "list.txt").train
    assert everything(photos)[:, 0, 0, 0].tolist() == [10, 20]
    assert photos.labels.tolist() == [3, 4]


@pytest.mark.parametrize(
    ("files", "path", "train", "test"),
    [
        pytest.param("car/1 train/1 train/2", "", "car train train", "", id="a-class-of-trains"),
        pytest.param("a/1 a/deep/2 b/1 b/.1 loose", "", "a a b", "", id="deep-hidden-loose"),
        pytest.param("train/a/1 train/b/1 val/b/1 test/a/1", "", "a b", "b", id="val-first"),
        pytest.param("Train/a/1 Train/b/1 Test/b/1", "Train", "a b", "b", id="neighbour"),
        pytest.param("train/a/1 train/b/1 test/1", "", "a b", "", id="test-without-labels"),
    ],
)
def test_folders_of_photos(files, path, train, test):
    for name in files.split():
        photo(f"set/{name}")
    data = open_set(Path("set", path))
    assert data.train.labels.tolist() == train.split()
    assert (data.test.labels.tolist() if data.test else []) == test.split()


@pytest.mark.parametrize("memory", [1000, 50])
def test_arrays_are_told_by_their_names(monkeypatch, memory):
    monkeypatch.setattr("netrun.data.hdf5.MEMORY_BUDGET", memory)
    x, y = np.arange(12.0).reshape(6, 2), np.arange(6)
    np.savez("keras.npz", x_train=x[:4], y_train=y[:4], x_test=x[4:], y_test=y[4:])
    for name, part in (("a", np.s_[:1]), ("b", np.s_[1:4]), ("c", np.s_[4:])):
        with h5py.File(f"{name}.h5", "w") as file:
            file["data"], file["label"] = x[part], y[part, None]
    Path("train.txt").write_text("a.h5\nb.h5"), Path("test.txt").write_text("c.h5")
    for data in map(open_set, map(Path, ["keras.npz", "train.txt"])):
        assert_array_equal(everything(data.train).reshape(4, 2), x[:4])
        assert data.test.labels.tolist() == [4, 5]


def test_pickles_are_not_read():
    np.savez("set.npz", x=np.array([[1], None], object), y=[0, 1])
    with pytest.raises(NetrunError, match="would run code"):
        open_set(Path("set.npz"))


def test_a_holdout_takes_its_share_of_each_class_and_nothing_twice():
    labels = np.repeat([0, 1, 2], [70, 20, 10])
    data = DataSet(Rows.of(np.zeros((100, 1)), labels, "x"))
    train, test = (part_of(data, 0.1, phase, Place.nowhere())[1] for phase in (TRAIN, TEST))
    assert np.bincount(labels[test]).tolist() == [7, 2, 1]
    assert sorted([*train, *test]) == list(range(100))


def test_a_photo_is_seen_upright_and_on_white():
    def fitted(image, **how):
        image.save(content := io.BytesIO(), **how)
        return decode_fitted(content.getvalue(), (3, 8, 8))

    red_left = Image.new("RGB", (400, 200))
    red_left.paste("red", (0, 0, 200, 200))
    turn_right = Image.Exif()
    turn_right[0x0112] = 6
    upright = fitted(red_left, format="JPEG", exif=turn_right)
    np.testing.assert_allclose(upright[:, [0, 7], 7].T, [[0, 0, 255], [0, 0, 0]], atol=3)
    assert (fitted(Image.new("RGBA", (3, 3)), format="PNG") == 255).all()
    assert (fitted(Image.new("I;16", (3, 3), 0x8000), format="PNG") == 128).all()


def test_the_cache_keeps_what_fits_and_decodes_only_the_rest(monkeypatch):
    class Counted(sources.ArraySource):
        decodes, asked = True, ()

        def read(self, records):
            self.asked += tuple(records)
            return super().read(records)

    images = np.arange(6 * 64, dtype=np.uint8).reshape(6, 1, 8, 8)
    source = Counted(images, np.arange(6))
    monkeypatch.setattr(sources, "DECODED_BYTES", 3 * 64)
    cached = sources.cached_if_small(source)
    for records in ([0, 1, 5], [5, 1, 2], [2, 0]):
        found, labels = cached.read(np.array(records))
        assert_array_equal(found, images[records])
        assert list(labels) == records
    assert source.asked == (0, 1, 5, 5, 2)
