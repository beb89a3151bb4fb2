import os
import signal
import subprocess
import sys

import pytest

from tensoracle.core import FileError
from tensoracle.core.atomic_file import atomic_write

# Without O_TMPFILE, as on NFS, opening a folder for writing fails.
KILLED = """
import os, pathlib, sys
from tensoracle.core.atomic_file import atomic_write
if sys.argv[2] == "named":
    os.O_TMPFILE = os.O_DIRECTORY
os.fsync = lambda _: os.kill(os.getpid(), 9)
with atomic_write(pathlib.Path(sys.argv[1])) as stream:
    stream.write(b"half")
"""


@pytest.fixture(params=["unnamed", "named"])
def temporary(request, monkeypatch):
    if request.param == "named":
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)
    return request.param


@pytest.mark.parametrize("name", ["out.toa", "a+(b", "é" * 120])
def test_the_next_writer_clears_what_a_killed_one_left(tmp_path, temporary, name):
    path, unrelated = tmp_path / name, tmp_path / f".other.{'0' * 16}.tmp"
    path.write_bytes(b"old")
    unrelated.touch()
    assert subprocess.run([sys.executable, "-c", KILLED, path, temporary]).returncode == -signal.SIGKILL
    assert path.read_bytes() == b"old"
    assert temporary == "unnamed" or len(os.listdir(tmp_path)) == 3
    with atomic_write(path) as stream:
        stream.write(b"new")
    assert (set(tmp_path.iterdir()), path.read_bytes()) == ({path, unrelated}, b"new")


def test_a_write_in_progress_is_not_taken_for_a_leftover(tmp_path, temporary):
    with atomic_write(tmp_path / "out") as first:
        first.write(b"first")
        with atomic_write(tmp_path / "out") as second:
            second.write(b"second")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first"]


def test_a_failure_names_the_path_and_leaves_nothing(tmp_path, temporary):
    with pytest.raises(FileError, match=r"cannot write '.*out': Bad file"), atomic_write(tmp_path / "out"):
        os.close(-1)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("follow", [False, True])
def test_a_link_is_followed_only_when_asked(tmp_path, follow):
    (tmp_path / "blob").write_bytes(b"old")
    (tmp_path / "link").symlink_to("blob")
    with atomic_write(tmp_path / "link", follow_link=follow) as stream:
        stream.write(b"new")
    assert (tmp_path / "link").read_bytes() == b"new"
    assert (tmp_path / "blob").read_bytes() == (b"new" if follow else b"old")
