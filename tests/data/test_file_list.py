import pytest

from netrun.data.file_list import read_file_list
from netrun.errors import NetrunError


@pytest.fixture
def read_list(tmp_path, parse_layer):
    def read(content):
        folder = tmp_path / "set"
        folder.mkdir()
        for name in "a.h5", "b.h5", "my café.h5":
            (folder / name).touch()
        (folder / "list.txt").write_bytes(content)
        _, place = parse_layer('type: "HDF5Data"')
        return [path.name for path in read_file_list("set/list.txt", place)]

    return read


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(b"set/a.h5\nset/b.h5\n", id="from-the-prototxt"),
        pytest.param(b"a.h5\nb.h5", id="beside-the-list"),
        pytest.param(b"\xef\xbb\xbfa.h5\r\nb.h5\r\n", id="bom-and-crlf"),
        pytest.param(b"a.h5\rb.h5\r", id="cr"),
        pytest.param(b"\n  a.h5\t\n \n\nb.h5 \n\n", id="blank-lines-and-padding"),
        pytest.param(b"# caf\xe9\na.h5\n#c.h5\nb.h5\n", id="comments-in-any-encoding"),
        pytest.param(b'"a.h5"\n"b.h5"\n', id="quoted"),
        pytest.param(b"a.h5 b.h5\n", id="one-line-as-caffe-allows"),
    ],
)
def test_reads_lists_as_people_save_them(read_list, content):
    assert read_list(content) == ["a.h5", "b.h5"]


def test_a_path_may_hold_spaces_and_accents(read_list):
    assert read_list("my café.h5\n".encode()) == ["my café.h5"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(b"\n# none yet\n", "lists no files", id="empty"),
        pytest.param(b"a.h5\n\nc.h5\n", r"line 3 of .* calls `c\.h5`", id="missing-file"),
        pytest.param("a.h5\n".encode("utf-16"), "UTF-16", id="utf-16"),
    ],
)
def test_names_the_fault(read_list, content, message):
    with pytest.raises(NetrunError, match=message):
        read_list(content)
