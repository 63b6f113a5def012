"""Campaigns of external programs, over several walltimes."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tasks
from distributed import Client, wait
from support import cli, ended, fake_command, onlooker, until
from systems import output

SMALL = "--system slurm --cpus-per-task 1 --memory 1G".split()  # noqa: SIM905


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def detach(code, *flags):
    Path("camp.py").write_text(textwrap.dedent(code))
    cli("run", "--detach", *flags, "camp.py")
    return onlooker()


@pytest.mark.long
@pytest.mark.timeout(600)
def test_over_three_walltimes_every_healthy_member_finishes_exactly_once(slurm):
    code = """
        import subprocess, distributed, mpicluster, tasks

        @mpicluster.checkpoint(folder="stored")
        def member(name):
            if name == "hangs":
                tasks.run_trapping("hung")
            if name == "greedy":
                tasks.fill_memory(1100)
            step = "exit 3" if name == "fails" else f"sleep 6; echo {name} >>finished"
            subprocess.run(step, shell=True, check=True)

        names = ["hangs", *map(str, range(5)), "fails", *map(str, range(5, 10)), "greedy"]
        with distributed.Client() as client:
            keys = [f"member-{name}-0" for name in names]
            distributed.wait([client.submit(member, n, key=k) for n, k in zip(names, keys)])
        """
    flags = "--system slurm --cpus-per-task 2 --processes 2 --memory 1100M,4G --max-retries 2"
    cluster = detach(code, *flags.split(), "--walltime=1m", "--head-options=walltime=20m")
    info = ended(cluster, 500)
    assert sorted(lines("finished")) == sorted(["greedy", *map(str, range(10))])
    assert len(info.attempts) >= 3
    assert (info.tasks.done, info.tasks.failed, info.tasks.waiting) == (11, 2, 0)
    errors = dict(info.tasks.errors)
    assert "returned non-zero exit status 3" in errors["member-fails-0"]
    assert "failed (walltime) after" in errors["member-hangs-0"]
    assert lines("hung").count("saved") >= 3 and "taken for a result" not in lines("hung")
    assert info.reason.endswith("to its end, but 2 tasks failed and no error was fetched")
    for shown in (cli("status").stdout, cluster._repr_html_()):
        assert "11 done, 2 failed" in shown and "): CalledProcessError" in shown
    assert "[########xx] 11/13, 2 failed" in cli("list", "--all").stdout


@pytest.mark.long
@pytest.mark.timeout(500)
def test_a_script_starts_again_after_its_walltime_where_no_job_may_submit(slurm, monkeypatch):
    fake_command(monkeypatch, "sbatch", '[ "$HOSTNAME" = login ] && exec $REAL "$@"')
    code = """
        import os, distributed, mpicluster, tasks
        is_first = not os.path.exists("runs")
        tasks.note("runs", __file__)
        stored = mpicluster.checkpoint(tasks.note, "stored")
        with distributed.Client() as client:
            client.submit(stored, "members").result()
            if is_first:
                client.submit(tasks.run_trapping, "model", 2).result()
        """
    cluster = detach(code, *SMALL, "--walltime=1m", "--resubmit=3")
    Path("camp.py").write_text("raise SystemExit('edited after its submission')")
    seen = []
    until(lambda: seen.append(cluster.status) or seen[-1] not in ("Q", "R"), 400)
    info = ended(cluster)
    assert (info.cause, lines("runs")) == ("finished", [str(Path("camp.py").absolute())] * 2)
    assert (lines("members"), lines("model")) == (["ran"], ["started", "saved"])
    assert [job.cause for job in info.jobs] == ["finished", "walltime", "stopped", "stopped"]
    assert sum(bool(job.log.exists()) for job in info.jobs) == 2
    status = cli("status").stdout
    assert "runs the script again (1 of at most 3 times). Task run_trapping" in status
    assert "the next job then runs the script again" in status and "Save your" not in status
    assert len(json.loads(cli("list", "--all", "--json").stdout)) == 1


@pytest.mark.long
def test_a_drain_that_the_walltime_overtakes_is_no_success(slurm):
    code = """
        import distributed, tasks
        distributed.Client().submit(tasks.wait_for, "never", "started").result()
        """
    cluster = detach(code, *SMALL, "--walltime=1m", "--resubmit=1")
    until(Path("started").exists)
    cli("stop", "--drain", cluster.name)
    assert ended(cluster).cause == "walltime"


@pytest.mark.parametrize("end", ["fails", "stop", "scancel", "scancel while queued"])
def test_no_continuation_is_left_or_run_after(slurm, end):
    code = "import tasks; tasks.note('runs'); tasks.wait_for('go'); raise SystemExit(1)"
    queue = "--queue=closed" if "queued" in end else "--queue=compute"
    first, *later = (job.job for job in detach(code, *SMALL, queue, "--resubmit=2").info().jobs)
    assert len(later) == 2
    if "queued" in end:
        for job_id in later:
            output("scontrol", "update", f"JobId={job_id}", "Partition=compute")
    else:
        until(Path("runs").exists)
    {"fails": Path("go").touch, "stop": lambda: cli("stop", "--all")}.get(
        end, lambda: slurm.cancel(first)
    )()
    until(lambda: not any(map(slurm.has_job, [first, *later])))
    assert len(lines("runs")) == ("queued" not in end)
    assert end == "scancel while queued" or {slurm.state(job) for job in later} == {"CANCELLED"}
    causes = {"fails": "script failed", "stop": "stopped"}
    assert ended(onlooker()).cause == causes.get(end, "cancelled")


def test_a_script_with_a_head_of_its_own_starts_again_after_a_preemption(slurm):
    code = """
        import distributed, tasks
        distributed.Client().submit(tasks.wait_for, "go", "started").result()
        """
    flags = "--head=job", "--resubmit=1", "--slurm-extra=--requeue"
    cluster = detach(code, *SMALL, *flags)
    until(lambda: lines("started"))
    output("scontrol", "requeue", cluster.job_id)
    until(lambda: cli("clean") and len(lines("started")) == 2)
    Path("go").touch()
    assert [job.cause for job in ended(cluster).jobs[:2]] == ["finished", "preempted"]


def test_a_dependent_does_not_start_after_a_campaign_that_has_failed(slurm):
    first = detach(
        "import tasks; tasks.wait_for('go'); raise SystemExit(1)", *SMALL, "--resubmit=1"
    )
    second = slurm.start(after=first.job_id)
    Path("go").touch()
    info = ended(second)
    assert info.cause == "cancelled" and "which exited with 1" in info.error


@pytest.mark.long
def test_every_job_ends_well_though_the_head_is_busy_at_the_scripts_end(slurm):
    code = """
        import time, distributed
        client = distributed.Client()
        client.submit(int).result()
        def keep_busy(dask_scheduler):
            dask_scheduler.loop.call_later(0.1, time.sleep, 25)
        client.run_on_scheduler(keep_busy)
        """
    jobs = ended(detach(code, *SMALL, "--head=job")).jobs
    assert [job.cause for job in jobs] == ["finished", "stopped"]
    assert [slurm.state(job.job) for job in jobs] == ["COMPLETED"] * 2


def test_a_script_that_does_not_compile_is_not_submitted(slurm):
    Path("camp.py").write_text("def f(:\n")
    done = cli("run", "--detach", *SMALL, "camp.py", status=None)
    assert done.returncode and "nothing was submitted" in done.stderr and "line 1" in done.stderr
    assert "No clusters" in cli("list", "--all").stdout


@pytest.mark.parametrize("end", ["close", "scancel"])
@pytest.mark.parametrize("head", ["shared", "job"])
def test_a_program_gets_sigterm_and_time_to_save_its_state(slurm, head, end):
    cluster = slurm.start(head=head)
    future = Client(cluster).submit(tasks.run_trapping, "model", 1)
    job_id = until(lambda: lines("model") and cluster.attempts[0].job)
    cluster.close() if end == "close" else slurm.cancel(job_id)
    until(lambda: not slurm.has_job(job_id))
    assert (lines("model"), future.status == "finished") == (["started", "saved"], False)
    assert slurm.state(job_id) == ("COMPLETED" if end == "close" else "CANCELLED")


@pytest.mark.parametrize("how", ["close", "command"])
def test_a_drain_lets_the_running_task_finish(slurm, how):
    cluster = slurm.start()
    client = Client(cluster)
    work = lambda n: tasks.wait_for("go", "started") and tasks.note("finished")  # noqa: E731
    futures = client.map(work, range(4))
    until(lambda: lines("started"))
    watch = [sys.executable, "-m", "mpicluster", "status", "--watch"]
    with ThreadPoolExecutor() as threads, subprocess.Popen(watch, stdout=-1, text=True) as watcher:
        try:
            ways = {"close": lambda: cluster.close(drain=True)}
            draining = threads.submit(ways.get(how, lambda: cli("stop", "--all", "--drain")))
            assert any("it is draining" in line for line in watcher.stdout)
        finally:
            Path("go").touch()
        draining.result()
        assert f"1 done, {len(futures) - 1} waiting" in watcher.stdout.read()
    assert (lines("started"), lines("finished")) == (["ran"], ["ran"])


def test_every_collection_works_inside_a_pool(slurm):
    import dask.bag
    import dask.dataframe
    import pandas

    cluster = slurm.start(pools={"simulate": {}, "post": {}})
    client = Client(cluster)
    cluster.wait()
    table = pandas.DataFrame({"a": range(40), "b": [n % 7 for n in range(40)]})
    with cluster.pool("post"):
        frame = dask.dataframe.from_pandas(table, npartitions=8)
        field = dask.array.ones((40, 40), chunks=(5, 40)).rechunk((40, 5), method="p2p").persist()
        assert field.sum().compute() == 1600
        assert frame.shuffle("b").map_partitions(len).compute().sum() == 40
        assert list(frame.set_index("b").compute().index) == sorted(table.b)
        assert len(frame.merge(frame, on="a", broadcast=False).compute()) == 40
        assert dask.bag.range(12, npartitions=4).groupby(lambda n: n % 3).count().compute() == 3
    names = {a: worker["name"] for a, worker in client.scheduler_info()["workers"].items()}
    holders = {names[a] for addresses in client.who_has(field).values() for a in addresses}
    assert {name.partition("-")[0] for name in holders} == {"post"}


def test_under_adapt_scatter_asks_for_a_node_restart_works_and_lost_data_is_named(slurm):
    cluster = slurm.start(nworkers=0)
    cluster.adapt(0, 2)
    client = Client(cluster)
    assert client.submit(abs, client.scatter(-3, timeout=0.1)).result() == 3
    for _ in range(2):
        wait(kept := client.submit(abs, -1, pure=False))
        until(lambda: cluster.info().tasks.running == 0 and has_idled(client))
        client.restart()
        assert kept.cancelled() and client.submit(abs, -2).result() == 2
    data = client.scatter(7)
    os.kill(client.submit(lambda _: os.getpid(), data).result(), signal.SIGKILL)
    until(lambda: f"1 scattered value, such as {data.key!r}" in "".join(cluster.info().notices))


def has_idled(client):
    """For longer than `adapt` keeps a node that holds nothing."""

    def seconds(dask_scheduler):
        import time

        groups = dask_scheduler.supervisor.pools["default"].staying()
        return min(time.monotonic() - group.active_at for group in groups)

    return client.run_on_scheduler(seconds) > 5
