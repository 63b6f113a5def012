"""How a run went follows from its script and its tasks, and so does what its dependents do."""

import asyncio
import textwrap
import threading
from contextlib import suppress
from operator import methodcaller
from pathlib import Path

import dask
import pytest
import tasks
from distributed import Client, as_completed, fire_and_forget, wait, worker_client
from support import cli, ended, onlooker, until

from mpicluster import ClusterFailed, InvalidRequest, MPICluster

FLAGS = "--cpus-per-task=1", "--memory=1G"
FAILING = """
    import distributed, dask, tasks
    client = distributed.Client()
    futures = client.map(lambda n: 1 / n, [0, 1, 0.0])
    healthy = client.submit(tasks.note, "healthy")
    distributed.wait([*futures, healthy])
"""


def script(code):
    Path("camp.py").write_text(textwrap.dedent(code))
    return "camp.py"


@pytest.mark.parametrize("how", [(), ("--detach",)])
def test_a_script_that_never_fetches_its_errors_fails_the_run(local, how):
    done = cli("run", *FLAGS, *how, script(FAILING), status=0 if how else 1)
    info = ended(onlooker())
    assert (info.state, info.cause, Path("healthy").exists()) == ("failed", "tasks failed", True)
    assert "2 tasks failed and no error was fetched" in (info.error if how else done.stderr)
    assert local.state(info.jobs[0].job) != "finished"


def unheard(client):
    return client.run_on_scheduler(
        lambda dask_scheduler: dask_scheduler.supervisor.unheard.report().count
    )


def test_each_way_to_fetch_an_error_counts(local):
    client = Client(local.start())

    def raising(fetch):
        def fetch_all(futures):
            with pytest.raises(ZeroDivisionError):
                fetch(futures)

        return fetch_all

    for fetch in (
        lambda futures: [future.exception() for future in futures],
        lambda futures: [raising(lambda f: f.result())(future) for future in futures],
        lambda futures: client.gather(futures, errors="skip"),
        lambda futures: list(as_completed(futures, with_results=True, raise_errors=False)),
        raising(client.gather),
        raising(lambda futures: client.submit(sum, futures).result()),
        raising(lambda futures: dask.delayed(sum)(futures).compute()),
    ):
        wait(futures := client.map(lambda n: n / 0, range(3), pure=False))
        assert unheard(client) == 3
        fetch(futures)
        until(lambda: unheard(client) == 0)


def test_a_task_that_succeeds_when_it_is_retried_has_not_failed(local):
    with local.start() as cluster:
        wait(future := Client(cluster).submit(Path("later").read_text))
        Path("later").touch()
        future.retry()
        assert future.result() == ""
    assert cluster.info().cause == "stopped"


def test_dependents_do_not_start_after_a_with_block_that_raised(system):
    with pytest.raises(KeyError), system.start() as first:
        first.wait()
        second = system.start(after=first)
        raise KeyError("oops")
    assert (first.info().cause, ended(second).cause) == ("script failed", "cancelled")


def test_an_attached_script_that_fails_fails_its_job(local):
    cli("run", *FLAGS, script("raise SystemExit(3)"), status=3)
    info = ended(onlooker())
    assert (info.state, info.cause) == ("failed", "script failed")
    assert local.state(info.jobs[0].job) != "finished"


def test_after_takes_a_name_and_refuses_an_unknown_one(local):
    first = local.start(name="prepare")
    with pytest.raises(InvalidRequest, match="did you mean prepare"):
        local.start(after="prepar")
    second = local.start(after="prepare")
    first.wait()
    assert second.info().state == "queued"
    first.close()
    second.wait()


@pytest.fixture
def cancelled(local):
    """A cluster whose job is cancelled while `result()` waits; and its client."""
    cluster = local.start()
    client = Client(cluster)
    future = client.submit(tasks.wait_for, "never", "started")
    until(Path("started").exists)
    threading.Timer(0.2, local.cancel, [cluster.job_id]).start()
    with pytest.raises(ClusterFailed, match="was cancelled"):
        future.result()
    until(lambda: client.status == "closed")
    return cluster, client, future


def where():
    return dask.delayed(tasks.host)().compute()


@pytest.mark.parametrize("way_out", ["client", "cluster", "another client"])
def test_nothing_is_computed_on_this_host_until_the_user_has_moved_on(cancelled, way_out):
    cluster, client, future = cancelled
    for use in (
        where,
        lambda: wait(future),
        lambda: client.submit(abs, 1),
        dask.delayed(1).persist,
    ):
        with pytest.raises(ClusterFailed, match="was cancelled"):
            use()
    if way_out == "another client":
        Client(host="127.0.0.1", n_workers=0, dashboard_address=None).close()
    else:
        {"client": client, "cluster": cluster}[way_out].close()
    assert where() == tasks.host()


def test_dask_computes_here_again_in_whatever_order_the_clients_were_closed(local):
    with local.start() as cluster:
        first, second = Client(cluster), Client(cluster)
        first.close()
    assert second.status == "closed"
    assert where() == tasks.host()


def test_an_asynchronous_client_is_told_the_cause_too(local):
    async def run():
        async with Client(await local.start(), asynchronous=True) as client:
            future = client.submit(tasks.wait_for, "never")
            await asyncio.to_thread(cli, "stop", "--all")
            with pytest.raises(ClusterFailed, match="was stopped by `mpicluster stop`"):
                await future

    asyncio.run(run())


def test_a_first_job_that_cannot_shrink_says_so(local):
    cluster = local.start(nworkers=2)
    cluster.wait()
    cluster.scale(1)
    (notice,) = until(lambda: cluster.info().notices)
    assert "keeps its 2 nodes, though you asked for 1" in notice and "close the cluster" in notice
    status = until(lambda: "it holds the head" in (out := cli("status").stdout) and out)
    assert "2 of 2 workers joined" in status
    assert "it holds the head" in MPICluster.load()._repr_html_()


@pytest.mark.parametrize(
    ("code", "how", "cause"),
    [
        ("try: client.submit(int, 'x').result()\nfinally: client.shutdown()", (), "script failed"),
        ("wait(client.submit(int, 'x')); client.shutdown()", ("--detach",), "tasks failed"),
        ("fire_and_forget(client.submit(tasks.wait_for, 'never'))", (), "tasks failed"),
        ("f = client.submit(int, 'x'); f.exception(); f.retry(); wait(f)", (), "tasks failed"),
    ],
    ids=["shutdown in finally", "shutdown", "left unfinished", "failed again"],
)
def test_no_way_to_end_a_script_hides_that_its_work_was_not_done(local, code, how, cause):
    start = "import tasks\nfrom distributed import *\nclient = Client()\n"
    cli("run", *FLAGS, *how, script(start + code), status=0 if how else 1)
    info = ended(onlooker())
    assert (info.cause, local.state(info.jobs[0].job) == "finished") == (cause, False)


def test_an_attached_run_fails_if_its_job_is_taken_away_whatever_its_script_does(local):
    code = """
        import distributed, mpicluster, os, signal, tasks
        client = distributed.Client()
        future = client.submit(tasks.wait_for, "never")
        os.kill(client.run_on_scheduler(os.getpid), signal.SIGKILL)
        for look in (future.exception, lambda: list(distributed.as_completed([future]))):
            try:
                look()
            except mpicluster.ClusterFailed:
                print("it has ended")
    """
    assert cli("run", *FLAGS, script(code), status=1).stdout == "it has ended\n" * 2
    assert onlooker().info().state == "failed"


@pytest.mark.parametrize("how", [(), ("--detach",)])
@pytest.mark.parametrize(
    "end", ["stop_workflow()", "MPICluster.current().close_when_done()", "client.shutdown()"]
)
def test_a_script_that_fails_after_it_has_ended_its_cluster_fails_the_run(local, end, how):
    code = f"""
        import distributed, time
        from mpicluster import MPICluster, stop_workflow
        client = distributed.Client()
        {end}
        while client.status != "closed":
            time.sleep(0.1)
        raise SystemExit(3)
    """
    cli("run", *how, *FLAGS, script(code), status=0 if how else 3)
    info = ended(onlooker())
    assert (info.state, info.cause) == ("failed", "script failed")
    assert not how or local.state(info.jobs[0].job) != "finished"
    with pytest.raises(InvalidRequest, match="exited with 3"):
        local.start(after="camp")


def test_a_detached_script_that_the_idle_timeout_cuts_short_has_failed(local):
    code = "import tasks; tasks.wait_for('never')"
    cli("run", "--detach", "--idle-timeout=3s", *FLAGS, script(code))
    info = ended(onlooker())
    assert (info.cause, local.state(info.jobs[0].job) == "finished") == ("script failed", False)


@pytest.mark.parametrize(("argument", "status"), [("1", 0), ("x", 1)])
def test_the_exit_status_covers_the_tasks_that_were_handed_over(local, argument, status):
    code = f"""
        import distributed, mpicluster, tasks
        client = distributed.Client()
        go = client.submit(tasks.wait_for, "go")
        future = client.submit(lambda _: int({argument!r}), go)
        mpicluster.MPICluster.current().close_when_done()
        open("go", "w")
    """
    done = cli("run", *FLAGS, script(code), status=status)
    assert ("1 task failed" in done.stderr) == bool(status)


@pytest.mark.parametrize(
    ("deal_with", "cause"),
    [
        (lambda calls, results: None, "tasks failed"),
        (lambda calls, results: [call.exception() for call in calls], "tasks failed"),
        (lambda calls, results: [*map(methodcaller("exception"), calls), *results], "stopped"),
    ],
    ids=["none", "some", "all"],
)
def test_an_executors_errors_count_until_they_are_fetched(local, deal_with, cause):
    with local.start() as cluster:
        with cluster.executor() as executor:
            calls = [executor.submit(int, word) for word in "xy1"]
            results = executor.map(int, "xy1")
        with suppress(ValueError):
            deal_with(calls, results)
    assert cluster.info().cause == cause


@pytest.mark.parametrize(
    ("last_line", "status"),
    [
        ("with executor: executor.submit(int, 'x')", 1),
        ("with executor: executor.submit(int, 'x').add_done_callback(lambda f: f.exception())", 0),
        ("executor.submit(int, 'x').exception()", 0),
    ],
)
def test_an_executors_error_is_judged_though_the_script_ends_at_once(local, last_line, status):
    code = f"""
        import mpicluster
        executor = mpicluster.MPICluster.current().executor()
        {last_line}
    """
    cli("run", *FLAGS, script(code), status=status)


@pytest.mark.parametrize(
    ("use", "status"),
    [
        ("executor.submit(int, 'x')", 1),
        ("executor.submit(int, 'x').exception(); executor.submit(int, 'y')", 1),
        ("executor.submit(int, 'x').add_done_callback(lambda f: f.exception())", 0),
        ("with contextlib.suppress(ValueError): executor.submit(int, 'x').result()", 0),
    ],
)
def test_an_error_in_dasks_own_executor_counts_until_it_is_read(local, use, status):
    code = f"""
        import contextlib, distributed
        with distributed.Client().get_executor() as executor:
            {use}
    """
    said = cli("run", *FLAGS, script(code), status=status).stderr
    assert ("1 task failed and no error was fetched" in said) == bool(status)


def test_a_drain_lets_a_running_task_have_its_subtasks_and_starts_no_other(local):
    def parent():
        tasks.wait_for("go", "started")
        with worker_client() as own:
            Path("sum").write_text(str(sum(own.gather(own.map(abs, range(-20, 0))))))

    cluster = local.start()
    client = Client(cluster)
    futures = [client.submit(parent)]
    until(Path("started").exists)
    futures += client.map(tasks.note, ["other"] * 9, pure=False)
    draining = threading.Thread(target=cluster.close, kwargs={"drain": True})
    draining.start()
    until(lambda: client.run_on_scheduler(lambda dask_scheduler: not dask_scheduler.running))
    Path("go").touch()
    draining.join()
    assert (Path("sum").read_text(), Path("other").exists()) == ("210", False)


def test_a_with_block_that_cuts_handed_over_tasks_short_has_not_succeeded(local):
    with local.start() as cluster:
        fire_and_forget(Client(cluster).submit(tasks.wait_for, "never", "started"))
        until(Path("started").exists)
    assert cluster.info().cause == "tasks failed"
