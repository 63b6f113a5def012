"""The head counts the cores of MPI tasks, whichever way they are submitted."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import dask.array
import mpi_tasks
import numpy
import pytest
from distributed import Client, KilledWorker, futures_of
from mpi_tasks import let_go, started, waiting
from support import driver, ended, onlooker, until

from mpicluster import AttemptsExhausted, ClusterError, InvalidRequest, checkpoint, mpi


def plainly(client, name, **shape):
    return client.submit(mpi.run, waiting(name), **shape, key=name)


def from_inside(client, name, **shape):
    return client.submit(lambda: mpi.run(waiting(name), **shape), key=name)


def reservations(client):
    return client.run_on_scheduler(
        lambda dask_scheduler: len(dask_scheduler.supervisor.reservations.ledger.by_name)
    )


@pytest.fixture
def client(local):
    client = Client(
        local.start(cpus_per_task=4, processes=2, gpus=2, env={"CUDA_VISIBLE_DEVICES": "4,5"})
    )
    client.wait_for_workers(2)
    return client


@pytest.mark.parametrize("submit", [plainly, from_inside])
def test_small_tasks_fill_a_gap_but_nobody_starves(client, submit):
    futures = [submit(client, "old", ranks=3)]
    until(lambda: started("old", 3))
    futures.append(submit(client, "large", ranks=2, threads=2))
    until(lambda: reservations(client) == 2)
    futures.append(submit(client, "gap", ranks=1))
    until(lambda: started("gap", 1))
    ordinary = client.submit(os.path.exists, "old.go")
    futures.append(plainly(client, "late", ranks=1))
    until(lambda: reservations(client) == 4)
    let_go("old")
    futures[0].result()
    let_go("gap")
    until(lambda: started("large", 2))
    assert not started("late", 1)
    let_go("large")
    let_go("late")
    client.gather(futures)
    assert ordinary.result()  # it did not start while every core was taken


def test_members_that_have_begun_finish_before_all_others_begin(client):
    def member(number):
        for _ in range(3):
            mpi.run(["sh", "-c", f"echo {number} >>order; sleep .2"], ranks=1, threads=4)

    client.gather(client.map(member, range(6)))
    order = Path("order").read_text().split()
    assert max(len(set(order[:k]) & set(order[k:])) for k in range(len(order))) <= 2


def test_members_that_only_wait_are_not_blamed_for_one_that_kills_their_worker(local):
    def member(number):
        return mpi.run(["echo", str(number)], ranks=1, threads=2).stdout

    def crash():
        time.sleep(0.5)  # for the others to arrive
        os._exit(1)

    client = Client(local.start(cpus_per_task=2, processes=1))
    guilty, others = client.submit(crash, priority=1), client.map(member, range(12))
    assert isinstance(guilty.exception(), KilledWorker)
    assert sum(future.exception() is not None for future in others) <= 1  # whose ranks were due


def test_ranks_wait_for_the_ordinary_task_that_has_their_core(client):
    ordinary = client.submit(subprocess.run, waiting("ordinary"))  # noqa: F841
    until(lambda: Path("ordinary.").exists())
    after = client.submit(mpi.run, ["test", "-e", "ordinary.go"], ranks=1, threads=4)
    until(lambda: client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.placer.full)))
    let_go("ordinary")
    assert after.result().returncode == 0


def test_no_gpu_is_given_twice(client):
    script = "gpu=$CUDA_VISIBLE_DEVICES; mkdir gpu$gpu && sleep 0.2 && rmdir gpu$gpu && echo $gpu"
    show = ["sh", "-c", script]
    runs = [client.submit(mpi.run, show, ranks=n, gpus=1, pure=False) for n in (1, 1, 1, 2)]
    assert sorted(client.gather(runs)[-1].stdout.split()) == ["4", "5"]
    with pytest.raises(InvalidRequest, match=r"needs 3 cores and 3 GPUs.* has 4 cores and 2 GPUs"):
        from_inside(client, "greedy", ranks=3, gpus=1).result()


def test_many_more_calls_than_threads_end_in_every_way_at_once(client):
    def on_own_thread(k):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(negate, k).result()

    negate = mpi.function(lambda k: -k, ranks=2)
    with client.cluster.pool("default"):
        inside = client.map(lambda k: negate(k), range(80))
    lazy = client.compute([dask.delayed(negate)(dask.delayed(abs)(k)) for k in range(20)])
    futures = [inside, client.map(negate, range(80)), client.map(on_own_thread, range(20)), lazy]
    expected = [[-k, -k] for k in range(80)]
    assert client.gather(futures) == [expected, expected, expected[:20], expected[:20]]
    assert reservations(client) == 0


def test_retries_and_checkpoints_are_those_of_any_task(client):
    second_time = ["sh", "-c", "echo >>tries; [ $(wc -l <tries) = 2 ]"]
    stored = checkpoint(mpi.run, "results")
    for _ in range(2):
        assert client.submit(stored, second_time, ranks=1, retries=1, pure=False).result()
    assert Path("tries").read_text() == "\n\n"
    draws = [checkpoint(mpi.function(os.urandom, ranks=n), "results") for n in (2, 2, 1)]
    first, again, other = (client.submit(draw, 8, pure=False).result() for draw in draws)
    assert (again, len(other)) == (first, 1)


def test_a_warm_world_makes_way_for_other_ranks_and_for_uploaded_code(client):
    def version():
        return __import__("science").VERSION, os.getpid()

    Path("science.py").write_text("VERSION = 1")
    (one, _), _ = client.submit(mpi.function(version, ranks=2), pure=False).result()
    Path("new").mkdir()
    Path("new/science.py").write_text("VERSION = 2")
    client.upload_file("new/science.py")
    (two, pid), _ = client.submit(mpi.function(version, ranks=2), pure=False).result()
    assert (one, two) == (1, 2)
    whole = plainly(client, "whole", ranks=4)  # noqa: F841
    until(lambda: started("whole", 4) and mpi_tasks.are_gone([pid]))


def test_what_a_rank_prints_before_it_aborts_is_in_its_log(client):
    def abort():
        print("diverging")
        mpi_tasks.fail("abort")

    error = client.submit(mpi.function(abort, ranks=2)).exception()
    (record,) = client.cluster.tasks()
    assert "MPI_Abort with code 5" in str(error) and "MPI_Abort with code 5" in record.error
    assert "diverging\n" in record.log.read_text()


def test_blocks_outlast_a_job_that_is_retired_after_its_one_task(local):
    def noted(block):
        Path(f"run-{os.urandom(4).hex()}").touch()
        return block + 1

    client = Client(local.start(cpus_per_task=2, tasks_max=1))
    blocks = [
        dask.array.from_delayed(b, (1,), float)
        for b in client.scatter([numpy.zeros(1), numpy.ones(1)])
    ]
    array = dask.array.concatenate(blocks).persist()
    assert [f.result()[0] for f in futures_of(mpi.map_blocks(noted, array).persist())] == [1, 2]
    assert len(list(Path().glob("run-*"))) == 2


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
    with pytest.raises(ClusterError, match=r"task ran out of memory in job .* \(500M per node\)"):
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
