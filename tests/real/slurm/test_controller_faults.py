"""Replies that the real Slurm cannot be made to give, from wrappers around its commands."""

import errno
import json
import os
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from distributed import Client
from support import cli, ended, fake_command, python, until
from systems import output

import mpicluster
from mpicluster import ClusterError, MPICluster
from mpicluster.base import files
from mpicluster.jobs import poller

TIMED_OUT = 'echo "error: Socket timed out on send/recv operation" >&2; exit 1'


def jobs_named(name):
    return output("squeue", "--noheader", "--format=%i", f"--name={name}").split()


def rewrite_squeue(monkeypatch, expression):
    fake_command(monkeypatch, "squeue", f"$REAL \"$@\" | sed -E '{expression}'")


@pytest.mark.parametrize("reply", ["$id;blue", "Submitted batch job $id on cluster blue"])
def test_a_job_on_another_cluster_is_queried_and_cancelled_there(slurm, monkeypatch, reply):
    body = f'id=$($REAL "$@"); echo "You have 4096 hours left of 8192"; echo "{reply}"'
    fake_command(monkeypatch, "sbatch", body)
    for name in ("squeue", "scancel"):
        body = 'echo "$0 $*" >>calls; for a; do [[ $a = --clusters=* ]] || b+=("$a"); done'
        fake_command(monkeypatch, name, body + '; exec $REAL "${b[@]}"')
    job_id = slurm.start(queue="closed").job_id
    assert job_id.isdigit()
    python("import mpicluster; mpicluster.MPICluster.load().close()")
    calls = Path("calls").read_text().splitlines()
    assert not [call for call in calls if "--clusters=blue" not in call]
    assert any("scancel" in call for call in calls)
    assert not slurm.has_job(job_id)


def test_a_job_that_was_accepted_despite_a_timeout_is_adopted(slurm, folder, monkeypatch):
    fake_command(monkeypatch, "sbatch", f'$REAL "$@" >/dev/null; {TIMED_OUT}')
    cluster = slurm.start(queue="closed", name=folder.name)
    assert jobs_named(folder.name) == [cluster.job_id]


def test_a_timeout_with_no_job_says_that_it_is_safe_to_submit_again(slurm, monkeypatch):
    fake_command(monkeypatch, "sbatch", TIMED_OUT)
    with pytest.raises(ClusterError, match=r"(?s)Socket timed out.*safe to submit again"):
        slurm.start()
    assert MPICluster.list() == []


def test_a_failed_query_means_unknown_and_tears_nothing_down(slurm, monkeypatch):
    squeue = fake_command(monkeypatch, "squeue", TIMED_OUT)
    queued, running = slurm.start(queue="closed"), slurm.start(max_retries=1)
    until(lambda: queued.info().state == "unknown")
    assert queued.status == "Q"
    assert "Socket timed out" in repr(queued)
    assert Client(running).submit(abs, -1).result() == 1
    assert len(running.attempts) == 1
    squeue.unlink()
    assert slurm.has_job(queued.job_id)
    assert [cluster.status for cluster in (queued, running)] == ["Q", "R"]


@pytest.mark.parametrize("state", ["COMPLETING", "CONFIGURING", "DAYDREAMING"])
def test_status_and_both_reprs_answer_in_any_state(slurm, monkeypatch, state):
    cluster = slurm.start(queue="closed")
    with monkeypatch.context() as patch:
        rewrite_squeue(patch, f"s/PENDING/{state}/")
        until(lambda: state in cluster.info().reason)
        assert cluster.status == "Q"
        assert state in repr(cluster)
        assert state in cluster._repr_html_()


@pytest.mark.parametrize(
    ("state", "rows", "cause"),
    [
        ("NODE_FAIL", "", "node failure"),
        ("PREEMPTED", "", "preempted"),
        ("OUT_OF_MEMORY", "", "out of memory"),
        ("FAILED", "$id|FAILED|||$where\n$id.0|OUT_OF_MEMORY|||", "out of memory"),
    ],
)
def test_the_cause_does_not_depend_on_the_exit_code(slurm, monkeypatch, state, rows, cause):
    rewrite_squeue(monkeypatch, f"s/COMPLETED/{state}/")
    found = 'id=${3#*=} where=$(echo "$PWD"/w/*/job0-*)'
    fake_command(monkeypatch, "sacct", f'{found}; echo "{rows}"')
    assert ended(slurm.start(workdir="w", job_extra="exit 0")).cause == cause


def test_another_job_with_the_same_id_is_never_cancelled(slurm, folder):
    python(slurm.call(queue="closed", workdir="w"))
    stranger = slurm.sbatch("true", "--partition=closed")
    slurm.own(stranger)
    (note,) = Path("w").glob("*/job0-*/id")
    slurm.cancel(note.read_text())
    note.write_text(stranger)  # as if ours had been purged, and its id given out again
    assert "Nothing matched" in cli("stop", "--all").stdout
    assert slurm.has_job(stranger)


def test_one_job_that_cannot_be_cancelled_does_not_spare_the_rest(slurm, monkeypatch):
    stuck, other = (slurm.start(queue="closed").job_id for _ in range(2))
    body = f'[[ "$*" != *{stuck}* ]] || {{ echo "Access denied" >&2; exit 1; }}; exec $REAL "$@"'
    scancel = fake_command(monkeypatch, "scancel", body)
    done = cli("stop", "--all", status=1)
    scancel.unlink()
    assert f"job {stuck} could not be cancelled: Access denied" in done.stderr
    assert f"job {other}" in done.stdout
    assert (slurm.has_job(stuck), slurm.has_job(other)) == (True, False)


def test_list_makes_one_query_for_all_clusters(slurm, monkeypatch):
    for _ in range(4):
        slurm.start(queue="closed")
    fake_command(monkeypatch, "squeue", f'[ $PPID = {os.getpid()} ] || echo >>calls; $REAL "$@"')
    assert len(json.loads(cli("list", "--json").stdout)) == 4
    assert Path("calls").read_text() == "\n"


def test_queries_back_off_while_nothing_changes(slurm, monkeypatch):
    fake_command(monkeypatch, "squeue", 'echo >>calls; exec $REAL "$@"')
    now = 0.0
    monkeypatch.setattr(poller, "time", SimpleNamespace(monotonic=lambda: now))
    clusters = [slurm.start(queue="closed", grace=None) for _ in range(2)]
    while (now := now + 1) < 600:
        assert [cluster.status for cluster in clusters] == ["Q", "Q"]
    monkeypatch.setattr(poller, "time", time)
    assert 10 < len(Path("calls").read_text()) <= 30


def test_no_command_runs_on_the_clients_io_thread(slurm, monkeypatch):
    cluster = slurm.start()
    client = Client(cluster)

    async def read():
        return cluster.status, cluster.scheduler_address, repr(cluster), cluster.info().status

    monkeypatch.setattr(poller, "HEALTHY_INTERVAL", 0)
    threads, query = set(), poller.Poller._query
    ident = threading.get_ident

    async def io_thread():
        return ident()

    monkeypatch.setattr(poller.Poller, "_query", lambda *a: threads.add(ident()) or query(*a))
    assert client.sync(read)[0] == cluster.info().status == "R"
    assert threads
    assert client.sync(io_thread) not in threads


def submit_with_fault(slurm, name, step, fault):
    """In a child, where the `step`-th change to a file fails. False if there were fewer."""
    if (pid := os.fork()) == 0:
        steps = iter(range(1000))

        def failing(function):
            return lambda *a, **k: fault() if next(steps) >= step else function(*a, **k)

        files._create, os.mkdir = failing(files._create), failing(os.mkdir)
        os.replace, os.link = failing(os.replace), failing(os.link)
        try:
            slurm.start(queue="closed", name=name, grace=None)
        except ClusterError as error:
            os._exit(1 if "No space left" in str(error) else 2)
        except BaseException:
            os._exit(2)
        os._exit(int(next(steps) > step))
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, 1)
    return bool(status)


def full_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("fault", [lambda: os._exit(1), full_disk], ids=["crash", "full disk"])
def test_a_fault_at_any_step_leaves_no_job_or_one_that_stop_ends(slurm, folder, fault):
    slurm.start(submit=False)  # so that each child need not import everything
    step = left_a_job = 0
    while submit_with_fault(slurm, folder.name, step, fault):
        step += 1
        if jobs := jobs_named(folder.name):
            left_a_job += 1
            assert jobs == [cluster.job_id for cluster in MPICluster.list()]
        mpicluster.stop(all=True)
        assert jobs_named(folder.name) == []
    assert step > 10
    assert left_a_job > 0
