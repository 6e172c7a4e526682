import gzip
import struct

import pytest

from netrun.errors import NetrunError
from netrun.formats.idx import read_idx

THREE_BYTES = bytes.fromhex("00000801 00000003 010203")
PACKED = gzip.compress(THREE_BYTES)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("type_code", "letter", "dtype", "values"),
    [
        (0x08, "B", "uint8", [0, 255]),
        (0x09, "b", "int8", [-128, 127]),
        (0x0B, "h", "int16", [-300, 258]),
        (0x0C, "i", "int32", [-70_000, 1]),
        (0x0D, "f", "float32", [-1.5, 0.25]),
        (0x0E, "d", "float64", [0.1, 1e100]),
    ],
)
def test_reads_every_element_type(tmp_path, pack, type_code, letter, dtype, values):
    path = tmp_path / "array"
    path.write_bytes(pack(struct.pack(f">4B2I2{letter}", 0, 0, type_code, 2, 1, 2, *values)))
    array = read_idx(path)
    assert array.dtype == dtype
    assert array.tolist() == [values]


def test_reads_an_unpacked_file_that_is_still_named_gz(tmp_path):
    path = tmp_path / "array.gz"
    path.write_bytes(THREE_BYTES)
    assert read_idx(path).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(b"", "ends inside its IDX header", id="empty-file"),
        pytest.param(THREE_BYTES[:6], "ends inside its IDX header", id="cut-in-the-header"),
        pytest.param(THREE_BYTES[:-1], "promises 3 bytes .* only 2", id="cut-in-the-values"),
        pytest.param(THREE_BYTES + b"\0", "promises 3 bytes .* more", id="too-long"),
        pytest.param(b"\0\0\x08\x03" + b"\xff" * 13, "holds only 1", id="absurd-shape"),
        pytest.param(b"\0\0\x08\x01\0\0\0\0", "is empty", id="no-records"),
        pytest.param(b"\0\0\x08\x00\x01", "not an IDX file", id="no-axes"),
        pytest.param(b"\0\0\x07\x01\0\0\0\x01\0", "not an IDX file", id="unknown-type"),
        pytest.param(b"<html>Not found</html>", "starts with b'<htm'", id="web-page"),
        pytest.param(PACKED[:-10], "cannot unpack", id="cut-gzip"),
        pytest.param(PACKED[:-8] + bytes(8), "cannot unpack", id="wrong-checksum"),
        pytest.param(PACKED[:10] + b"\xff" * 20, "cannot unpack", id="garbled-gzip"),
    ],
)
def test_names_the_file_and_its_fault(tmp_path, content, message):
    path = tmp_path / "faulty"
    path.write_bytes(content)
    with pytest.raises(NetrunError, match=message) as caught:
        read_idx(path)
    assert str(path) in str(caught.value)
