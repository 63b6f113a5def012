"""The variables of the environment that a call names count, unless they only say where it runs."""

import os
import subprocess
import sys
from collections import ChainMap
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from os import environ as env
from os import getenv
from pathlib import Path
from string import Template

import cloudpickle
import dask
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


@cache
def cached():
    return os.environ["DT"]


def script(text, *argv):
    Path("script").write_text(text)
    return subprocess.check_output([*argv, "script"])


READERS = {
    "computed": lambda: os.environ["dt".upper()],
    "alias": lambda get=env.get: get("dt".upper()),
    "bytes": lambda: os.getenvb(b"dt".upper()),
    "chained": lambda: ChainMap({}, env)["dt".upper()],
    "substituted": lambda: Template("$dt".upper()).substitute(env),
    "copy": lambda: dict(env)["DT"],
    "start": lambda: [value for name, value in env.items() if name.startswith("MY_ST")],
    "library": lambda: dask.config.expand_environment_variables("$DT"),
    "cached": lambda: cached(),
    "shell script": lambda: script("echo $DT", "sh"),
    "Python script": lambda: script("import os; print(os.getenv('DT'))", sys.executable),
    "its helper": lambda: script("import os; get = os.getenv; print(get('DT'))", sys.executable),
    "its start": lambda: script("import os; print(os.getenv('MY_' + 'step'.upper()))", "python"),
    "printenv": lambda: sh("printenv DT"),
    "filled": lambda: Path("template").read_text().format(**os.environ),
    "mpi.function": mpi.function(lambda: os.environ["dt".upper()], ranks=1),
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
    name = "MY_STEP" if way in ("composed", "start", "its start") else "DT"
    monkeypatch.setenv(name, "1")
    Path("template").write_text("step = {DT}")
    member = checkpoint(READERS[way], "done")
    first = member()
    monkeypatch.setenv("UNRELATED", "1")
    assert member.is_stored()
    monkeypatch.setenv(name, "2")
    assert member() != first
    assert any(f"computed again: ${name} changed" in text for text in said())


@pytest.mark.parametrize("way", ["getenv", "shell", "alias"])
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
        ("SLURM_ARRAY_TASK_COUNT", "{}", False),
        ("SEED", "{}", False),
        ("FLUX_SCHEME", "{}", False),
        ("PBS_CONC", "{}", False),
        ("TEMP", "{}", False),
        ("TEMP", "/scratch/x{}", True),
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


def test_copies_of_the_environment_make_no_variable_count(monkeypatch):
    def member():
        with ThreadPoolExecutor(4) as pool:
            return sum(pool.map(lambda _: "DT" in dict(os.environ), range(2000)))

    member = checkpoint(member, "done")
    monkeypatch.setenv("UNRELATED", "1")
    member()
    monkeypatch.setenv("UNRELATED", "2")
    assert member.is_stored()


def test_the_environment_that_a_function_took_along_counts(monkeypatch):
    def on_worker(step):
        with monkeypatch.context() as driver:
            driver.setenv("DT", step)
            copy = cloudpickle.loads(cloudpickle.dumps(os.environ))
        return checkpoint(lambda: copy["dt".upper()], "done")

    assert [on_worker("1")(), on_worker("2")(), on_worker("2").is_stored()] == ["1", "2", True]


def test_a_file_that_a_variable_names_counts(monkeypatch):
    Path("forcing").write_text("1")
    monkeypatch.setenv("FORCING", "forcing")
    member = checkpoint(lambda: os.path.getsize(os.environ["FORCING"]), "done")
    member()
    Path("forcing").write_text("22")
    assert member() == 2
