import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from ltood import files
from ltood.errors import InputError
from tests.support import python


def test_two_writers_of_one_file_never_mix(tmp_path):
    path = tmp_path / "a.txt"
    with files.atomic(path) as first:
        first.write(b"first, ")
        first.flush()
        files.write(path, "the second writer's whole text")
        first.write(b"whole")
        first.flush()
        assert path.read_text() == "the second writer's whole text"
    assert path.read_text() == "first, whole" and os.listdir(tmp_path) == ["a.txt"]


def test_many_writers_all_succeed_and_a_reader_sees_whole_files(tmp_path):
    contents = [bytes([i]) * (1000 + i) for i in range(200)]

    def write_and_read(content):
        files.write(tmp_path / "a", content)
        return (tmp_path / "a").read_bytes()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_and_read, contents)) <= set(contents)
    assert os.listdir(tmp_path) == ["a"]


def test_a_kill_keeps_the_old_file_and_the_next_writer_clears_up(tmp_path):
    files.write(path := tmp_path / "a[1].txt", "old")
    (tmp_path / ".a[1].txt.mine.partial").write_text("not ltood's")
    dying = "import os, pathlib, sys, ltood.files\nwith ltood.files.atomic(pathlib.Path(sys.argv[1])): "
    assert python("-c", dying + "os.kill(os.getpid(), 9)", path)[0] == -signal.SIGKILL
    assert path.read_text() == "old" and len(os.listdir(tmp_path)) == 3
    files.write(path, "new")
    assert sorted(os.listdir(tmp_path)) == [".a[1].txt.mine.partial", "a[1].txt"]


def test_an_error_keeps_the_old_file_and_leaves_nothing_else(tmp_path):
    files.write(path := tmp_path / ("x" * 255), "old")
    with pytest.raises(KeyError), files.atomic(path) as file:
        file.write(b"new")
        raise KeyError
    with pytest.raises(InputError, match=r"Cannot write .*inside"):
        files.write(path / "inside", "new")
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_a_file_system_without_locks_is_written_to(tmp_path, monkeypatch):
    def no_locks(*args):
        raise OSError("Function not implemented")

    monkeypatch.setattr(files.fcntl, "flock", no_locks)
    with files.atomic(tmp_path / "a") as first:
        files.write(tmp_path / "a", "second")
        first.write(b"first")
    assert (tmp_path / "a").read_text() == "first"


def test_a_new_file_has_the_usual_permissions_and_a_replaced_one_keeps_its_own(tmp_path):
    (tmp_path / "plain").write_text("")
    files.write(path := tmp_path / "a", "one")
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o600)
    files.write(path, "two")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
