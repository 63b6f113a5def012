"""A cluster inside the job that its caller is in: the same on every batch system."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
import tasks
from support import PATIENCE, ended, onlooker, until
from systems import output

from mpicluster import InvalidRequest, MPICluster, batch
from mpicluster.base.states import Cause, JobState, JobStatus
from mpicluster.batch.systems import allocation, local

REAL = pytest.mark.parametrize("system", ["flux", "gridengine", "pbs", "slurm"], indirect=True)


def script(code):
    """Shell lines that run the code, and leave its output and status in the test's folder."""
    start = "import time, tasks\nfrom mpicluster import *\nfrom pathlib import Path\n"
    Path("inside.py").write_text(start + textwrap.dedent(code))
    place = f"cd {Path.cwd()}; PATH={os.environ['PATH']}"
    return f"{place}; {sys.executable} inside.py >out 2>&1; echo $? >status"


def await_file(name):
    until(lambda: Path(name).exists() or Path("status").exists())
    assert Path(name).exists(), Path("out").read_text()


@REAL
def test_it_takes_all_nodes_is_found_from_outside_and_leaves_the_job_as_it_was(system):
    inside = script("""
        for name in ("first", "second"):
            with MPICluster.allocation(name=name) as cluster:
                client = cluster.get_client()
                cluster.wait()
                print("hosts", len(set(client.run(tasks.host).values())), flush=True)
                if name == "first":
                    try:
                        cluster.scale(3)
                    except InvalidRequest as error:
                        print(error, flush=True)
                    continue
                client.close()
                Path("up").touch()
                while cluster.status:
                    time.sleep(0.2)
        Path("closed").touch()
        third = MPICluster.allocation(name="third", nworkers=1)
        third.wait()
        Path("again").touch()
        time.sleep(600)
    """)
    job_id = system.own(system.submit_two_nodes(inside))
    await_file("up")
    cluster = MPICluster.load("second")
    info = cluster.info()
    assert (info.status, info.job_id, info.nodes, info.cores) == ("R", job_id, 2, 2)
    assert 0 < info.time_left < 600
    assert "second" in cluster._repr_html_()
    assert cluster.get_client().submit(tasks.host).result() != os.uname().nodename
    cluster.close()

    await_file("again")
    assert Path("out").read_text().count("hosts 2") == 2
    assert "Another size needs a new job" in Path("out").read_text()
    assert system.has_job(job_id)

    third = MPICluster.load("third")
    system.cancel(job_id)
    assert ended(third).cause == "cancelled"
    until(
        lambda: (
            not [p for p in psutil.process_iter(["cmdline"]) if str(third.workdir) in str(p.info)]
        )
    )


@pytest.mark.parametrize("shell", [[], ["srun", "--nodes=1", "--ntasks=1"]], ids=["salloc", "step"])
def test_from_salloc_or_a_step_it_gets_every_cpu_and_tells_a_cause(slurm, shell):
    inside = script("""
        with MPICluster.allocation() as cluster:
            cluster.wait()
            print("cores", cluster.info().cores, cluster.info().memory // 2**30)
        try:
            MPICluster.allocation(job_extra="echo no such module; exit 3").wait()
        except ClusterFailed as error:
            print(error)
        try:
            MPICluster.allocation(nworkers=3)
        except SubmissionRefused as error:
            print(error)
    """)
    salloc = ["salloc", "--nodes=2", "--ntasks-per-node=3", "--mem=3G", "--time=10"]
    subprocess.run([*salloc, *shell, "sh", "-c", inside], timeout=PATIENCE, check=True)
    out = Path("out").read_text()
    assert "cores 6 5" in out
    assert "exit status 3).\n  no such module" in out
    assert "nworkers=3 is more than job" in out


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({}, "not inside a batch job"),
        ({"memory": ["1G", "2G"]}, "memory: a ladder needs a new job"),
        ({"pools": {"a": {}}}, "pools: this needs a new job"),
        ({"head": "job"}, "head: this needs a new job"),
        ({"queue": "compute"}, "queue: the allocation has been made already"),
    ],
)
def test_what_needs_a_new_job_is_refused_and_so_is_a_call_outside_any(no_site, keywords, words):
    with pytest.raises(InvalidRequest, match=words):
        MPICluster.allocation(**keywords)
    assert not Path("home").exists()


@REAL
def test_when_the_enclosing_job_simply_ends_nobody_is_blamed(system):
    inside = script("MPICluster.allocation().wait(); Path('up').touch(); tasks.wait_for('go')")
    job_id = system.own(system.submit_two_nodes(inside))
    await_file("up")
    cluster = onlooker()
    Path("go").touch()
    until(lambda: not system.has_job(job_id))
    info = ended(cluster)
    assert (info.cause, info.error) == ("stopped", None)
    assert "ended with the job that it ran in" in info.reason


def test_an_end_is_not_judged_before_the_enclosing_system_knows_of_it(monkeypatch):
    job_id, system = "gridengine,7,1", batch.get("allocation")
    ended = JobState.ENDED, local.ENCLOSING_ENDED, Cause.CANCELLED
    local.entry_path(job_id).parent.mkdir(parents=True)
    local.entry_path(job_id).write_text(str(local.Entry("", "", 0, None, (), *ended)))
    for outer, expected in [
        (JobStatus(JobState.RUNNING), (JobState.ENDING, None)),
        (None, (JobState.ENDING, None)),
        (JobStatus(JobState.ENDED, Cause.FINISHED), (JobState.ENDED, Cause.STOPPED)),
    ]:
        monkeypatch.setattr(allocation, "_enclosing", {job_id: outer}.get)
        assert system.poll([job_id])[job_id][:2] == expected


@pytest.mark.long
def test_it_follows_a_limit_that_is_raised(slurm):
    inside = script("""
        client = MPICluster.allocation().get_client()
        Path("up").touch()
        client.submit(time.sleep, 70).result()
        Path("through").touch()
    """)
    job_id = slurm.own(slurm.sbatch(inside, "--mem=2G", "--time=1"))
    await_file("up")
    output("scontrol", "update", f"JobId={job_id}", "TimeLimit=10")
    until(lambda: onlooker().info().time_left > 300)
    await_file("through")
