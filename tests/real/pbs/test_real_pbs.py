"""What the contract suite leaves out, on a real PBS with two to six nodes of 16 cores."""

import glob
import os
import re
from contextlib import ExitStack
from pathlib import Path

import pytest
import tasks
from distributed import Client
from support import PATIENCE, cli, fake_command, python, until
from systems import output

import mpicluster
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


@pytest.mark.alone
def test_a_job_that_can_never_run_on_todays_nodes_says_so_and_runs_on_tomorrows(system, qmgr):
    cluster = system.start(cpus_per_task=100)
    until(lambda: "Can Never Run" in cluster.info().reason)
    assert MPICluster.load().status == "Q"
    node = "set node node1 resources_available.ncpus="
    qmgr(f"{node}100", undo=[f"{node}16"])
    cluster.wait(PATIENCE)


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


def test_a_workdir_that_the_nodes_cannot_see_is_the_cause(system, need, hidden_folder):
    need("site", "SLURM_SITE_INSIDE" in os.environ)
    cluster = system.start(workdir=hidden_folder)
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


@pytest.fixture
def qmgr(system, need):
    """Changes the test site's server, and undoes it."""
    need("site", "SLURM_SITE_INSIDE" in os.environ)
    with ExitStack() as undoing:

        def change(*commands, undo):
            undoing.callback(output, "qmgr", stdin="\n".join(undo) + "\n")
            undoing.callback(mpicluster.stop, all=True)
            output("qmgr", stdin="\n".join(commands) + "\n")

        yield change


@pytest.mark.alone
def test_a_node_with_the_type_of_gpu_is_found_and_sizes_the_chunk(system, qmgr):
    node = "set node node3 resources_available."
    qmgr(
        *("create resource ngpus type=long,flag=nh", "create resource card type=string,flag=h"),
        *(f"{node}ngpus=4", f"{node}card=A100", f"{node}ncpus=6"),
        undo=[f"{node}ncpus=16", "delete resource card", "delete resource ngpus"],
    )
    script = MPICluster.pbs(gpus="a100:4", submit=False).job_script
    assert re.search(r"select=1:ncpus=6:mpiprocs=1:mem=\d+mb:ngpus=4:card=A100\n", script)
    with pytest.raises(SubmissionRefused, match="no node with GPUs has a resource whose value"):
        MPICluster.pbs(gpus="h100:4")


@pytest.mark.alone
def test_the_doctor_finds_that_a_site_wants_a_project_and_totals(system, qmgr, monkeypatch, folder):
    Path("hook.py").write_text(
        "import pbs\njob = pbs.event().job\n"
        "if job.Resource_List['select']: pbs.event().reject('select is disabled')\n"
        "if str(job.project) != 'ab12': pbs.event().reject('Name a project with -P')\n"
    )
    hook = f"import hook rules application/x-python default {folder}/hook.py"
    qmgr("create hook rules event=queuejob", hook, undo=["delete hook rules"])
    monkeypatch.setenv("DASK_CONFIG", str(folder / "dask"))
    saved = cli("doctor", "--system=pbs", "-A", "ab12", "--nworkers=1", "--save").stdout
    assert "select is disabled" in saved
    done = python("""
        from mpicluster import MPICluster
        with MPICluster.pbs(cpus_per_task=2, memory="1G") as cluster:
            cluster.wait()
            print(cluster.info().cores, cluster.job_script)
    """)
    assert re.match(r"(?s)2 .*-P ab12.*-l ncpus=2\n#PBS -l mem=1024mb", done.stdout)


@pytest.mark.alone
@pytest.mark.parametrize("limit", ["max_run", "max_queued"])
def test_a_ladder_is_climbed_where_one_job_is_allowed(system, qmgr, limit):
    qmgr(
        f"set queue workq {limit}='[u:PBS_GENERIC=1]'",
        f"set queue workq {limit}+='[u:nobody=5]'",
        undo=[f"unset queue workq {limit}"],
    )
    with system.start(memory=["500M", "1500M"]) as cluster:
        client = Client(cluster)
        small = client.submit(abs, -1)
        assert (small.result(), cluster.job_id.isdigit()) == (1, True)  # a local job
        assert client.submit(tasks.fill_memory, 450).result(timeout=100) == 450
        assert small.result() == 1
    with pytest.raises(ClusterFailed, match="queue workq allows you one job at a time"):
        system.start(head="job").wait(PATIENCE)


def test_the_head_gets_none_of_the_workers_chunks(system):
    extra = "-l select=2:ncpus=2:mem=1gb,place=scatter -m n"
    cluster = system.start(nworkers=2, head="job", pbs_extra=extra)
    cluster.wait()
    assert attributes(cluster.job_id)["Resource_List.select"] == "1:ncpus=1:mpiprocs=1:mem=2048mb"
    assert (attributes(cluster.job_id)["Mail_Points"], cluster.info().cores) == ("n", 4)
