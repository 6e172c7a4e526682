import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pytest

from netrun.data import hdf5
from netrun.errors import NetrunError

LABELS = np.arange(9)
DATA = np.arange(9 * 6.0).reshape(9, 2, 3)


@pytest.fixture
def write_files(tmp_path):
    def write(*files, **options):
        for index, datasets in enumerate(files):
            with h5py.File(tmp_path / f"{index}.h5", "w") as file:
                for name, values in datasets.items():
                    file.create_dataset(name, data=values, **options)
        (tmp_path / "list.txt").write_text("".join(f"{i}.h5\n" for i in range(len(files))))

    return write


@pytest.fixture(params=[10_000, 300, 0], ids=["set-fits", "one-file-fits", "nothing-fits"])
def two_files(request, monkeypatch, write_files):
    monkeypatch.setattr(hdf5, "MEMORY_BUDGET", request.param)
    write_files(*({"data": DATA[rows], "label": LABELS[rows]} for rows in np.split(LABELS, [4, 4])))


def hdf5_layer(param='source: "list.txt" batch_size: 2', rest='top: "data" top: "label"'):
    return f'type: "HDF5Data"\n{rest}\nhdf5_data_param {{ {param} }}'


@pytest.mark.parametrize("batch_size", [1, 4, 7, 20])
def test_batches_run_through_the_files_and_wrap(two_files, open_feed, next_batch, batch_size):
    feed = open_feed(hdf5_layer(f'source: "list.txt" batch_size: {batch_size}'))
    assert feed.size == 9
    assert feed.shapes() == [(batch_size, 2, 3), (batch_size,)]
    for records in np.arange(10 * batch_size).reshape(10, -1) % 9:
        data, labels = next_batch(feed)
        np.testing.assert_array_equal(data, DATA[records])
        np.testing.assert_array_equal(labels, records)


def test_shuffle_permutes_files_and_rows_within_a_file(two_files, open_feed, next_batch):
    feed = open_feed(hdf5_layer('source: "list.txt" batch_size: 3 shuffle: true'))
    data, labels = map(np.concatenate, zip(*(next_batch(feed) for _ in range(60)), strict=True))
    np.testing.assert_array_equal(data, DATA[labels.astype(int)])
    epochs = labels.reshape(20, 9)
    assert (np.sort(epochs) == LABELS).all()
    assert (np.diff(epochs < 4).sum(axis=1) == 1).all()
    assert set(epochs[:, 0] < 4) == {False, True}
    assert len(set(epochs[:, 0])) > 2


@pytest.mark.parametrize("dtype", ["bool", "u1", "i2", ">i4", "u8", "f2", ">f4", "f8"])
def test_reads_any_numeric_type(write_files, open_feed, next_batch, dtype):
    write_files({"data": [[0, 1], [1, 1]], "label": [1, 0]}, dtype=dtype, compression="gzip")
    data, labels = next_batch(open_feed(hdf5_layer()))
    assert (data.tolist(), labels.tolist()) == ([[0, 1], [1, 1]], [1, 0])


@pytest.mark.parametrize(("file_count", "rows"), [(1, 160), (16, 10)], ids=["one-large", "many"])
def test_memory_stays_near_the_budget(
    monkeypatch, write_files, open_feed, next_batch, file_count, rows
):
    monkeypatch.setattr(hdf5, "MEMORY_BUDGET", 1_000_000)
    write_files(*[{"data": np.zeros((rows, 50_000), "u1"), "label": np.zeros(rows)}] * file_count)
    feed = open_feed(hdf5_layer())
    next_batch(feed)
    tracemalloc.start()
    for _ in range(80):
        next_batch(feed)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2_000_000


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([{"data": DATA, "labels": LABELS}], "(?s)no dataset for the top `label`.*mean `labels`"),
        ([{"data": DATA, "label/x": LABELS}], "no dataset for the top `label`"),
        ([{"data": DATA, "label": LABELS[:2]}], "`data` has 9 rows but `label` has 2"),
        ([{"data": DATA, "label": [b"cat"] * 9}], "`label` in .* must hold real numbers"),
        ([{"data": DATA * 1j, "label": LABELS}], "`data` in .* must hold real numbers"),
        ([{"data": DATA, "label": 3}], "`label` in .* has no axes"),
        ([{"data": [], "label": []}], "have no rows"),
        (
            [{"data": DATA, "label": LABELS}, {"data": DATA[:, 0], "label": LABELS}],
            r"shape \(2, 3\) in .*0.h5`, but \(3,\) in .*1.h5`",
        ),
    ],
)
def test_refuses_faulty_datasets(write_files, open_feed, files, message):
    write_files(*files)
    with pytest.raises(NetrunError, match=message) as caught:
        open_feed(hdf5_layer())
    assert "net.prototxt:3:" in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rest": 'top: "data" transform_param { scale: 2 }'}, "does not transform"),
        ({"rest": ""}, "needs a `top`"),
        ({"param": "batch_size: 1"}, "needs a `source`"),
        ({"param": 'source: "list.txt"'}, "must be at least 1"),
        ({"param": 'source: "0.h5" batch_size: 1'}, "0.h5` is not a list of files"),
    ],
)
def test_refuses_faulty_settings(write_files, open_feed, settings, message):
    write_files({"data": DATA, "label": LABELS})
    with pytest.raises(NetrunError, match=message):
        open_feed(hdf5_layer(**settings))


def test_refuses_a_truncated_file(tmp_path, write_files, open_feed):
    write_files({"data": DATA, "label": LABELS})
    path = tmp_path / "0.h5"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(NetrunError, match=r"cannot open .*0\.h5` as an HDF5 file"):
        open_feed(hdf5_layer())


def test_h5py_is_not_imported_until_it_is_used():
    script = "import sys, netrun.data; print('h5py' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
