import errno
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mpicluster.base import files


@pytest.fixture
def path(folder):
    (folder / "empty").mkdir()
    return folder / "empty/file"


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_file_is_private_and_a_failed_replacement_leaves_the_old_one(path, monkeypatch):
    files.replace(path, "old")
    monkeypatch.setattr(os, "replace", failing(errno.ENOSPC))
    with pytest.raises(OSError, match="No space"):
        files.replace(path, "new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("old", 0o600)
    assert files.names(path.parent) == ["file"]


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_of_many_who_claim_a_file_one_gets_it(path, monkeypatch, has_hard_links):
    if not has_hard_links:
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    with ThreadPoolExecutor(8) as threads:
        won = list(threads.map(lambda number: files.claim(path, str(number)), range(8)))
    assert (won.count(True), path.read_text()) == (1, str(won.index(True)))
    assert files.names(path.parent) == ["file"]


def test_a_claim_whose_reply_nfs_lost_is_still_ours(path, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *names: [link(*names) for _ in range(2)])
    assert files.claim(path, "mine")


def test_a_missing_file_is_nothing(path):
    assert (files.read_text(path), files.tail(path), files.names(path)) == (None, [], [])


def test_the_tail_of_a_log_may_hold_any_bytes(path):
    path.write_bytes(b"first\n\xff\nlast\n")
    assert files.tail(path, size=7) == ["\ufffd", "last"]


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO])
def test_one_hiccup_of_the_file_system_goes_unnoticed(folder, monkeypatch, number):
    def fails_once(owner, name):
        real = getattr(owner, name)

        def fail(*_):
            monkeypatch.setattr(owner, name, real)
            raise OSError(number, "hiccup")

        monkeypatch.setattr(owner, name, fail)

    for owner, name in [(os, "replace"), (os, "listdir"), (type(folder), "read_bytes")]:
        fails_once(owner, name)
    files.replace(folder / "a", "text")
    assert (files.read_text(folder / "a"), "a" in files.names(folder)) == ("text", True)


@pytest.mark.skipif(not os.path.exists("/proc/self/stat"), reason="needs /proc")
def test_a_process_that_ends_while_its_file_is_read_has_no_text():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        opened = os.open(f"/proc/{process.pid}", os.O_RDONLY)
    assert files.read_kernel_text(Path(f"/proc/self/fd/{opened}/stat")) == ""
    os.close(opened)
