"""Ending from inside a workflow, and with nobody there to ask."""

import gc
import signal
import subprocess
import time
from pathlib import Path

import pytest
import tasks
from distributed import Client, fire_and_forget
from support import cli, driver, ended, onlooker, until
from systems import output

from mpicluster import MPICluster

SMALL = ["--system", "slurm", "--cpus-per-task", 1, "--memory", "1G"]


def outlive(cluster, seconds):
    """Asserts that it still runs when its head's own clock has gone on so far."""
    target = time.time() + seconds
    until(lambda: cluster.status != "R" or cluster._record.head().time > target)
    assert cluster.status == "R"


def test_stop_workflow_cancels_dependents_and_starts_no_more_tasks(slurm, folder):
    cluster = slurm.start(max_retries=2)
    head = cluster.job_id
    chained = slurm.submit_plain(f"touch {folder}/chained", after=head)
    client = Client(cluster)
    gate = client.submit(tasks.wait_for, "go")
    last = client.submit(tasks.stop_and_return, gate, "calls", dependents=True, priority=1)
    later = [client.submit(tasks.note, "later", gate, pure=False) for _ in range(3)]
    later.append(client.submit(tasks.note, "later", last))
    Path("go").touch()
    assert last.result() == "go"

    info = ended(cluster)
    assert [slurm.state(job.job) for job in info.jobs] == ["COMPLETED", "COMPLETED"]
    assert Path("calls").read_text() == "ran\n"
    assert slurm.state(chained) == "CANCELLED"
    assert not Path("chained").exists()
    assert not Path("later").exists()


def test_a_shell_step_stops_the_workflow(slurm, folder):
    cluster = slurm.start()
    job_id = cluster.job_id
    chained = slurm.submit_plain(f"touch {folder}/chained", after=job_id)
    step = "mpicluster stop --here --dependents && echo after"
    printed = Client(cluster).submit(subprocess.check_output, step, shell=True, text=True).result()
    assert printed.endswith("after\n")
    assert "mpicluster stop" in ended(cluster).reason
    assert (slurm.state(job_id), slurm.state(chained)) == ("COMPLETED", "CANCELLED")


def test_within_grace_load_finds_published_data_and_a_handle_holds_the_cluster(slurm):
    with driver(f"""
        import distributed
        client = distributed.Client({slurm.call(grace="8s", head="job")})
        client.publish_dataset(answer=client.submit(abs, -42))
        """):
        pass
    watched = onlooker()
    until(lambda: "grace" in watched.info().ends_because)
    cluster = MPICluster.load()
    outlive(cluster, 10)
    with Client(cluster) as client:
        assert client.get_dataset("answer").result() == 42
    del cluster, client
    gc.collect()
    info = ended(watched)
    assert "no driver and no work" in info.reason
    assert [slurm.state(job.job) for job in info.jobs] == ["COMPLETED", "COMPLETED"]


def test_a_frozen_driver_does_not_hold_the_cluster(slurm):
    with driver(f"import distributed; c = distributed.Client({slurm.call(grace='2s')})") as frozen:
        frozen.send_signal(signal.SIGSTOP)
        assert "grace" in ended(onlooker()).reason


def test_a_bare_client_and_then_unfinished_work_hold_the_cluster(slurm):
    cli("start", *SMALL, "--grace", "6s", "--queue", "closed")
    cluster = onlooker()
    # Longer in the queue than its grace, with no driver: it still gets all of it.
    until(lambda: time.time() - cluster.submit_time.timestamp() > 7)
    output("scontrol", "update", f"JobId={cluster.job_id}", "Partition=compute")
    with Client(cluster) as client:
        outlive(cluster, 7)
        fire_and_forget(client.submit(tasks.wait_for, "go", "started"))
        until(Path("started").exists)
    outlive(cluster, 7)
    Path("go").touch()
    assert "grace" in ended(cluster).reason


def test_a_killed_driver_leaves_no_queued_group_behind(slurm):
    head = {"head_options": {"queue": "compute"}, "queue": "closed", "grace": "3s"}
    with driver(f"cluster = {slurm.call(**head)}"):
        until(lambda: onlooker().attempts and onlooker().attempts[0].job)
        jobs = [job.job for job in onlooker().info().jobs]
    until(lambda: not any(map(slurm.has_job, jobs)))  # with no help from `list` or `load`


def test_close_when_done_waits_for_task_retries_and_names_what_failed_for_good(slurm):
    with driver(f"""
        import distributed, tasks
        cluster = {slurm.call()}
        client = distributed.Client(cluster)
        def flaky(gate):
            tasks.note("tries")
            assert len(open("tries").readlines()) == 3
        gate = client.submit(tasks.wait_for, "go")
        futures = [client.submit(flaky, gate, retries=2), client.submit(int, gate, key="hopeless")]
        cluster.close_when_done()
        """):
        pass
    Path("go").touch()
    info = ended(onlooker())
    assert Path("tries").read_text().count("ran") == 3
    assert (info.status, info.cause, info.failed_tasks) == ("F", "tasks failed", ("hopeless",))
    assert "ValueError: invalid literal for int()" in info.error
    assert slurm.state(info.job_id) == "FAILED"


def test_a_task_that_fails_at_once_is_not_lost_by_close_when_done(local):
    cluster = local.start()
    doomed = Client(cluster).submit(int, "x")
    cluster.close_when_done()
    assert ended(cluster).failed_tasks == (doomed.key,)


def test_idle_timeout_ends_a_cluster_whose_driver_is_still_there(slurm):
    cluster = slurm.start(idle_timeout="4s")
    with Client(cluster):
        until(lambda: "idle_timeout" in (cluster.info().ends_because or ""))
        assert cluster.info().ends_in <= 4
        assert "no task for 0:04 (idle_timeout)" in ended(cluster).reason


@pytest.mark.parametrize(("status", "state"), [(0, "COMPLETED"), (5, "FAILED")])
def test_a_detached_script_runs_in_the_job_which_ends_with_its_status(slurm, status, state):
    Path("my.yaml").write_text("system: slurm\ncpus_per_task: 1\nmemory: 1G")
    Path("main.py").write_text(
        "import distributed, sys, tasks\n"
        "print(tasks.host(), 'got', distributed.Client().submit(abs, -4).result())\n"
        f"sys.exit({status})"
    )
    assert "Submitted" in cli("run", "my.yaml", "main.py", "--detach").stdout
    cluster = onlooker()
    job_id = ended(cluster).jobs[0].job
    assert any(f"node{number} got 4" in cluster.logs() for number in (1, 2, 3))
    assert slurm.state(job_id) == state
    assert f"ExitCode={status}:0" in output("scontrol", "show", "job", job_id)
