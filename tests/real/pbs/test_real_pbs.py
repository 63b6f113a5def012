"""What the contract suite leaves out, on a real PBS with two nodes or more."""

import glob
import os
import re
import tempfile
from pathlib import Path

import pytest
import tasks
from distributed import Client
from support import PATIENCE, ended, fake_command, until
from systems import output

from mpicluster import ClusterFailed, MPICluster, SubmissionRefused, batch

pytestmark = pytest.mark.parametrize("system", ["pbs"], indirect=True)


def attributes(job_id):
    return dict(re.findall(r"^ +(\S+) = (.*)", output("qstat", "-f", "-w", job_id), re.MULTILINE))


def held(system, **keywords):
    return system.start(**keywords | {"pbs_extra": ["-h", *keywords.get("pbs_extra", ())]})


@pytest.mark.parametrize("library", ["MPICH", "Open MPI"])
def test_every_node_gets_the_environment_but_not_the_first_node_s_gpus(
    system, monkeypatch, need, folder, library
):
    env = {"GIVEN": "a,b 'c'\nd"}
    if library == "Open MPI":
        need("openmpi", found := glob.glob("/usr/lib/*/libmpi.so.40"))
        env["MPI4PY_LIBMPI"] = found[0]
    monkeypatch.setenv("INHERITED", 'x,"y"\\')
    lines = ["export LOADED=1 CUDA_VISIBLE_DEVICES=GPU-first", "PATH=/loaded:$PATH"]
    cluster = system.start(nworkers=2, env=env, job_extra=lines)
    client = Client(cluster)
    cluster.wait()
    seen = client.run(lambda: (os.uname().nodename, os.getcwd(), dict(os.environ))).values()
    assert len({host for host, _, _ in seen}) == 2
    for _, cwd, variables in seen:
        assert cwd == str(folder)
        assert (variables["GIVEN"], variables["INHERITED"]) == (env["GIVEN"], 'x,"y"\\')
        assert (variables["LOADED"], variables["OMP_NUM_THREADS"]) == ("1", "1")
        assert variables["PATH"] == f"/loaded:{os.environ['PATH']}"
    assert sum(v.get("CUDA_VISIBLE_DEVICES") == "GPU-first" for _, _, v in seen) == 1
    cluster.close()
    assert "Traceback" not in cluster.logs()


def test_the_request_arrives_as_it_was_meant(system):
    extra = ["-v MINE=1", "-l walltime=120"]
    cluster = held(system, nworkers=2, account="a 'b'", name="-é b", memory="1.5G", pbs_extra=extra)
    job = attributes(cluster.job_id)
    assert job["Resource_List.select"] == "2:ncpus=1:mpiprocs=1:mem=1536mb"
    assert job["Resource_List.walltime"] == "00:02:00"
    assert (job["Job_Name"], job["Account_Name"]) == ("_b", "a 'b'")
    assert "MINE=1" in job["Variable_List"].split(",")
    until(lambda: "Held by the user" in cluster.info().reason)
    assert cluster.status == "Q"
    job_id = cluster.job_id
    cluster.close()
    assert not system.has_job(job_id)


@pytest.mark.alone
def test_a_whole_node_is_used_whole(system):
    cluster = MPICluster.pbs(walltime="10m")
    cluster.wait()
    job = attributes(cluster.job_id)
    node = output("pbsnodes", job["exec_host"].partition("/")[0])
    assert "job-exclusive" in node
    assert f"resources_available.ncpus = {cluster.info().cores}\n" in node


def test_a_misspelt_queue_is_refused_with_the_nearest(system):
    queue = re.search(r"default_queue = (\S+)", output("qstat", "-B", "-f"))[1]
    with pytest.raises(SubmissionRefused, match=f"did you mean {queue}"):
        system.start(queue=queue + "x")
    assert not MPICluster.list(all=True)


def test_a_request_that_can_never_run_is_cancelled(system):
    cluster = system.start(cpus_per_task=100_000)
    with pytest.raises(ClusterFailed, match=r"can never start \(Can Never Run.*ncpus"):
        cluster.wait()
    assert not system.has_job(ended(cluster).jobs[0].job)


def test_a_job_whose_parent_is_deleted_before_it_ran_does_not_wait_for_ever(system):
    done, parent = (system.own(system.qsub("true", "-h")) for _ in range(2))
    cluster = system.start(after=[done, parent])
    output("qrls", done)
    until(lambda: not system.has_job(done))
    (seen,) = batch.get("pbs").poll([cluster.job_id]).values()
    assert (seen.reason, seen.never_starts) == ("Dependency", False)
    system.cancel(parent)
    with pytest.raises(ClusterFailed, match=f"job {parent}, which it waits for, was deleted"):
        cluster.wait()


def test_a_workdir_that_the_nodes_cannot_see_is_the_cause(system, need):
    need("site", "SLURM_SITE_INSIDE" in os.environ)
    with tempfile.TemporaryDirectory(dir="/tmp") as workdir:
        cluster = system.start(workdir=workdir)
        with pytest.raises(ClusterFailed, match="is not visible from the nodes"):
            cluster.wait()


def test_a_kill_for_memory_is_the_cause_even_with_no_history(system, monkeypatch, need):
    # PBS enforces memory only with `$enforce mem`, and never on root.
    need("enforced memory", "SLURM_SITE_INSIDE" in os.environ and os.getuid())
    refusal = "echo 'qstat: PBS is not configured to maintain job history' >&2"
    fake_command(monkeypatch, "qstat", f'[ "$1" != -x ] && exec $REAL "$@"; {refusal}')
    hog = '"$mpicluster_python" -c \'import time; a = b"x" * 2**29; time.sleep(600)\''
    cluster = system.start(memory="200M", job_extra=hog)
    with pytest.raises(ClusterFailed, match=r"(?s)ran out of memory.*PBS: job killed: mem"):
        cluster.wait(PATIENCE)


def test_a_job_is_adopted_when_the_reply_is_lost(system, monkeypatch):
    fake_command(monkeypatch, "qsub", '$REAL "$@" >>ids; echo "qsub: End of File" >&2; exit 1')
    assert [held(system).job_id] == Path("ids").read_text().split()


def test_a_stranger_with_our_id_is_left_alone(system):
    cluster, stranger = held(system), system.own(system.qsub("true", "-h"))
    system.cancel(cluster.job_id)
    (id_file,) = cluster.workdir.rglob("id")
    id_file.write_text(stranger)
    MPICluster.list(all=True)[0].close()
    assert system.has_job(stranger)


def test_a_script_that_is_submitted_by_hand_runs_and_loads(system):
    Path("job.sh").write_text(system.start(submit=False).job_script)
    job_id = system.own(output("qsub", "-f", "-V", "job.sh"))
    until(MPICluster.list)
    cluster = MPICluster.load()
    assert Client(cluster).submit(tasks.note, "ran").result() == "ran"
    assert cluster.job_id == job_id
    cluster.close()
    assert not system.has_job(job_id)
