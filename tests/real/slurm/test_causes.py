"""It always says why: refused, waiting, and ended."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tasks
from distributed import Client
from support import cli, ended, fake_command, onlooker, python, until
from systems import output

from mpicluster import ClusterFailed, ClusterTimeout, MPICluster, SubmissionRefused


def jobs_named(name):
    return output("squeue", "--noheader", f"--name={name}").splitlines()


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"queue": "comptue"}, "did you mean compute"),
        ({"queue": "express", "memory": "9G"}, "memory=9G is above the limit.*8000M"),
        ({"queue": "express", "walltime": "2h"}, "walltime=02:00:00 is above the limit.*01:00:00"),
        ({"queue": "express", "nworkers": 3}, "nworkers=3 is above the limit.*2 nodes"),
        ({"cpus_per_task": 999}, "cpus_per_task=999 is above the limit.*48 CPUs"),
        ({"gpus": [0, 2]}, "Invalid generic resource"),
        ({"queue": "express", "memory": ["1G", "9G"]}, "memory=9G is above the limit"),
        ({"memory": ["1G", "2T"]}, "memory=2T is above the limit.*160000M"),
        ({"queue": ["compute", "expres"]}, "did you mean express"),
    ],
)
def test_what_can_never_run_is_refused_and_leaves_nothing(slurm, folder, keywords, words):
    with pytest.raises(SubmissionRefused, match=words):
        slurm.start(name=folder.name, **keywords)
    assert jobs_named(folder.name) == []
    assert MPICluster.list(all=True) == []


def test_a_job_that_slurm_would_hold_for_ever_is_cancelled(slurm, folder):
    cluster = slurm.start(queue="closed", walltime="2h", name=folder.name)
    output("scontrol", "update", f"JobId={cluster.job_id}", "Partition=express")
    with pytest.raises(ClusterFailed, match=r"can never start \(PartitionTimeLimit\)"):
        cluster.wait()
    until(lambda: jobs_named(folder.name) == [])


def test_a_closed_queue_is_shown_and_timeouts_are_honoured(slurm, capsys):
    cluster = slurm.start(queue="closed")
    until(lambda: cluster.info().reason == "PartitionDown")
    with pytest.raises(ClusterTimeout, match="PartitionDown"):
        cluster.wait(1)
    assert "is queued: PartitionDown" in capsys.readouterr().err
    with pytest.raises(TimeoutError, match="PartitionDown"):
        Client(cluster, timeout=1)
    assert cluster.status == "Q"
    assert repr(cluster).startswith("Queueing")
    job_id = cluster.job_id
    cluster.close()
    cluster.close()
    assert not slurm.has_job(job_id)


def test_the_expected_start_is_shown(slurm):
    cluster = slurm.start(slurm_extra="--begin=now+1hour")
    assert until(lambda: cluster.info().expected_start) in repr(cluster)


def test_ctrl_c_ends_the_wait_and_keeps_the_job(slurm):
    code = f"import distributed; distributed.Client({slurm.call(queue='closed')})"
    with subprocess.Popen(
        [sys.executable, "-c", code], stderr=subprocess.PIPE, text=True
    ) as waiter:
        assert any("is queued" in line for line in waiter.stderr)
        waiter.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in waiter.communicate(timeout=60)[1]
    assert onlooker().status == "Q"


def test_a_script_whose_job_slurm_kills_for_memory_is_told_so_unasked(slurm):
    unwatched = {"DASK_DISTRIBUTED__WORKER__MEMORY__TERMINATE": "False"}
    done = python(
        f"""
        import distributed, tasks
        cluster = {slurm.call(memory="400M", env=unwatched)}
        distributed.Client(cluster).submit(tasks.fill_memory, 600).result()
        """,
        status=1,
    )
    assert "ran out of memory on node" in done.stderr
    assert 'memory=["400M", "800M"]' in done.stderr
    assert done.stderr.splitlines()[-1].startswith("Ask for more")
    assert "exceeded memory limit" in ended(onlooker()).error


def test_a_notebook_whose_job_is_cancelled_is_told_so_unasked(slurm, capfd):
    cluster = slurm.start()
    with Client(cluster):
        slurm.cancel(cluster.job_id)
        told = []
        until(lambda: told.append(capfd.readouterr().err) or "was cancelled" in "".join(told))


@pytest.mark.long
def test_causes_are_known_after_the_purge_with_and_without_accounting(slurm, monkeypatch):
    hog = f"{sys.executable} -c 'import time; x = b\"x\" * 2**29; time.sleep(600)'"
    ways = {
        "out of memory": ["--memory", "100M", "--job-extra", hog],
        "could not start": ["--job-extra", "exit 3"],
        "cancelled": ["--job-extra", "scancel $SLURM_JOB_ID; sleep 600"],
    }
    for copy in ("with", "without"):
        for cause, flags in ways.items():
            small = ["--system", "slurm", "--cpus-per-task", 1]
            cli("start", *small, "--workdir", f"{copy}/{cause}", *flags)
    ids = [json.loads(path.read_text())["job_id"] for path in Path().glob("*/*/cluster.json")]
    until(lambda: not any(map(slurm.state, ids)), timeout=240)

    for copy in ("with", "without"):
        if copy == "without":
            fake_command(monkeypatch, "sacct", "echo accounting storage is disabled >&2; exit 1")
        for cause in ways:
            assert MPICluster.load(f"{copy}/{cause}").info().cause == cause


@pytest.mark.alone
def test_a_node_failure_is_the_cause(slurm, take_down):
    cluster = slurm.start(slurm_extra="--nodelist=node3")
    assert Client(cluster).submit(tasks.host).result() == "node3"
    take_down("node3")
    assert ended(cluster).cause == "node failure"
