"""The job on real Slurm: MPI, interfaces, requests, and starts that break."""

import ctypes
import glob
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tasks
from distributed import Client
from support import ROOT, cli, ended, until, until_fabric_is_up
from systems import output

from mpicluster import ClusterFailed, MPICluster


def open_mpi():
    return {"MPI4PY_LIBMPI": glob.glob("/usr/lib/*/libmpi.so.40")[0]}


@pytest.mark.alone
def test_the_example_runs_on_whole_nodes_with_the_defaults(slurm):
    flags = ["--system", "slurm", "-A", "ab1234", "-p", "compute", "--nworkers", 2]
    done = cli("run", ROOT / "examples/climatology.py", *flags)
    assert re.search(r"Jul +23\.9 C", done.stdout)
    (cluster,) = MPICluster.list(all=True)
    assert "#SBATCH --exclusive" in cluster.job_script
    assert slurm.state(cluster.info().jobs[0].job) == "COMPLETED"


@pytest.mark.alone
def test_whole_nodes_start_in_a_queue_that_limits_memory(slurm):
    cluster = MPICluster.slurm(None, "express")
    cluster.wait()
    assert cluster.info().cores == 48
    assert 6000 * 2**20 < cluster.info().memory < 8000 * 2**20


def test_open_mpi_starts_on_three_nodes_with_no_option(slurm):
    cluster = slurm.start(nworkers=3, env=open_mpi())
    client = Client(cluster)
    assert sorted(client.run(tasks.host).values()) == ["node1", "node2", "node3"]
    assert "srun --mpi=pmix" in cluster.logs()
    job_id = cluster.job_id
    cluster.close()
    assert slurm.state(job_id) == "COMPLETED"
    assert "Traceback" not in cluster.logs()


def test_open_mpi_under_srun_waits_for_addresses_late_but_tasks_do_not_inherit_that(slurm):
    """Otherwise about one start in seventy crashes in MPI_Init."""
    setting = "pmix_base_async_modex"

    def as_mpi_took_it():
        return ctypes.c_bool.in_dll(ctypes.CDLL("libopen-pal.so.40"), f"opal_{setting}").value

    client = Client(slurm.start(nworkers=2, env=open_mpi()))
    assert client.run_on_scheduler(as_mpi_took_it)
    assert client.submit(os.getenv, f"OMPI_MCA_{setting}").result() is None


def test_ranks_that_think_they_are_alone_fail_at_once_and_name_the_mismatch(slurm):
    cluster = slurm.start(nworkers=2, launcher="srun --mpi=none")
    with pytest.raises(ClusterFailed, match=r"wrong MPI: the world has size 1, not 2.*MPICH"):
        cluster.wait()
    assert slurm.state(ended(cluster).job_id) == "FAILED"


def test_an_exception_in_one_rank_fails_the_job(slurm):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import os, sys\nif os.environ.get('SLURM_PROCID') == '1': sys.modules['dask'] = None"
    )
    cluster = slurm.start(nworkers=2, env={"PYTHONPATH": Path.cwd() / "site"})
    with pytest.raises(ClusterFailed, match=r"could not start: ModuleNotFoundError.*\(on node"):
        cluster.wait()
    assert slurm.state(ended(cluster).job_id) == "FAILED"


def test_a_start_that_hangs_meets_its_deadline(slurm):
    stuck = ["sh", "-c", "exec sleep 600"]
    cluster = slurm.start(launcher=stuck, env={"MPICLUSTER_STARTUP_TIMEOUT": "2s"})
    with pytest.raises(ClusterFailed, match="its workers had not joined after 0:02"):
        cluster.wait()
    assert slurm.state(ended(cluster).job_id) == "FAILED"


def test_a_workdir_that_the_nodes_cannot_see_is_named_as_the_cause(slurm, hidden_folder):
    with pytest.raises(ClusterFailed, match=f"{hidden_folder} is not visible from the nodes"):
        Client(slurm.start(workdir=hidden_folder))


def test_an_interface_that_the_nodes_lack_lists_what_they_have(slurm):
    with pytest.raises(ClusterFailed, match=r"node. has no interface 'myri0'; it has .*eth0"):
        slurm.start(interface="myri0").wait()


@pytest.fixture
def fabric(slurm):
    """An ib0 between node1 and node2, which the login host lacks."""
    ends = ["ib0", "netns", "node1", "type", "veth", "peer", "name", "ib0", "netns", "node2"]
    output("ip", "link", "add", *ends)
    for number in (1, 2):
        output("ip", "-n", f"node{number}", "addr", "add", f"10.88.0.{number}/24", "dev", "ib0")
        output("ip", "-n", f"node{number}", "link", "set", "ib0", "up")
    until_fabric_is_up("node1", "node2")
    yield
    output("ip", "-n", "node1", "link", "delete", "ib0")


@pytest.mark.alone
def test_workers_use_a_fabric_that_the_login_host_lacks(slurm, fabric):
    chosen = slurm.start(nworkers=2, queue="express")
    named = slurm.start(nworkers=2, queue="express", interface="ib0", head="job")
    for cluster in (chosen, named):
        with Client(cluster) as client:
            assert "//10.77.0." in client.scheduler.address
            assert not [address for address in client.nthreads() if "//10.88.0." not in address]
            assert client.submit(sum, client.map(abs, range(-4, 0))).result() == 10
    with Client(scheduler_file=chosen.scheduler_file, security=chosen.security) as client:
        assert len(client.nthreads()) == 2


def test_two_clusters_share_a_node(slurm):
    clusters = [slurm.start(slurm_extra="--nodelist=node2") for _ in range(2)]
    clients = [Client(cluster) for cluster in clusters]
    assert [client.submit(tasks.host).result() for client in clients] == ["node2", "node2"]
    assert clients[0].scheduler.address != clients[1].scheduler.address


def test_workers_limits_follow_the_users_own_memory_option(slurm):
    extra = {"slurm_extra": ["#SBATCH --mem-per-cpu=500M"], "skip_directives": ["--mem"]}
    cluster = slurm.start(cpus_per_task=2, memory=None, **extra)
    assert re.findall(r"--mem\S*", cluster.job_script) == ["--mem-per-cpu=500M"]
    cluster.wait()
    assert 600 * 2**20 < cluster.info().memory < 1000 * 2**20


def test_a_driver_inside_a_job_starts_its_own(slurm, folder):
    Path("driver.py").write_text(
        f"cluster = {slurm.call()}\ncluster.wait()\nprint(cluster.status)\ncluster.close()"
    )
    script = f"#!/bin/sh\nSLURM_CPU_BIND=mask_cpu:0x4000 {sys.executable} driver.py"
    options = ["--parsable", "--mem-per-cpu=400M", "--time=10", f"--output={folder}/out"]
    job_id = slurm.own(output("sbatch", *options, stdin=script))
    until(lambda: not slurm.has_job(job_id))
    assert Path("out").read_text().splitlines()[-1] == "R"


def test_the_script_can_be_read_and_submitted_by_hand(slurm):
    rendered = slurm.start(submit=False, name="by-hand")
    assert rendered.job_id is None
    assert MPICluster.list(all=True) == []
    Path("job.sh").write_text(rendered.job_script)
    subprocess.run(["bash", "-n", "job.sh"], check=True)
    job_id = slurm.own(output("sbatch", "--parsable", "job.sh"))

    until(MPICluster.list)
    cluster = MPICluster.load("by-hand")
    assert Client(cluster).submit(abs, -3).result() == 3
    assert cluster.job_id == job_id
    cluster.close()
    assert slurm.state(job_id) == "COMPLETED"


def test_a_template_replaces_one_block(slurm):
    template = "{% extends system_template %}{% block job_extra %}export MINE=1\n{% endblock %}"
    client = Client(slurm.start(template=template, python=shutil.which("python")))
    assert client.submit(lambda: os.environ["MINE"]).result() == "1"
