"""The variables of the environment that a call names count, unless they only say where it runs."""

import os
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


class Model:
    def configure(self):
        os.environ["DT"] = "0"

    def run(self):
        return os.environ["DT"]


def sh(line, **keywords):
    return subprocess.check_output(line, shell=True, **keywords)


READERS = {
    "item": lambda: os.environ["DT"],
    "getenv": lambda: getenv("DT"),
    "value": lambda: os.getenv(NAME),
    "helper": lambda: setting("DT"),
    "default": with_default,
    "composed": lambda: os.environ["MY_" + "STEP".upper()],
    "template": lambda: os.path.expandvars("runs/$DT"),
    "format": lambda: "{DT}".format_map(os.environ),
    "class": lambda: Model().run(),
    "arithmetic": lambda: sh("echo $((DT * 2))"),
    "loop": lambda: [os.getenv(name) for name in ("STEPS", "DT")],
    "shell": lambda: sh("echo ${DT:-0}"),
    "mpi.run": lambda: mpi.run(["sh", "-c", "echo $DT"], ranks=1).stdout,
    "inner": lambda: checkpoint(sh, "inner")("echo $DT"),
}


@pytest.mark.parametrize("way", READERS)
def test_a_variable_counts_however_it_is_read(way, monkeypatch, said):
    name = "MY_STEP" if way == "composed" else "DT"
    monkeypatch.setenv(name, "1")
    member = checkpoint(READERS[way], "done")
    first = member()
    monkeypatch.setenv("UNRELATED", "1")
    assert member.is_stored()
    monkeypatch.setenv(name, "2")
    assert member() != first
    assert any(f"computed again: ${name} changed" in text for text in said())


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
        ("LOG", "run-{}.log", True),
        ("HF_TOKEN", "secret{}", True),
        ("MY_NUM_THREADS", "{}", False),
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


@pytest.mark.parametrize(
    "setting",
    [
        'os.environ["CASE"] = str(number)',
        'os.environ.setdefault("CASE", "first")',
        'os.environ.update({"CASE": os.getenv("CASE", "") + " -v"})',
    ],
)
def test_what_its_own_calls_have_set_is_no_input(project, setting):
    script = f"""
        import os, mpicluster
        @mpicluster.checkpoint(folder="done")
        def member(number):
            {setting}
            os.system(f"echo {{number}} >>calls; : $CASE")
        for number in range(3):
            member(number)
    """
    project.write("script.py", script)
    assert project.run() == ("", ["0", "1", "2"])
    assert project.run() == ("", [])


def test_what_an_outer_call_has_set_is_an_input_of_the_inner(monkeypatch):
    inner = checkpoint(READERS["item"], "inner")

    @checkpoint(folder="done")
    def outer(step):
        os.environ["DT"] = step
        return inner()

    monkeypatch.setenv("DT", "0")
    assert [outer("1"), outer("2")] == ["1", "2"]


def test_a_variable_counts_whatever_the_version(monkeypatch):
    member = checkpoint(READERS["item"], "done", version=1)
    for step in "12":
        monkeypatch.setenv("DT", step)
        assert member() == step


def test_a_value_is_not_stored(monkeypatch):
    monkeypatch.setenv("LOGIN", "top-secret")
    checkpoint(lambda: len(os.environ["LOGIN"]), "done")()
    (stored,) = Path("done").rglob("*.pickle")
    assert b"top-secret" not in stored.read_bytes()
