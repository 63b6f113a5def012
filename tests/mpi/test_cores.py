"""The head counts the cores of MPI tasks, whichever way they are submitted."""

import os
import subprocess
from pathlib import Path

import dask
import mpi_tasks
import pytest
from distributed import Client
from mpi_tasks import let_go, started, waiting
from support import driver, ended, onlooker, until

from mpicluster import AttemptsExhausted, ClusterError, InvalidRequest, checkpoint, mpi


def plainly(client, name, **shape):
    return client.submit(mpi.run, waiting(name), **shape, key=name)


def from_inside(client, name, **shape):
    return client.submit(lambda: mpi.run(waiting(name), **shape), key=name)


def claims(client):
    return client.run_on_scheduler(
        lambda dask_scheduler: len(dask_scheduler.supervisor.reservations.ledger.by_name)
    )


def test_cores_and_gpus_are_never_shared_and_nobody_starves(local):
    env = {"CUDA_VISIBLE_DEVICES": "4,5"}
    client = Client(local.start(cpus_per_task=4, processes=2, gpus=2, env=env))
    client.wait_for_workers(2)

    for submit in (plainly, from_inside):
        old, large, gap, late = (f"{submit.__name__}_{word}" for word in "abcd")
        futures = [submit(client, old, ranks=3)]
        until(lambda: started(old, 3))  # noqa: B023
        futures.append(submit(client, large, ranks=2, threads=2))
        until(lambda: claims(client) == 2)
        futures.append(submit(client, gap, ranks=1))
        until(lambda: started(gap, 1))  # noqa: B023
        ordinary = client.submit(os.path.exists, f"{old}.go", pure=False)
        futures.append(plainly(client, late, ranks=1))
        until(lambda: claims(client) == 4)
        assert client.scatter([1])[0].result() == 1
        let_go(old)
        futures[0].result()
        let_go(gap)
        until(lambda: started(large, 2))  # noqa: B023
        assert not started(late, 1)
        let_go(large)
        let_go(late)
        client.gather(futures)
        assert ordinary.result()  # it did not start while every core was taken

    # Ranks wait for the ordinary task that has their core.
    ordinary = client.submit(subprocess.run, waiting("ordinary"))
    until(lambda: Path("ordinary.").exists())
    after = client.submit(mpi.run, ["test", "-e", "ordinary.go"], ranks=1, threads=4)
    until(lambda: client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.placer.full)))
    let_go("ordinary")
    after.result()

    script = "gpu=$CUDA_VISIBLE_DEVICES; mkdir gpu$gpu && sleep 0.2 && rmdir gpu$gpu && echo $gpu"
    show = ["sh", "-c", script]
    runs = [client.submit(mpi.run, show, ranks=n, gpus=1, pure=False) for n in (1, 1, 1, 2)]
    assert sorted(client.gather(runs)[-1].stdout.split()) == ["4", "5"]
    with pytest.raises(InvalidRequest, match=r"needs 3 cores and 3 GPUs.* has 4 cores and 2 GPUs"):
        from_inside(client, "greedy", ranks=3, gpus=1).result()

    # Many more than there are threads, in every way at once.
    negate = mpi.function(lambda k: -k, ranks=2)
    with client.cluster.pool("default"):
        inside = client.map(lambda k: negate(k), range(100))
    plain = client.map(negate, range(100))
    lazy = client.compute([dask.delayed(negate)(dask.delayed(abs)(k)) for k in range(20)])
    expected = [[-k, -k] for k in range(100)]
    assert client.gather([inside, plain, lazy]) == [expected, expected, expected[:20]]

    # Retries and checkpoints are those of any task.
    second_time = ["sh", "-c", "echo >>tries; [ $(wc -l <tries) = 2 ]"]
    stored = checkpoint(mpi.run, "results")
    for _ in range(2):
        assert client.submit(stored, second_time, ranks=1, retries=1, pure=False).result()
    assert Path("tries").read_text() == "\n\n"
    draws = [checkpoint(mpi.function(os.urandom, ranks=n), "results") for n in (2, 2, 1)]
    first, again, other = (client.submit(draw, 8, pure=False).result() for draw in draws)
    assert (again, len(other)) == (first, 1)

    # A warm world makes way when its cores are needed.
    pids = client.submit(mpi.function(os.getpid, ranks=2)).result()
    whole = plainly(client, "whole", ranks=4)
    until(lambda: started("whole", 4) and mpi_tasks.are_gone(pids))
    let_go("whole")
    whole.result()
    assert claims(client) == 0


def test_ranks_that_run_out_of_memory_climb_the_ladder(local):
    pools = {"ladder": {"memory": ["500M", "1200M"], "max_retries": 1}, "fixed": {"memory": "500M"}}
    cluster = local.start(pools=pools)
    client, hold = Client(cluster), mpi.function(mpi_tasks.hold_memory, ranks=1)
    with cluster.pool("fixed"):
        data, alone = client.submit(os.getpid), client.submit(hold, 501)
    with cluster.pool("ladder"):
        assert client.submit(hold, 500).result() == [500]
        with pytest.raises(AttemptsExhausted, match="out of memory"):
            client.submit(hold, 1200).result()
    with pytest.raises(ClusterError, match=r"ranks ran out of memory in job .* \(500M per node\)"):
        alone.result()
    assert not mpi_tasks.are_gone([data.result()])


def test_adapt_asks_for_a_group_that_holds_what_waits_and_a_killed_driver_loses_nothing(local):
    code = f"""
        import distributed
        from mpicluster import mpi
        cluster = {local.call(head="job", nworkers=1, grace="2s")}
        cluster.adapt(0, 2)
        client = distributed.Client(cluster)
        assert "needs 3 cores" in str(client.submit(mpi.run, ["true"], ranks=3).exception())
        distributed.fire_and_forget(client.submit(mpi.run, {waiting("wide")}, ranks=2))
        client.submit(abs, 1).result()
    """
    with driver(code):
        pids = until(lambda: started("wide", 2))
        cluster = onlooker()
    until(lambda: cluster.info().nodes == 2)
    assert not mpi_tasks.are_gone(pids)
    let_go("wide")
    assert ended(cluster).cause == "finished"
