import errno
import os

import pytest

from netrun.errors import NetrunError
from netrun.formats.atomic import atomic_write


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "snapshot"
    path.write_bytes(b"old")
    return path


def write(path, then_raise=None):
    with atomic_write(path) as draft:
        draft.write(b"new")
        if then_raise:
            raise then_raise


def test_the_file_changes_only_at_the_end(file):
    mode = file.stat().st_mode
    with atomic_write(file) as draft:
        draft.write(b"new")
        draft.flush()
        assert file.read_bytes() == b"old"
    assert file.read_bytes() == b"new"
    assert file.stat().st_mode == mode
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize(
    ("failure", "raised", "complaint"),
    [
        pytest.param(KeyboardInterrupt("stop"), KeyboardInterrupt, "stop", id="ctrl-c"),
        pytest.param(OSError(errno.ENOSPC, "No space"), NetrunError, "No space", id="full-disk"),
    ],
)
def test_a_failure_leaves_the_old_file_and_nothing_else(file, failure, raised, complaint):
    with pytest.raises(raised, match=complaint):
        write(file, then_raise=failure)
    assert file.read_bytes() == b"old"
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        pytest.param("absent/snapshot", "absent` does not exist", id="no-such-folder"),
        pytest.param("snapshot/snapshot", "cannot write", id="inside-a-file"),
        pytest.param(".", "cannot write", id="a-folder"),
    ],
)
def test_unwritable_paths(file, name, complaint):
    with pytest.raises(NetrunError, match=complaint):
        write(file.parent / name)


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")
def test_a_link_is_written_through(file):
    link = file.with_name("latest")
    link.symlink_to(file)
    write(link)
    assert link.is_symlink()
    assert file.read_bytes() == b"new"


@pytest.mark.skipif(os.name == "nt", reason="Windows has no FIFOs")
def test_a_pipe_is_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(pipe)
        assert reader.read() == b"new"
    assert pipe.is_fifo()
