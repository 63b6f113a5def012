"""Scaling, adapting, pools, and groups that lose their head."""

import os
import signal
from concurrent.futures import CancelledError
from pathlib import Path

import dask.array
import pytest
import tasks
from distributed import Client
from support import cli, driver, ended, onlooker, until
from systems import output

from mpicluster import InvalidRequest, MPICluster


def states(cluster):
    return [attempt.state for attempt in cluster.attempts]


def test_shrinking_cancels_queued_groups_first_from_any_handle(slurm):
    cluster = slurm.start(queue="closed", head_options={"queue": "compute"})
    first = until(lambda: cluster.attempts and cluster.attempts[0].job)
    output("scontrol", "update", f"JobId={first}", "Partition=compute")
    cluster.wait()
    MPICluster.load().scale(3)
    until(lambda: states(cluster) == ["running", "queued"])
    assert cluster.attempts[1].nodes == 2
    assert cli("scale", 1).stdout == "dask_job: 1 node\n"
    until(lambda: states(cluster) == ["running", "ended"])
    assert slurm.state(cluster.attempts[1].job) == "CANCELLED"
    with pytest.raises(InvalidRequest, match="whole number"):
        cluster.scale(-1)


def test_adapt_grows_and_shrinks_to_zero_with_no_driver(slurm):
    with driver(f"""
        import distributed, tasks, time
        cluster = {slurm.call(nworkers=0)}
        client = distributed.Client(cluster)
        cluster.adapt(0, 2)
        distributed.fire_and_forget(client.map(tasks.wait_for, ["go"] * 6, ["s"] * 6, pure=False))
        while not cluster.attempts:
            time.sleep(0.1)
        """):
        pass
    cluster = onlooker()
    until(lambda: cluster.info().nodes == 2)
    Path("go").touch()
    until(lambda: set(states(cluster)) == {"ended"})
    assert Path("s").read_text().count("ran") == 6
    assert sum(attempt.nodes for attempt in cluster.attempts) == 2
    assert (cluster.status, cluster.info().nodes) == ("R", 0)


def test_pools_are_task_queues_and_one_can_be_stopped(slurm):
    Path("my.yaml").write_text(
        "system: slurm\ncpus_per_task: 1\nmemory: 1G\n"
        "pools:\n  simulate: {}\n  post: {queue: express, walltime: 30m, memory: 600M}\n"
    )
    cluster = MPICluster.from_spec("my.yaml")
    client = Client(cluster)
    cluster.wait()
    for pool in ("simulate", "post"):
        with cluster.pool(pool):
            futures = [
                client.submit(tasks.worker_name, pool),
                *client.map(tasks.worker_name, [pool], [0]),
            ]
            lazy = [dask.delayed(tasks.worker_name)(pool, number) for number in range(3)]
            futures += [client.compute(lazy[0]), lazy[1].persist()]
            names = [lazy[2].compute(), futures.pop().compute(), *client.gather(futures)]
        assert {name.split("-")[0] for name in names} == {pool}

    with cluster.pool("post"):
        waiting = client.map(tasks.wait_for, ["never"] * 3, ["started"] * 3, pure=False)
    with cluster.pool("simulate"):
        other = client.submit(tasks.wait_for, "go")
    until(Path("started").exists)
    assert "Stopped pool post" in cli("stop", "my.yaml", "--pool", "post").stdout
    assert {a.pool: slurm.has_job(a.job) for a in cluster.attempts} == {"simulate": 1, "post": 0}
    for future in waiting:
        with pytest.raises(CancelledError):
            future.result()
    Path("go").touch()
    assert other.result() == "go"
    assert "did you mean post" in cli("stop", "my.yaml", "--pool", "psot", status=1).stderr


def test_a_pool_holds_for_collections_that_were_built_outside_it(slurm):
    cluster = slurm.start(pools={"a": {}, "b": {}})
    client = Client(cluster)
    cluster.wait()

    def mark(block):
        return block + tasks.worker_name().startswith("b")

    array = dask.array.zeros(12, chunks=1).map_blocks(mark, dtype=float) * 1
    with cluster.pool("b"):
        assert array.sum().compute() == 12
        assert client.compute(array.max()).result() == 1
    with cluster.pool("a"):
        assert (array + 1).persist().sum().compute() == 12


def test_groups_go_when_their_head_is_killed(slurm):
    cluster = slurm.start(
        head_options={"queue": "compute"},
        pools={"running": {}, "late": {"queue": "closed"}, "queued": {"queue": "closed"}},
    )
    with Client(cluster) as client:
        head, keeper = client.run_on_scheduler(lambda: (os.getpid(), os.getppid()))
    jobs = until(lambda: all(a.job for a in cluster.attempts) and cluster.attempts)
    jobs = {attempt.pool: attempt.job for attempt in jobs}
    cluster._watcher.stop()  # it would cancel the queued ones
    for pid in (keeper, head):
        os.kill(pid, signal.SIGKILL)

    until(lambda: not slurm.has_job(jobs["running"]))
    output("scontrol", "update", f"JobId={jobs['late']}", "Partition=compute")
    until(lambda: not slurm.has_job(jobs["late"]))
    assert slurm.has_job(jobs["queued"])
    assert "end it with `mpicluster stop" in cli("list").stdout
    assert slurm.has_job(jobs["queued"])
    cli("clean")
    assert not slurm.has_job(jobs["queued"])
    assert [attempt.cause for attempt in ended(cluster).attempts] == ["head lost"] * 3


@pytest.fixture
def cut_off(slurm):
    """Its packets just vanish, as when a node loses power."""
    nodes = []
    yield lambda node: nodes.append(node) or output("ip", "link", "set", node, "down")
    for node in nodes:
        output("ip", "link", "set", node, "up")


@pytest.mark.alone
def test_groups_go_when_their_heads_node_is_lost(slurm, cut_off):
    placed = {
        "slurm_extra": "--nodelist=node1",
        "head_options": {"slurm_extra": "--nodelist=node3"},
    }
    cluster = slurm.start(**placed, env={"DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "15s"})
    cluster.wait()
    cut_off("node3")
    until(lambda: not slurm.has_job(cluster.attempts[0].job))
    assert "between node1 and the head" in until(lambda: cluster.attempts[0].reason)
