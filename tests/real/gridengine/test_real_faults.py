"""Ends, errors and dependencies on a real Grid Engine."""

import os
from pathlib import Path

import pytest
from distributed import Client
from support import ended, fake_command, until
from systems import output

from mpicluster import ClusterFailed, MPICluster, SubmissionRefused, batch
from mpicluster.jobs import submission

pytestmark = pytest.mark.parametrize("system", ["gridengine"], indirect=True)
SYSTEM = batch.get("gridengine")
#: For a job whose Python need not start.
IDLE = "touch idle; sleep 600 & wait"
HELD = {"gridengine_extra": "-h"}


@pytest.fixture
def no_accounting(monkeypatch):
    fake_command(monkeypatch, "qacct", "echo 'no jobs running since startup' >&2; exit 1")
    monkeypatch.setattr(SYSTEM, "settle_time", 1)


def test_walltime_and_qdel_are_told_apart_without_accounting(gridengine, no_accounting):
    late = gridengine.start(walltime="8s", job_extra="sleep 600 & wait")
    deleted = gridengine.start(job_extra=IDLE)
    until(Path("idle").exists)
    gridengine.cancel(deleted.job_id)
    assert ended(deleted).cause == "cancelled"
    assert ended(late).cause == "walltime"


def test_accounting_tells_them_apart_where_no_warning_is_allowed(gridengine):
    unwarned = {"skip_directives": "-notify", "nworkers": 2}
    late = gridengine.start(walltime="8s", job_extra="sleep 600 & wait", **unwarned)
    deleted = gridengine.start(job_extra=IDLE, **unwarned)
    until(Path("idle").exists)
    gridengine.cancel(deleted.job_id)
    assert ended(deleted).cause == "cancelled"
    assert ended(late).cause == "walltime"


def test_a_job_that_is_killed_over_h_vmem_ran_out_of_memory(gridengine):
    hog = "perl -e '$x = q(x) x $ARGV[0]; sleep 600' 60000000 &"
    cluster = gridengine.start(
        gridengine_extra="-l h_vmem=300M", job_extra=f"for n in 1 2 3 4 5 6; do {hog} done; wait"
    )
    assert ended(cluster).cause == "out of memory"


def test_a_workdir_that_the_nodes_cannot_see_is_the_cause_and_no_job_stays_in_eqw(
    gridengine, hidden_folder
):
    cluster = gridengine.start(workdir=hidden_folder)
    job_id = cluster.job_id
    with pytest.raises(ClusterFailed, match=r"(?s)Eqw: its workdir is not visible.*t chdir"):
        cluster.wait()
    until(lambda: not gridengine.has_job(job_id))
    assert ended(cluster).status == "F"


@pytest.mark.parametrize("status", [99, 100])
def test_a_special_exit_status_neither_reruns_the_job_nor_keeps_it(gridengine, folder, status):
    cluster = gridengine.start(job_extra=f"echo ran >>runs; exit {status}", **HELD)
    follower = gridengine.submit_plain("true", after=cluster.job_id)
    output("qrls", cluster.job_id)
    until(lambda: not gridengine.has_job(follower))
    assert f"exit status {status}" in ended(cluster).error
    assert Path("runs").read_text() == "ran\n"


def test_after_a_job_that_is_not_ours_means_after_it_ends_well(gridengine):
    parents = {
        "good": gridengine.qsub("true", "-h", "-t", "1-2"),
        "bad": gridengine.qsub("exit 3", "-h"),
        "partly-bad": gridengine.qsub("exit $((2 - SGE_TASK_ID))", "-h", "-t", "1-2"),
    }
    children = {
        name: gridengine.start(after=gridengine.own(id), job_extra=f"touch ran-{name}; exit")
        for name, id in parents.items()
    }
    output("qrls", *parents.values())
    infos = {name: ended(cluster) for name, cluster in children.items()}
    assert [path.name for path in Path.cwd().glob("ran-*")] == ["ran-good"]
    assert infos["bad"].cause == "cancelled"
    assert f"job {parents['bad']} ended with exit status 3" in infos["bad"].error


def test_after_a_cluster_that_was_deleted_while_it_waited_does_not_run(gridengine, no_accounting):
    first = gridengine.start(**HELD)
    second = gridengine.start(after=first, job_extra="touch ran")
    gridengine.cancel(first.job_id)
    assert "a dependency did not end well" in ended(second).error
    assert not Path("ran").exists()


def test_after_is_refused_if_nothing_could_tell_how_the_job_ended(gridengine, monkeypatch):
    fake_command(monkeypatch, "qconf", '$REAL "$@" | sed s/accounting=true/accounting=false/')
    stranger = gridengine.own(gridengine.qsub("true", "-h"))
    with pytest.raises(SubmissionRefused, match="keeps no accounting"):
        gridengine.start(after=stranger)
    assert gridengine.start(after=gridengine.start(**HELD)).status == "Q"


def test_dependents_by_id_name_pattern_and_array_are_cancelled_unstarted(gridengine):
    name = f"parent{os.getpid()}"
    cluster = gridengine.start(name=name, **HELD)

    def qsub(*options):
        return gridengine.own(gridengine.qsub("touch ran", *options))

    by_name = qsub("-hold_jid", name, "-N", f"{name}-array", "-t", "1-3")
    by_task = qsub("-hold_jid_ad", by_name, "-t", "1-3")
    by_pattern = qsub("-hold_jid", f"{name}-a*")
    stranger = qsub("-h")
    by_two = qsub("-hold_jid", f"{stranger},{by_task}")
    behind_stranger = qsub("-hold_jid", stranger)

    cluster.close(dependents=True)
    assert not any(map(gridengine.has_job, [by_name, by_task, by_pattern, by_two]))
    assert all(map(gridengine.has_job, [stranger, behind_stranger]))
    assert not Path("ran").exists()


def test_a_parallel_job_submits_a_serial_one_which_keeps_to_its_own_node(gridengine):
    cluster = gridengine.start(nworkers=2)
    client = Client(cluster)
    cluster.scale(3)
    cluster.wait()
    has_hostfile = client.run(lambda: "PE_HOSTFILE" in os.environ)
    job_ids = client.run(lambda: os.environ["JOB_ID"])
    added = [worker for worker, id in job_ids.items() if id != cluster.job_id]
    assert [has_hostfile[worker] for worker in added] == [False]


def test_a_job_whose_qsub_reply_was_lost_is_adopted(gridengine, monkeypatch):
    monkeypatch.setattr(submission, "ADOPTION_PAUSES", (0,) * 5)
    lose_reply = """
        [ "$1" = -terse ] || exec $REAL "$@"
        $REAL "$@" >>submitted
        echo 'failed receiving gdi request response for mid=1 (got syncron message receive' >&2
        exit 1
    """
    fake_command(monkeypatch, "qsub", lose_reply)
    cluster = gridengine.start(**HELD)
    assert Path("submitted").read_text().split() == [cluster.job_id]
    assert gridengine.state(cluster.job_id) == "hqw"


def test_a_job_that_has_taken_over_our_id_is_left_alone(gridengine, monkeypatch, no_accounting):
    stranger = gridengine.own(gridengine.qsub("true", "-h", "-N", "dask_job"))
    fake_command(monkeypatch, "qsub", f'[ "$1" = -terse ] && echo {stranger} || exec $REAL "$@"')
    cluster = gridengine.start()
    assert ended(cluster).status == "F"
    cluster.close()
    assert gridengine.has_job(stranger)


def test_all_jobs_are_polled_together(gridengine, monkeypatch):
    ids = [gridengine.start(**HELD).job_id for _ in range(3)]
    fake_command(monkeypatch, "qstat", 'echo "$1" >>asked; exec $REAL "$@"')
    seen = SYSTEM.poll([*ids, "9999999"])
    assert {id: (s.state, s.reason) for id, s in seen.items()} == dict.fromkeys(
        ids, ("queued", "held")
    )
    assert Path("asked").read_text().split() == ["-xml", "-j"]


def test_a_filter_in_the_users_qstat_defaults_does_not_make_a_job_look_gone(
    gridengine, monkeypatch
):
    job_id = gridengine.start(**HELD).job_id
    fake_command(monkeypatch, "qstat", '[ "$1" = -j ] && exec $REAL "$@"; $REAL -xml -u nobody')
    assert SYSTEM.poll([job_id])[job_id].state == "unknown"
    assert MPICluster.load().status == "Q"
