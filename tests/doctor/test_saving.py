"""`doctor --save`, and what it does to the user's file."""

from pathlib import Path

import dask.config
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import cli, python

from mpicluster import ClusterError
from mpicluster.doctor import saving

MINE = """\
# my settings
distributed:
  worker:
    memory: {target: 0.5}  # gentle
mpicluster:
  pbs:
    account: 0123
  slurm:
    walltime: 12:00:00  # a night
    skip-directives: [--exclusive]
    launcher: mpirun
"""


@pytest.mark.parametrize(("start", "ending"), [("", "\n"), ("\ufeff", "\r\n")])
def test_the_rest_of_the_file_stays_as_it_was_typed(start, ending):
    settings = {"account": "0456", "skip_directives": ("--mem",), "launcher": ()}
    mine = start + MINE.replace("\n", ending)
    text = saving.updated(mine, "slurm", settings)
    assert text.split(ending)[:9] == mine.split(ending)[:9]
    saved = yaml.safe_load(text)["mpicluster"]["slurm"]
    assert saved == {"walltime": 43200, "skip-directives": ["--mem"], "account": "0456"}


@given(st.sampled_from(["", "# only a comment", "mpicluster:\n", MINE]), st.text(min_size=1))
def test_dask_reads_back_any_text(before, line):
    text = saving.updated(before, "slurm", {"job_extra": [line]})
    assert yaml.safe_load(text)["mpicluster"]["slurm"]["job_extra"] == [line]
    assert text.startswith(before[:11])


@pytest.mark.parametrize(
    "text",
    [
        "mpicluster: {slurm: {walltime: 90m, launcher: mpirun}}  # mine",
        "mpicluster: {slurm: {  # mine\n  account: [a], walltime: 90m}}",
        "mpicluster:  # mine\n    Slurm:\n        walltime: 90m\n        account:\n        - a\nb:",
        "mpicluster:\n slurm:\n  walltime: 90m\n  launcher: |\n   mpirun\n\n# mine\nother: 1\n",
        "time: &time 90m\nmpicluster:\n slurm:\n  walltime: *time  # mine\n",
        "all: &all {walltime: 90m}\nmpicluster:\n slurm:\n  <<: *all\n  # mine\n...\n",
    ],
    ids=["braces", "open braces", "indents", "block text", "alias", "merge"],
)
def test_a_file_in_any_style_keeps_its_comment_and_its_other_settings(text):
    text = saving.updated(text, "slurm", {"account": "0456", "launcher": None})
    (section,) = yaml.safe_load(text)["mpicluster"].values()
    assert section == {"walltime": "90m", "account": "0456"}
    assert "# mine" in text


@pytest.mark.parametrize(
    "text",
    ["mpicluster: [slurm]", "a: [", "mpicluster:\n pbs: &both\n  queue: a\n slurm: *both"],
)
def test_a_file_that_cannot_be_understood_is_left_alone(folder, monkeypatch, text):
    monkeypatch.setattr(dask.config, "PATH", str(folder))
    Path("mpicluster.yaml").write_text(text)
    with pytest.raises(ClusterError, match="nothing was saved"):
        saving.save("slurm", {"account": "a"})
    assert Path("mpicluster.yaml").read_text() == text


def test_every_pool_is_tried_and_what_they_share_is_saved_with_its_remedies(
    slurm, folder, monkeypatch
):
    monkeypatch.setenv("DASK_CONFIG", str(folder / "dask"))
    Path("my.yaml").write_text(
        "system: slurm\naccount: ab1234\ninterface: ib9\nlauncher: /no/mpiexec\n"
        "pools: {a: {queue: compute}, b: {queue: express}}"
    )
    out = cli("doctor", "my.yaml", "--save", "--nworkers=1").stdout
    assert out.count("slurm ran job") == 2
    assert out.endswith(text := Path("dask/mpicluster.yaml").read_text())
    assert yaml.safe_load(text)["mpicluster"]["slurm"] == {"account": "ab1234", "interface": "eth0"}
    script = python(
        "import mpicluster; print(mpicluster.MPICluster.slurm(submit=False).job_script)"
    )
    assert "--account=ab1234" in script.stdout

    failed = cli("doctor", "--system=slurm", "--save", "-p", "comptue", status=1)
    assert "Nothing was saved" in failed.stdout
    assert Path("dask/mpicluster.yaml").read_text() == text


def test_it_starts_from_dask_jobqueues_settings_and_names_a_line_that_fails(
    slurm, folder, monkeypatch
):
    monkeypatch.setenv("DASK_CONFIG", str(folder / "dask"))
    Path("dask").mkdir()
    Path("dask/jobqueue.yaml").write_text(
        "jobqueue:\n slurm:\n  project: ab1234\n  cores: 1\n  memory: 1GB\n  walltime: 1:00:00\n"
        "  job-script-prologue: [no-conda activate geo]"
    )
    done = cli("doctor", "--system=slurm", "--save", "--nworkers=1")
    assert "`no-conda activate geo` in job_extra failed with exit status 127" in done.stdout
    assert "are not read" not in done.stderr
    after = cli("start", "--system=slurm", "--dry-run")
    for words in ("--account=ab1234", "--time=01:00:00", "--cpus-per-task=1", "activate geo"):
        assert f"{words}\n" in after.stdout
    assert after.stderr == ""
