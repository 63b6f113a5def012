"""Ending when it should: the same on every batch system."""

import shutil
from pathlib import Path

import pytest
import tasks
import yaml
from distributed import Client
from support import cli, driver, ended, onlooker, python, until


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


def test_a_stop_gives_a_program_time_to_save_its_state(system):
    cluster = system.start()
    future = Client(cluster).submit(tasks.run_trapping, "model", 1, children=30)
    until(Path("model").exists)
    cluster.close()
    assert Path("model").read_text().split() == ["started", "saved"]
    assert future.status != "finished"


def test_a_cluster_whose_workdir_was_deleted_can_be_stopped(system):
    code = (
        f"cluster = {system.call(workdir='w', name='mine')}; cluster.wait(); print(cluster.job_id)"
    )
    job_id = python(code).stdout.split()[-1]
    until(lambda: shutil.rmtree("w", ignore_errors=True) or not Path("w").exists())
    assert f"job {job_id}" in cli("stop", "mine").stdout
    until(lambda: not system.has_job(job_id))


@pytest.mark.parametrize(("status", "cause"), [(0, "finished"), (1, "script failed")])
def test_a_script_that_has_ended_is_not_run_again(system, status, cause):
    Path("spec.yaml").write_text(yaml.safe_dump({"system": system.name, **system.keywords}))
    Path("camp.py").write_text(f"import tasks; tasks.note('runs'); raise SystemExit({status})")
    cli("run", "--detach", "--resubmit=2", "spec.yaml", "camp.py")
    info = ended(onlooker())
    assert (info.cause, len(info.jobs)) == (cause, 3)
    until(lambda: not any(system.has_job(job.job) for job in info.jobs))
    assert Path("runs").read_text() == "ran\n"
