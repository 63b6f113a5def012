"""Folders that others could write to, and those of other users."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from distributed import Client


def test_nobody_else_can_write_to_a_folder_that_we_make_whatever_the_umask(local, folder):
    before = os.umask(0)
    try:
        scratch = {"DASK_TEMPORARY_DIRECTORY": str(folder / "made/scratch/below")}
        client = Client(local.start(workdir="made/runs/one", env=scratch))
    finally:
        os.umask(before)
    of_head = Path(client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.local_directory))
    made = ["made", "made/runs", "made/scratch", "made/scratch/below", "home", "home/clusters"]
    for path in (*made, of_head.parent.parent):
        assert not os.stat(path).st_mode & (stat.S_IWGRP | stat.S_IWOTH), path


def as_stranger(*arguments):
    """Root reads anything, unless it gives up that right."""
    rights = "-dac_override,-dac_read_search"
    prefix = ["setpriv", f"--bounding-set={rights}", f"--inh-caps={rights}"] * (os.getuid() == 0)
    return subprocess.run([*prefix, sys.executable, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("home", "command"),
    [
        ("home", "status theirs/"),
        ("home", "stop theirs/"),
        ("home", "start --workdir theirs/new"),
        ("theirs", "list"),
        ("theirs", "start"),
    ],
)
def test_another_users_folder_gives_a_sentence(home, command, monkeypatch):
    Path("theirs").mkdir(0)
    monkeypatch.setenv("MPICLUSTER_HOME", os.path.abspath(home))
    done = as_stranger("-m", "mpicluster", *command.split())
    assert done.returncode == 1 and "Permission denied" in done.stderr
    assert "Traceback" not in done.stderr


def test_in_python_it_is_one_of_our_errors():
    Path("theirs").mkdir(0)
    done = as_stranger("-c", "import mpicluster; mpicluster.MPICluster.load('theirs/')")
    assert done.stderr.splitlines()[-1].startswith("mpicluster.errors.ClusterError: Cannot read")
