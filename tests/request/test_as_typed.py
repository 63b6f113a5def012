"""What people type, in a spec and in Dask's configuration alike, means what they meant."""

import asyncio
import textwrap
from pathlib import Path

import dask.config
import pytest

from mpicluster import InvalidRequest, MPICluster, labextension
from mpicluster.base.notices import logger, warn_once
from mpicluster.request import defaults, spec
from mpicluster.request.frozen import SPEC_RESOLVED

pytestmark = pytest.mark.usefixtures("no_site")
JOBQUEUE = """
jobqueue:
  slurm:
    cores: 36
    memory: 109GB
    project: 0123
    queue: null
    walltime: 12:00:00
    local-directory: $TMPDIR
    job-extra-directives:
      - #SBATCH --qos=long
    job-script-prologue: [module load conda]
"""


@pytest.fixture(autouse=True)
def notices(monkeypatch):
    said = []
    warn_once.cache_clear()
    monkeypatch.setattr(logger, "warning", said.append)
    monkeypatch.setenv("SCRATCH", str(Path("scratch").absolute()))
    return said


def configure(text):
    Path("dask").mkdir(exist_ok=True)
    Path("dask/mine.yaml").write_text(text)
    return dask.config.set(dask.config.collect(dask.config.paths, env={}))


def from_spec(text, **overrides):
    Path("my.yaml").write_text(f"system: Slurm\n{text}")
    return MPICluster.from_spec("my.yaml", submit=False, **overrides)


def from_configuration(text):
    with configure("mpicluster:\n  SLURM:\n" + textwrap.indent(text, "    ")):
        return MPICluster.slurm(submit=False)


@pytest.mark.parametrize("read", [from_spec, from_configuration])
@pytest.mark.parametrize(
    ("text", "keywords"),
    [
        ("slurm_extra:\n - #SBATCH --qos=a\n - -C b", {"slurm_extra": ["#SBATCH --qos=a", "-C b"]}),
        ("slurm-extra: #SBATCH --qos=a", {"slurm_extra": "#SBATCH --qos=a"}),
        ("slurm_extra:\n - # --qos=a\n # - #SBATCH -C b", {}),
        ("account: None\nqueue: None\nmemory: None\njob_extra: None", {}),
        ("account: 'None'\nenv: {A: None}", {"account": "None", "env": {"A": "None"}}),
        ("tags: a, b,c\nafter: 1, 2", {"tags": ["a", "b", "c"], "after": [1, 2]}),
        ("tags: ['a, b']\nname: a, b", {"tags": ["a, b"], "name": "a, b"}),
        ("memory: 1G, 2G\nqueue: a,b", {"memory": ["1G", "2G"], "queue": "a,b"}),
        ("python: apptainer exec /a/b.sif python", {"python": "apptainer exec /a/b.sif python"}),
        ("head: Job\nprocesses: AUTO", {"head": "job", "processes": "auto"}),
        ("walltime: 12:00\nname: 2026-01-02", {"walltime": "12m", "name": "2026-01-02"}),
    ],
)
def test_a_file_means_what_was_meant(read, text, keywords, notices):
    assert read(text)._record.request == MPICluster.slurm(submit=False, **keywords)._record.request
    assert notices == []


@pytest.mark.parametrize("text", ["tasks_max: 1,500", "walltime: 1,5h"])
def test_a_comma_within_a_number_makes_no_ladder(text):
    with pytest.raises(InvalidRequest, match="1,5"):
        from_spec(text)


def from_keywords(text):
    return MPICluster.slurm(submit=False, **dict(line.split(": ") for line in text.splitlines()))


@pytest.mark.parametrize("read", [from_spec, from_configuration, from_keywords])
def test_variables_are_expanded_in_paths(read, folder, monkeypatch):
    Path("scratch").mkdir()
    Path("scratch/my.j2").write_text("{% extends system_template %}")
    monkeypatch.setenv("WHO", "me")
    cluster = read("workdir: $SCRATCH/${WHO}s\npython: $SCRATCH/python\ntemplate: $SCRATCH/my.j2")
    assert cluster.workdir == folder / "scratch/mes"
    assert f"=({folder}/scratch/python)\n" in cluster.job_script
    assert read("workdir: runs/$WHO").workdir == folder / "runs/me"
    monkeypatch.setenv("SCRATCH", "")
    with pytest.raises(InvalidRequest, match=r"workdir: \$SCRATCH is not set"):
        read("workdir: $SCRATCH/run")


def test_a_folder_may_really_have_a_dollar_in_its_name(folder):
    Path("US$costs.1").mkdir()
    assert from_spec("workdir: US$costs.1/run").workdir == folder / "US$costs.1/run"


def test_an_overridden_path_need_not_expand(folder):
    assert from_spec("workdir: $NOWHERE/run", workdir="run").workdir == folder / "run"


def test_a_cluster_is_found_by_the_path_that_made_it(in_memory, notices, capsys):
    cluster = in_memory.cluster(workdir="$SCRATCH/run", walltime="12:00")
    assert MPICluster.load("$SCRATCH/run").workdir == cluster.workdir
    assert "for 1 node with a walltime of 12 minutes\n" in capsys.readouterr().err


def test_other_values_stay_text_with_a_notice_that_shows_the_way(notices):
    text = "env: {PATH: '$HOME/bin:$PATH', KEY: a$bc}\naccount: $SCRATCH\njob_extra: echo $HOME"
    assert "export PATH='$HOME/bin:$PATH'\n" in from_spec(text).job_script
    env, account = notices
    assert """job_extra='export PATH="$HOME/bin:$PATH"'""" in env
    assert '"{{ env.SCRATCH }}"' in account


def test_a_directive_that_stays_a_comment_is_pointed_out(notices):
    text = "#SBATCH --qos=a\nslurm_extra: |\n  #SBATCH -C b\n##SBATCH -C c"
    assert "--qos" not in from_spec(text).job_script
    (notice,) = notices
    assert "my.yaml:2: '#SBATCH --qos=a' is a comment to YAML" in notice


def test_the_resolved_copy_keeps_texts_that_a_spec_would_read_otherwise():
    keywords = {"account": "None", "tags": "a, b", "workdir": "$SCRATCH/run"}
    wanted = from_spec("", **keywords)
    Path("copy.yaml").write_text(spec.read("my.yaml").documents(keywords, "slurm")[SPEC_RESOLVED])
    copy = MPICluster.from_spec("copy.yaml", submit=False)
    assert (copy._record.request, copy.workdir) == (wanted._record.request, wanted.workdir)


def test_settings_for_dask_jobqueue_are_pointed_out_once_and_can_be_translated(notices):
    with configure(JOBQUEUE):
        MPICluster.local(submit=False)
        with dask.config.set({"mpicluster.slurm.queue": "q"}):
            MPICluster.slurm(submit=False)
        assert notices == []
        assert "0123" not in MPICluster.slurm(submit=False).job_script.partition("\n\n")[0]
        MPICluster.slurm(submit=False)
        assert defaults.from_jobqueue("slurm") == {
            "account": "0123",
            "cpus_per_task": "36",
            "memory": "109GB",
            "walltime": "12:00:00",
            "slurm_extra": ["#SBATCH --qos=long"],
            "job_extra": ["module load conda", 'export DASK_TEMPORARY_DIRECTORY="$TMPDIR"'],
        }
    (notice,) = notices
    assert "mpicluster doctor --save --system slurm" in notice


def test_the_sidebars_keywords_are_read_as_typed_too():
    async def start():
        keywords = dask.config.get("labextension.factory.kwargs")
        return await labextension.Cluster(**keywords, submit=False, asynchronous=True)

    with configure("labextension: {factory: {kwargs: {system: Slurm, walltime: 12:00:00}}}"):
        assert "--time=12:00:00\n" in asyncio.run(start())._cluster.job_script


def test_defaults_that_lack_their_system_are_pointed_out(notices):
    with configure("mpicluster: {account: a, slrum: {queue: q}}"):
        MPICluster.slurm(submit=False)
    assert [notice.partition("; ")[2] for notice in notices] == [
        "keywords go under mpicluster.slurm",
        "did you mean slurm?",
    ]
