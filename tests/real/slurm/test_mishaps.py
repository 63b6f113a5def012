"""Ordinary mishaps, none of which may bring a false verdict, a leaked job or a silent hang."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import tasks
from distributed import Client
from support import cli, driver, ended, fake_command, onlooker, python, until
from systems import output

from mpicluster import ClusterFailed, MPICluster, StopFailed

TIMED_OUT = 'echo "error: Socket timed out on send/recv operation" >&2; exit 1'


def status(*words):
    return json.loads(cli("status", "--json", *words).stdout)


def has_lasted(seconds):
    """For a fault whose length is what is tested."""
    end = time.monotonic() + seconds
    return lambda: time.monotonic() > end


@contextmanager
def link_down(node):
    output("ip", "-n", node, "link", "set", "eth0", "down")
    try:
        yield
    finally:
        output("ip", "-n", node, "link", "set", "eth0", "up")


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


@pytest.fixture
def small_disk(need, folder):
    need("site", "SLURM_SITE_INSIDE" in os.environ)
    (disk := folder / "disk").mkdir()
    output("mount", "-t", "tmpfs", "-o", "size=1M", "none", str(disk))
    yield disk
    output("umount", "--lazy", str(disk))


def fill(disk):
    with suppress(OSError):
        (disk / "ballast").write_bytes(bytes(2**21))


# Passing faults


@pytest.mark.alone
def test_an_outage_loses_nothing_and_one_that_outlasts_tcp_is_a_node_failure(slurm):
    """Four clusters share the one outage. The last two give up on TCP after 15 s."""
    on = {node: {"slurm_extra": f"--nodelist={node}"} for node in ("node1", "node2", "node[1-2]")}
    impatient = {"env": {"DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "15s"}}
    apart = slurm.start(head="job", head_options=on["node1"], **on["node2"])
    shared = slurm.start(**on["node2"])
    lost = slurm.start(head="job", head_options=on["node1"], **on["node2"], **impatient)
    halved = slurm.start(nworkers=2, **on["node[1-2]"], **impatient)
    futures = [
        Client(cluster).submit(tasks.wait_for, "go", started=f"started-{number}")
        for number, cluster in enumerate([apart, shared, lost])
    ]
    halved.wait()
    until(lambda: len(list(Path().glob("started-*"))) == 3)
    with link_down("node2"):
        Path("go").touch()
        until(has_lasted(40))
        until(lambda: slurm.state(halved.info().jobs[0].job) != "RUNNING")
    assert [future.result(timeout=150) for future in futures] == ["go"] * 3
    assert [Path(f"started-{number}").read_text().count("ran") for number in range(3)] == [1, 1, 2]
    assert (len(apart.attempts), len(shared.attempts)) == (1, 1)
    assert [attempt.cause for attempt in lost.attempts] == ["node failure", None]
    assert "between node2 and the head" in ended(halved).error


def test_a_launcher_that_finds_no_controller_tries_again(slurm, monkeypatch):
    settings = Path(os.environ["SLURM_CONF"]).read_text()
    Path("deaf.conf").write_text(f"{settings}\nSlurmctldPort=1\nMessageTimeout=1\n")
    once = '[ "$1" = --mpi=list ] || ! mkdir tried 2>/dev/null || export SLURM_CONF=$PWD/deaf.conf'
    fake_command(monkeypatch, "srun", f'{once}; exec $REAL "$@"')
    cluster = slurm.start()
    assert Client(cluster).submit(abs, -1).result() == 1
    assert "Unable to contact slurm controller" in cluster.logs()


def test_a_full_disk_does_not_cost_a_driver_its_cluster(local, small_disk):
    cluster = local.start(workdir=small_disk / "w", grace="5s")
    cluster.wait()
    fill(small_disk)
    until(has_lasted(12))
    assert Client(cluster).submit(abs, -1).result() == 1
    cluster.close()


def test_a_job_that_starts_on_a_full_disk_says_so(local, small_disk):
    parent = local.submit_plain("until [ -e go ]; do sleep 0.1; done")
    cluster = local.start(workdir=small_disk / "w", after=parent)
    fill(small_disk)
    Path("go").touch()
    with pytest.raises(ClusterFailed, match=r"the disk or quota of .* is full"):
        cluster.wait()


# Verdicts


def test_a_host_whose_slurm_lacks_the_job_neither_judges_nor_cleans_it(slurm, monkeypatch):
    cluster = slurm.start(head="job")
    client = Client(cluster)
    cluster._watcher.stop()
    with monkeypatch.context() as patch:
        for name in ("squeue", "sacct"):
            fake_command(patch, name, "")
        assert status()["state"] == "running"
        assert "Nothing to clean" in cli("clean").stdout
    shutil.rmtree("fake-bin")
    assert cluster.status == "R"
    assert client.submit(abs, -1).result() == 1


@pytest.mark.long
@pytest.mark.parametrize(("end", "cause"), [("scancel", "cancelled"), ("kill", "crash")])
def test_a_memory_kill_that_the_job_survived_does_not_explain_its_end(slurm, end, cause):
    cluster = slurm.start(memory=["1G", "2G"] if end == "scancel" else "1G")
    client = Client(cluster)
    greedy = "import time; block = b'x' * 2**28; time.sleep(100)"
    step = ["srun", "--overlap", "--mpi=none", "--mem=100M", sys.executable, "-c", greedy]
    assert client.submit(subprocess.call, step).result()
    assert "exceeded memory limit" in cluster.logs()
    if end == "scancel":
        slurm.cancel(cluster.attempts[0].job)
        until(lambda: "It is not retried" in "".join(cluster.info().notices))
    else:
        until(lambda: "has outlived" in cluster.logs())
        os.kill(client.submit(tasks.rank_pid).result(), signal.SIGKILL)
        ended(cluster)
    assert [attempt.cause for attempt in cluster.attempts] == [cause]


@pytest.mark.long
def test_an_extension_saves_the_task_and_shows_as_time_left(slurm):
    apart = slurm.start(head="job", walltime="1m", head_options={"walltime": "10m"})
    future = Client(apart).submit(tasks.wait_for, "go", started="started")
    for job in until(lambda: Path("started").exists() and apart.info().jobs):
        output("scontrol", "update", f"JobId={job.job}", "TimeLimit=30")
    assert 1500 < status()["time_left"] < 1800
    until(has_lasted(65))
    Path("go").touch()
    assert (future.result(), Path("started").read_text()) == ("go", "ran\n")
    assert apart.attempts[0].state == "running"


@pytest.mark.long
def test_a_shortened_limit_is_the_one_that_is_named(slurm):
    cluster = slurm.start()
    cluster.wait()
    output("scontrol", "update", f"JobId={cluster.job_id}", "TimeLimit=1")
    assert "reached its walltime of 00:01:00" in ended(cluster).error


@pytest.mark.parametrize("head", ["shared", "job"])
def test_a_requeued_job_does_not_run_again_and_a_group_is_retried(slurm, head):
    cluster = slurm.start(head=head, slurm_extra="--requeue")
    client = Client(cluster)
    output("scontrol", "requeue", job_id := cluster.attempts[0].job)
    until(lambda: not slurm.has_job(job_id))
    if head == "job":
        assert client.submit(abs, -1).result() == 1
    assert until(lambda: cluster.attempts[0].cause) == "preempted"


def test_a_requeued_job_that_nobody_watches_exits_at_once(slurm):
    with driver(f"{slurm.call(slurm_extra='--requeue')}.wait()"):
        job_id = status()["job_id"]
    output("scontrol", "requeue", job_id)
    until(lambda: slurm.state(job_id) == "PENDING")
    assert "was requeued" in cli("list").stdout
    # A node refuses to launch a job in the second in which it has killed it.
    output("scontrol", "update", f"JobId={job_id}", "StartTime=now+2")
    until(lambda: not slurm.has_job(job_id))
    assert "this job has run before" in onlooker().logs()
    assert "was requeued" in ended(onlooker()).error


# Hangs


def test_a_worker_that_closes_cleanly_comes_back(slurm):
    client = Client(slurm.start())
    first = client.submit(os.getpid, pure=False).result()
    client.retire_workers(list(client.nthreads()))
    assert client.submit(os.getpid, pure=False).result(timeout=120) != first


@pytest.mark.long
@pytest.mark.parametrize("head", ["shared", "job"])
def test_work_goes_on_after_a_suspension_longer_than_the_worker_ttl(slurm, head):
    cluster = slurm.start(head=head, env={"DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "15s"})
    future = Client(cluster).submit(tasks.wait_for, "go", started="started")
    until(Path("started").exists)
    output("scontrol", "suspend", job_id := cluster.attempts[0].job)
    try:
        until(has_lasted(40))
        assert "SUSPENDED" in cli("status").stdout
    finally:
        output("scontrol", "resume", job_id)
    Path("go").touch()
    assert future.result(timeout=150) == "go"
    info = status()
    assert (len(info["jobs"]), info["state"]) == (1 + (head == "job"), "running")
    assert head == "job" or info["time_left"] > 600 - info["time_used"] + 30


@pytest.mark.long
def test_a_frozen_head_is_named_and_then_ended_and_its_futures_say_so(slurm, capfd):
    cluster = slurm.start(env={"MPICLUSTER_SILENCE_TIMEOUT": "60s"})
    client = Client(cluster)
    future = client.submit(tasks.wait_for, "never")
    with frozen(client.run_on_scheduler(os.getpid)):
        until(lambda: "its head has been silent" in capfd.readouterr().err)
        assert "its head has been silent" in status()["reason"]
        assert "its head had been silent for 1:00" in ended(cluster).error
    until(lambda: cluster._watcher._has_told)
    with pytest.raises(ClusterFailed, match="its head had been silent"):
        future.result()


@pytest.mark.long
def test_a_frozen_worker_and_a_task_that_no_worker_can_take_are_named(slurm):
    cluster = slurm.start()
    client = Client(cluster)
    pid = client.submit(os.getpid).result()
    waiting = client.submit(abs, -1, resources={"GPU": 1})
    with frozen(pid):
        until(lambda: "(default-0-0-0) fell silent" in cluster.info().reason)
    until(lambda: "abs(-1) needs the resource GPU=1" in cluster.info().reason)
    assert not waiting.done()


# Jobs that would be left


@pytest.mark.parametrize("mishap", ["deleted", "renamed", "damaged", "no report"])
def test_a_cluster_is_stopped_whatever_became_of_its_files(slurm, mishap):
    python(slurm.call(queue="closed", name="mine", workdir="w"))
    python(slurm.call(queue="closed", name="other"))
    mine, other = (status(name)["job_id"] for name in ("mine", "other"))
    (folder,) = Path("w").glob("mpicluster-*")
    {
        "deleted": lambda: shutil.rmtree("w"),
        "renamed": lambda: os.rename("w", "moved"),
        "damaged": lambda: Path("w/cluster.json").write_text('{"job_'),
        "no report": lambda: (folder / "head.json").write_text('{"bea'),
    }[mishap]()
    listing = cli("list")
    assert "other" in listing.stdout and "skipped" in listing.stderr
    cli("clean")
    assert f"job {mine}" in cli("stop", "mine").stdout
    assert (slurm.has_job(mine), slurm.has_job(other)) == (False, True)


def test_a_stop_during_a_slow_submission_leaves_no_job(slurm, monkeypatch):
    slow = '[[ "$*" = *--test-only* ]] || { touch slow; until [ -e go ]; do sleep 0.1; done; }'
    fake_command(monkeypatch, "sbatch", f'{slow}; $REAL "$@" | tee -a id')
    with subprocess.Popen([sys.executable, "-c", slurm.call(queue="closed")]) as submitter:
        try:
            until(Path("slow").exists)
            cli("stop", "--all")
        finally:
            Path("go").touch()
    assert submitter.returncode == 0
    assert not slurm.has_job(Path("id").read_text().strip())


def test_a_close_that_failed_is_finished_by_its_driver(slurm, monkeypatch):
    cluster = slurm.start(queue="closed")
    job_id, scancel = cluster.job_id, fake_command(monkeypatch, "scancel", TIMED_OUT)
    with pytest.raises(StopFailed):
        cluster.close()
    scancel.unlink()
    until(lambda: not slurm.has_job(job_id))


def test_six_processes_that_reuse_at_once_make_one_cluster(slurm):
    code = f"import mpicluster.cluster; input(); {slurm.call(queue='closed', name='a', reuse=True)}"
    racers = [subprocess.Popen([sys.executable, "-c", code], stdin=-1) for _ in range(6)]
    for racer in racers:
        racer.stdin.write(b"\n")
        racer.stdin.close()
    assert [racer.wait() for racer in racers] == [0] * 6
    assert len(MPICluster.list(all=True)) == 1


def test_a_program_that_a_task_left_ends_with_its_worker_or_the_job(slurm):
    cluster = slurm.start()
    client = Client(cluster)

    def leave():
        os.system("setsid sleep 600 & echo $! >pid")
        return psutil.Process(int(Path("pid").read_text())).pid, os.getpid()

    left, worker = client.submit(leave, pure=False).result()
    os.kill(worker, signal.SIGKILL)
    until(lambda: not psutil.pid_exists(left))
    client.submit(leave, pure=False).result()
    job_id = cluster.job_id
    cluster.close()
    assert until(lambda: not slurm.has_job(job_id) and slurm.state(job_id)) == "COMPLETED"


def test_a_subclass_of_client_is_a_driver(slurm):
    class Pipeline(Client):
        pass

    cluster = slurm.start(grace="15s")
    client = Pipeline(cluster)
    cluster._watcher.stop()
    until(has_lasted(25))
    assert client.submit(abs, -1).result() == 1
