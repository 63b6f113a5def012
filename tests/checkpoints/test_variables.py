"""The variables of the environment that a call names count, unless they only say where it runs."""

import os
import re
import subprocess
from os import getenv
from pathlib import Path

import pytest

from mpicluster import checkpoint, mpi

NAME = "DT"


def setting(name):
    return os.environ.get(name)


def with_default():
    os.environ["DT"] = os.environ.get("DT", "0")
    return os.environ["DT"]


def sh(line, **keywords):
    return subprocess.check_output(line, shell=True, **keywords)


READERS = {
    "item": lambda: os.environ["DT"],
    "getenv": lambda: getenv("DT"),
    "value": lambda: os.getenv(NAME),
    "helper": lambda: setting("DT"),
    "default": with_default,
    "loop": lambda: [os.getenv(name) for name in ("STEPS", "DT")],
    "shell": lambda: sh("echo ${DT:-0}"),
    "mpi.run": lambda: mpi.run(["sh", "-c", "echo $DT"], ranks=1).stdout,
    "inner": lambda: checkpoint(sh, "inner")("echo $DT"),
}


@pytest.mark.parametrize("way", READERS)
def test_a_variable_counts_however_it_is_read(way, monkeypatch, said):
    monkeypatch.setenv("DT", "1")
    member = checkpoint(READERS[way], "done")
    first = member()
    monkeypatch.setenv("UNRELATED", "1")
    assert member.is_stored()
    monkeypatch.setenv("DT", "2")
    assert member() != first
    assert any("computed again: $DT changed" in text for text in said())


@pytest.mark.parametrize("way", ["getenv", "shell"])
@pytest.mark.parametrize(("before", "after"), [({}, {"DT": "1"}), ({"DT": "1"}, {})])
def test_it_counts_whether_a_variable_is_set(way, before, after, monkeypatch):
    member = checkpoint(READERS[way], "done")
    with monkeypatch.context() as first_run:
        for name, value in before.items():
            first_run.setenv(name, value)
        member()
    for name, value in after.items():
        monkeypatch.setenv(name, value)
    assert not member.is_stored()


@pytest.mark.parametrize(
    ("name", "value", "is_stored"),
    [
        ("SLURM_JOB_ID", "{}", True),
        ("CUDA_VISIBLE_DEVICES", "{}", True),
        ("LOCAL_SCRATCH", "/scratch/job_{}/data", True),
        ("SLURM_ARRAY_TASK_ID", "{}", False),
        ("SEED", "{}", False),
    ],
)
def test_another_job_finds_the_results(name, value, is_stored, monkeypatch):
    member = checkpoint(setting, "done")
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    monkeypatch.setenv(name, value.format(4711))
    member(name)
    monkeypatch.setenv("SLURM_JOB_ID", "4712")
    monkeypatch.setenv(name, value.format(4712))
    assert member.is_stored(name) is is_stored


def test_a_variable_that_the_code_sets_is_no_input(monkeypatch):
    @checkpoint(folder="done")
    def member(number):
        os.environ["CASE"] = str(number)
        return os.environ["CASE"], sh("echo $CASE")

    monkeypatch.setenv("CASE", "")
    for number in range(3):
        member(number)
    assert all(map(member.is_stored, range(3)))


def test_the_notices_version_keeps_the_results(monkeypatch, said):
    monkeypatch.setenv("DT", "1")
    member = checkpoint(lambda number: os.environ["DT"], "done")
    member(1), member(2)
    monkeypatch.setenv("DT", "2")
    member(1)
    (version,) = re.findall(r'version="(\w+)"', " ".join(said()))
    assert checkpoint(member.__wrapped__, "done", version=version)(2) == "1"


def test_a_value_is_not_stored(monkeypatch):
    monkeypatch.setenv("TOKEN", "top-secret")
    checkpoint(lambda: len(os.environ["TOKEN"]), "done")()
    (stored,) = Path("done").rglob("*.pickle")
    assert b"top-secret" not in stored.read_bytes()
