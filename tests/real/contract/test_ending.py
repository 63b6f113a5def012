"""Ending when it should: the same on every batch system."""

from pathlib import Path

import tasks
from distributed import Client
from support import driver, ended, onlooker, until


def test_after_waits_for_a_cluster_that_ends_well(system):
    first = system.start()
    second = system.start(after=first)
    first.wait()
    assert second.status == "Q"
    assert second.info().time_used is None
    first.close()
    second.wait()
    assert second.status == "R"


def test_after_does_not_run_behind_a_cluster_that_fails(system):
    first = system.start(job_extra="until [ -e fail ]; do sleep 0.1; done; exit 3")
    second = system.start(after=first, job_extra="touch ran")
    Path("fail").touch()
    assert ended(second).status == "F"
    assert not Path("ran").exists()


def test_dependents_are_cancelled_and_never_start(system, folder):
    cluster = system.start()
    child = system.submit_plain(f"touch {folder}/child", after=cluster.job_id)
    grandchild = system.submit_plain(f"touch {folder}/grandchild", after=child)
    stranger = system.submit_plain("sleep 600")
    cluster.wait()
    cluster.close(dependents=True)
    until(lambda: not system.has_job(child) and not system.has_job(grandchild))
    assert not Path("child").exists()
    assert not Path("grandchild").exists()
    assert system.has_job(stranger)


def test_a_task_stops_the_workflow_and_its_result_arrives(system, folder):
    cluster = system.start()
    job_id = cluster.job_id
    system.submit_plain(f"touch {folder}/follow-up", after=job_id)
    client = Client(cluster)
    assert client.submit(tasks.stop_and_return, 42, "calls").result() == 42
    info = ended(cluster)
    assert (info.status, info.cause) == (None, "stopped")
    assert "stop_and_return" in info.reason
    assert Path("calls").read_text() == "ran\n"
    until(Path("follow-up").exists)


def test_a_killed_driver_leaves_no_job_after_grace(system):
    with driver(f"cluster = {system.call(grace='3s')}; cluster.wait()"):
        job_id = onlooker().job_id
    assert "grace" in ended(onlooker()).reason
    until(lambda: not system.has_job(job_id))


def test_close_when_done_ends_after_the_last_task(system):
    cluster = system.start()
    client = Client(cluster)
    gate = client.submit(tasks.wait_for, "go")
    last = client.submit(tasks.note, "result", gate)
    cluster.close_when_done()
    del gate, last
    client.close()
    assert cluster.status == "R"
    Path("go").touch()
    info = ended(cluster)
    assert (info.status, info.cause) == (None, "finished")
    assert Path("result").read_text() == "go\n"
