"""What the test site's Slurm cannot show: other sites' filters, MPI plugins and GPUs."""

import os
from pathlib import Path

import pytest
from support import fake_command

from mpicluster import MPICluster, SubmissionRefused
from mpicluster.batch import Mpi, launchers
from mpicluster.batch.systems import slurm


@pytest.fixture
def site(monkeypatch):
    """One partition, and a filter that refuses the scripts in which a pattern is found."""

    def make(pattern, words="Not here."):
        fake_command(monkeypatch, "scontrol", "echo PartitionName=all Default=YES TotalNodes=9")
        fake_command(monkeypatch, "sinfo", "true")
        check = f"echo >>asked; ! grep -qP -- '{pattern}' || {{ echo '{words}' >&2; exit 1; }}"
        fake_command(monkeypatch, "sbatch", check)

    return make


def sent(**keywords):
    script = MPICluster.slurm(submit=False, **keywords).job_script
    return [line[8:] for line in script.splitlines() if line.startswith("#SBATCH --")]


@pytest.mark.parametrize(
    ("refused", "keywords", "left"),
    [
        ("--mem=0", {}, ["--exclusive"]),
        ("--exclusive", {}, []),
        ("--exclusive", {"memory": "4G"}, ["--mem=4096M"]),
        ("--mem", {"memory": "4G"}, ["--exclusive"]),
        ("--mem|--exclusive", {"memory": "1G"}, []),
        ("--mem=0", {"memory": "4G", "skip_directives": "--mem=0"}, ["--exclusive", "--mem=4096M"]),
    ],
)
def test_only_what_the_site_refuses_is_left_out(site, refused, keywords, left):
    site(refused)
    assert [line for line in sent(**keywords) if line.startswith(("--mem", "--excl"))] == left


@pytest.mark.parametrize(
    ("refused", "keywords"),
    [
        ("--mem=40960M", {"memory": "40G"}),
        ("--exclusive", {"exclusive": True}),
        ("--mem", {"slurm_extra": "--mem=1G"}),
        ("--time", {}),
    ],
)
def test_what_the_user_asked_for_is_not_changed_and_the_tries_are_few(site, refused, keywords):
    site(refused)
    with pytest.raises(SubmissionRefused, match="Not here"):
        MPICluster.slurm(**keywords)
    assert len(Path("asked").read_text()) <= 7
    assert not os.path.exists("home")


def test_the_head_gets_a_walltime_that_only_the_filter_knows(site):
    site("--time=(?!0[0-2]:00)")
    assert "--time=02:00:00" in sent(cpus_per_task=1, memory=["1G", "2G"])


def test_a_site_that_takes_no_small_job_has_the_head_on_the_login_host(site):
    site("--nodes=[12]$")
    assert sent(nworkers=3, memory=["1G", "2G"]) == []
    with pytest.raises(SubmissionRefused, match="Not here"):
        sent(nworkers=3, head="job")


def test_gpus_have_a_type_and_the_head_gets_none_of_the_workers_resources(no_site):
    assert "--gpus-per-node=a100:4" in sent(gpus="a100:4")
    extra = ["--qos=long --gres=gpu:4 -C 'a b'", "--mem-per-gpu 40G", "--exclusive", "--gres=tmp:9"]
    head = sent(gpus=["a100:4", "h100:4"], slurm_extra=extra)
    assert head[-2:] == ["--qos=long -C 'a b'", "--gres=tmp:9"]
    assert not [line for line in head if "gpu" in line or "exclusive" in line]


@pytest.mark.parametrize(
    ("reason", "partitions", "never_starts"),
    [
        ("InvalidAccount", "a", False),
        ("PartitionConfig", "a", False),
        ("PartitionTimeLimit", "a,b", False),
        ("PartitionTimeLimit", "a", True),
        ("DependencyNeverSatisfied", "a,b", True),
    ],
)
def test_a_reason_that_may_pass_is_only_shown(reason, partitions, never_starts):
    seen = slurm.parse_state("PENDING", reason, partitions)
    assert (seen.reason, seen.never_starts) == (reason, never_starts)


@pytest.mark.parametrize(
    ("chosen", "offered", "is_wheel", "plugin"),
    [
        ("pmix_v4", "pmi2", False, "pmix_v4"),
        ("cray_shasta", "pmi2", True, "pmi2"),
        ("none", "pmi2 pspmix", False, "pspmix"),
        ("none", "pmi2 pspmix", True, "pmi2"),
    ],
)
def test_the_sites_mpi_type_is_obeyed_for_its_own_mpi(
    monkeypatch, chosen, offered, is_wheel, plugin
):
    fake_command(monkeypatch, "srun", f"echo {offered}")
    monkeypatch.setenv("SLURM_MPI_TYPE", chosen)
    assert launchers.slurm_plugin(Mpi("MPICH", "4.1", "mpiexec", is_wheel)) == plugin
