"""Looking changes nothing; `load`, `stop`, `clean` and a wait act on what is seen."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from mpicluster import ClusterFailed, MPICluster
from mpicluster.base.states import JobState
from mpicluster.cli import main
from mpicluster.jobs import scripts, submission


def cli(*words):
    done = CliRunner().invoke(main, words, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def stored():
    return {path: path.read_bytes() for path in Path("home").rglob("*") if path.is_file()}


def can_never_start(system, cluster):
    system.show("1", JobState.QUEUED, reason="DependencyNeverSatisfied", never_starts=True)
    return "1"


def outlives_its_head(system, cluster):
    record = cluster._record
    job = scripts.job_for(record.request, record.request.pools["default"], 0, 1)
    submission.store(group := submission.plan(record, 1, "default", 0, job, "slurm"))
    system.start("1")
    system.end("1", "crash", status=137)
    return submission.submit(group)


def vanishes(system, cluster):
    system.start("1")
    system.end("1", None)


@pytest.mark.parametrize("befalls", [can_never_start, outlives_its_head, vanishes])
def test_looking_cancels_no_job_and_writes_no_file(in_memory, befalls):
    cluster = in_memory.cluster()
    befalls(in_memory, cluster)
    before = stored()
    looks = ["list", "list --all", "status", "logs", "stop --all --dry-run", "clean --dry-run"]
    for command in looks:
        in_memory.clock.sleep(600)
        cli(*command.split())
    assert cluster.info() and repr(cluster) and cluster._repr_html_()
    assert (stored(), in_memory.cancelled) == (before, [])


@pytest.mark.parametrize("befalls", [can_never_start, outlives_its_head])
@pytest.mark.parametrize(
    "act", [MPICluster.load, lambda: cli("clean"), lambda: cli("stop", "--all")]
)
def test_a_job_with_no_purpose_is_listed_with_the_remedy_until_one_acts(in_memory, befalls, act):
    cluster = in_memory.cluster()
    job_id = befalls(in_memory, cluster)
    in_memory.clock.sleep(60)
    shown = cli("list")
    assert f"job {job_id} " in shown
    assert f"end it with `mpicluster stop {cluster.workdir}`" in shown
    act()
    assert set(in_memory.cancelled) == {job_id}


def test_a_wait_cancels_a_job_that_can_never_start(in_memory):
    cluster = in_memory.cluster()
    can_never_start(in_memory, cluster)
    with pytest.raises(ClusterFailed, match=r"can never start \(DependencyNeverSatisfied\)"):
        cluster.wait()
    assert in_memory.cancelled == ["1"]


def test_a_job_that_one_listing_lacked_is_followed_again(in_memory):
    cluster = in_memory.cluster()
    listed = in_memory.listed.pop("1")
    in_memory.clock.sleep(60)
    assert cluster.info().state != "queued"
    in_memory.listed["1"] = listed
    in_memory.clock.sleep(60)
    assert cluster.info().state == "queued"


def test_a_silent_controller_leaves_the_state_unknown(in_memory):
    cluster = in_memory.cluster()
    in_memory.is_down = True
    in_memory.clock.sleep(3600)
    assert (cluster.info().state, cluster.status) == ("unknown", "Q")
    assert "the controller is down" in cluster.info().reason


def test_an_hour_in_the_queue_takes_few_queries(in_memory):
    cluster = in_memory.cluster()
    for _ in range(720):
        in_memory.clock.sleep(5)
        assert cluster.status == "Q"
    assert in_memory.queries < 100


def test_one_listing_that_lacks_a_queued_job_settles_nothing(in_memory):
    cluster = in_memory.cluster()
    for _ in range(2):
        listed = in_memory.listed.pop("1")
        in_memory.clock.sleep(60)
        assert "Nothing to clean" in cli("clean")
        in_memory.listed["1"] = listed
        in_memory.clock.sleep(60)
        assert MPICluster.load().status == cluster.status == "Q"


def test_only_the_host_that_submitted_a_job_judges_its_absence(in_memory, monkeypatch):
    in_memory.cluster()
    del in_memory.listed["1"]
    with monkeypatch.context() as patch:
        patch.setattr(os, "uname", lambda: SimpleNamespace(nodename="other machine"))
        for _ in range(3):
            in_memory.clock.sleep(600)
            assert "Nothing to clean" in cli("clean")
        assert "slurm here does not know it" in cli("list")
    assert "Removed" in cli("clean")


def test_a_long_wait_seldom_touches_the_files(in_memory, monkeypatch):
    cluster, stamps = in_memory.cluster(), []
    monkeypatch.setattr(cluster._record, "head_stamp", lambda: stamps.append(1))
    with pytest.raises(TimeoutError):
        cluster.wait(timeout=1800)
    assert len(stamps) < 2000


def test_detach_with_reuse_in_the_spec_is_refused(in_memory):
    Path("spec.yaml").write_text("name: a\nreuse: true\nsystem: slurm\n")
    done = CliRunner().invoke(main, ["run", "--detach", "spec.yaml", "tasks.py"])
    assert done.exit_code and "cannot go with --detach" in done.output
    assert not in_memory.jobs
