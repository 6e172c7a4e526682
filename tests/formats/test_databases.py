import shutil
from contextlib import suppress
from pathlib import Path

import lmdb
import numpy as np
import pytest

from netrun.errors import NetrunError
from netrun.formats.db import Writer, create_database, open_database

# Written by LevelDB itself with the steps in `sample_records`. It has Snappy blocks, filters, two
# overlapping tables above a compacted one, and a log whose record spans three blocks.
SAMPLE = Path(__file__).parent / "leveldb_sample"
BACKENDS = ["lmdb", "leveldb"]


def sample_records():
    records = {n: b"first %d " % n * 20 for n in range(200)}
    records |= {n: b"second %d" % n for n in range(0, 200, 2)}
    records = {n: value for n, value in records.items() if n % 5 and n % 3}
    records |= {n: b"third %d" % n for n in range(0, 200, 7)}
    del records[1]
    records[2] = b"logged"
    return [(b"00", b"x" * 70000), *((b"%04d" % n, records[n]) for n in sorted(records))]


def everything(database):
    values = database.values(np.arange(database.size))
    return [(database.key(number), value) for number, value in enumerate(values)]


def write(path, backend, records):
    with create_database(path, backend) as writer:
        for key, value in records:
            writer.put(key, value)


def test_reads_what_leveldb_wrote():
    assert everything(open_database(SAMPLE, "leveldb")) == sample_records()


@pytest.mark.parametrize(
    ("count", "key_bytes", "value_bytes"),
    [
        pytest.param(1, 8, 5, id="one-page"),
        pytest.param(1500, 400, 300, id="deep-tree"),
        pytest.param(200, 9, 70000, id="values-that-overflow"),
    ],
)
def test_reads_what_lmdb_wrote_while_it_is_still_open(tmp_path, count, key_bytes, value_bytes):
    rng = np.random.default_rng(0)
    records = {rng.bytes(key_bytes): rng.bytes(rng.integers(value_bytes)) for _ in range(count)}
    with lmdb.open(str(tmp_path), map_size=1 << 26) as environment:
        with environment.begin(write=True) as transaction:
            transaction.cursor().putmulti(records.items())
        with environment.begin(write=True) as transaction:
            for key in list(records)[1::3]:
                transaction.delete(key)
                del records[key]
        for path in tmp_path, tmp_path / "data.mdb":
            assert everything(open_database(path, "lmdb")) == sorted(records.items())


@pytest.mark.parametrize("backend", BACKENDS)
def test_round_trip_in_any_order(tmp_path, monkeypatch, backend):
    monkeypatch.setattr(Writer, "CHUNK_BYTES", 300_000)
    records = [(b"%05d" % n, bytes([n % 256]) * 7 * n) for n in range(700)]
    write(tmp_path / "db", backend, records)
    database = open_database(tmp_path / "db", backend)
    assert database.values(np.array([699, 0, 350, 0])) == [records[n][1] for n in (699, 0, 350, 0)]
    assert (database.count(10), database.count(1000)) == (10, 700)
    assert everything(database) == records


def test_a_leveldb_is_read_only_as_far_as_needed_and_never_seems_shorter(tmp_path, monkeypatch):
    monkeypatch.setattr(Writer, "CHUNK_BYTES", 10_000)
    write(tmp_path / "db", "leveldb", [(b"%05d" % n, bytes(95)) for n in range(300)])
    (tmp_path / "db" / "000003.ldb").write_bytes(b"")
    database = open_database(tmp_path / "db", "leveldb")
    assert database.count(100) == 100
    for _ in range(2):
        with pytest.raises(NetrunError, match=r"damaged: `000003\.ldb` ends before"):
            database.count(300)


def test_an_unfinished_last_write_is_dropped_with_a_warning(tmp_path, caplog):
    folder = shutil.copytree(SAMPLE, tmp_path / "db")
    (log,) = folder.glob("*.log")
    log.write_bytes(log.read_bytes()[:-10])
    assert open_database(folder, "leveldb").key(0) == b"0000"
    assert "never finished" in caplog.text


@pytest.mark.parametrize("backend", BACKENDS)
def test_damage_gives_an_error_or_records_but_nothing_worse(tmp_path, backend):
    folder = tmp_path / "db"
    if backend == "lmdb":
        write(folder, backend, [(b"%0200d" % n, bytes(n * 20)) for n in range(150)])
    else:
        shutil.copytree(SAMPLE, folder)
    files = [path for path in sorted(folder.iterdir()) if path.name[0] not in "l."]
    rng, survived = np.random.default_rng(0), 0
    for trial in range(150):
        path = files[trial % len(files)]
        original = path.read_bytes()
        damaged = bytearray(original[: rng.integers(len(original))] if trial % 7 == 0 else original)
        for page in rng.integers(len(damaged) // 4096 + 1, size=3):
            with suppress(IndexError):
                damaged[page * 4096 + rng.integers(150)] = rng.integers(256)
        path.write_bytes(damaged)
        with suppress(NetrunError):
            survived += bool(everything(open_database(folder, backend)))
        path.write_bytes(original)
    assert survived < 150


@pytest.mark.parametrize(
    ("name", "backend", "message"),
    [
        pytest.param("lmdb", "leveldb", "set `backend: LMDB`", id="default-backend"),
        pytest.param("leveldb", "lmdb", "set `backend: LEVELDB`", id="other-backend"),
        pytest.param(".", "lmdb", "no file `data.mdb`", id="another-folder"),
        pytest.param("absent", "lmdb", "cannot read", id="missing-lmdb"),
        pytest.param("absent", "leveldb", "cannot read", id="missing-leveldb"),
        pytest.param("text", "lmdb", "not a database of LMDB", id="another-file"),
        pytest.param("lmdb", "lmdb", "has no records", id="empty-lmdb"),
        pytest.param("leveldb", "leveldb", "has no records", id="empty-leveldb"),
    ],
)
def test_names_what_is_wrong(tmp_path, name, backend, message):
    for kind in BACKENDS:
        write(tmp_path / kind, kind, [])
    (tmp_path / "text").write_text("cat.jpg 0\n" * 99)
    with pytest.raises(NetrunError, match=message):
        open_database(tmp_path / name, backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_never_overwrites_or_half_writes(tmp_path, backend):
    write(tmp_path / "db", backend, [(b"a", b"1")])
    with pytest.raises(NetrunError, match="already exists"):
        write(tmp_path / "db", backend, [(b"b", b"2")])
    with pytest.raises(NetrunError, match="does not come after"):
        write(tmp_path / "other", backend, [(b"b", b"2"), (b"a", b"1")])
    assert [path.name for path in tmp_path.iterdir()] == ["db"]
    assert everything(open_database(tmp_path / "db", backend)) == [(b"a", b"1")]
