"""The supervisor, its store and its dealings with its jobs, under faults."""

import asyncio
import errno
import os
import random

import pytest
from head.world import Work

from mpicluster import MPICluster
from mpicluster.base import files
from mpicluster.errors import SubmissionRefused
from mpicluster.store.formats import Order, SizeOrder, TaskReport

#: More can be tried: MPICLUSTER_TEST_SEEDS=500.
SEEDS = int(os.environ.get("MPICLUSTER_TEST_SEEDS", 12))


async def befall(world, dice):
    job = dice.choice(world.running() or [None])
    any_time = [
        lambda: world.silence_controller(dice.choice([5, 100, 400])),
        lambda: world.break_disk(dice.choice([errno.ENOSPC, errno.EIO]), dice.choice([1, 90])),
        lambda: world.fill_quota(dice.randint(1, 6)),
        world.lose_next_reply,
        lambda: world.scale(*dice.choice([(1, 1), (2, 2), (3, 3), (0, 2)])),
    ]
    of_a_job = [
        lambda: job.end("node failure"),
        lambda: job.end(None),
        lambda: job.end("preempted", status=143, signal="TERM"),
        lambda: world.requeue(job),
        lambda: world.unlist(job, 100),
        lambda: job.lose_network(dice.choice([40, 120, 300])),
        lambda: setattr(job, "limit", job.limit + 120),
        lambda: job.workers[0].crash(),
    ]
    if asyncio.iscoroutine(fault := dice.choice(any_time + of_a_job * bool(job))()):
        world.spawn(fault)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_whatever_befalls_a_cluster_every_future_ends_and_no_job_is_left(world, seed):
    dice = random.Random(seed)
    ladder = dice.choice([{}, {"memory": ["1G", "2G", "4G"]}])
    world = world(nworkers=dice.randint(1, 2), walltime=dice.choice(["3m", "30m"]), **ladder)
    stops_early = dice.random() < 0.3

    async def story():
        sizes = [1, 1, 1, 1, 2] if ladder else [1]
        world.submit(*(Work(dice.choice([5, 20]), dice.choice(sizes)) for _ in range(15)))
        for _ in range(5):
            await asyncio.sleep(dice.choice([0.5, 8, 30]))
            await befall(world, dice)
        if not stops_early:
            await world.finish_work()
            assert world.errors() == {}, world.notices()
            assert world.head.supervisor.tasks.progress.report(world.head, 0) == TaskReport(done=15)

    world.run(story)


def test_a_full_quota_of_jobs_is_shown_whole_and_waited_out(world):
    world = world()
    world.fill_quota(8)

    async def story():
        world.submit(Work())
        await asyncio.sleep(30)
        assert "cannot be submitted yet" in world.cluster.info().reason
        assert "QOSMaxSubmitJobPerUserLimit\nJob violates a policy" in world.notices()
        await world.finish_work()

    assert (len(world.run(story).jobs), world.errors()) == (1, {})


def test_a_final_refusal_has_all_the_sites_words_and_no_advice_that_cannot_help(world):
    world = world()

    async def story():
        await world.until(world.running)
        world.system.refusals.append(SubmissionRefused("refused:\nNo budget left.\nSee the guide."))
        await world.scale(2)
        await world.until(lambda: "not retried" in world.notices())

    assert "No budget left.\n  See the guide." in world.run(story).notices()
    assert "head=" not in world.notices()


@pytest.mark.parametrize(("seconds", "jobs", "starts"), [(120, 1, 1), (300, 2, 2)])
def test_only_a_long_outage_is_a_node_failure(world, seconds, jobs, starts):
    world = world()

    async def story():
        (key,) = world.submit(Work(60))
        await world.until(lambda: world.starts)
        await world.running()[0].lose_network(seconds)
        await world.finish_work()
        assert (world.starts[key], world.errors()) == (starts, {})

    assert len(world.run(story).jobs) == jobs
    assert "fell silent" in world.notices()
    assert ("node failure" in world.notices()) == (jobs == 2)


def test_an_extended_job_keeps_its_task(world):
    world = world(walltime="10m")

    async def story():
        world.submit(Work(900))
        await world.until(lambda: world.starts)
        await asyncio.sleep(400)
        world.running()[0].limit = 3600
        await world.finish_work()

    assert (len(world.run(story).jobs), world.starts.total(), world.errors()) == (1, 1, {})


def test_a_size_order_that_a_slow_file_system_still_shows_is_not_obeyed(world):
    world = world()

    async def story():
        first, second = SizeOrder(3, 3), SizeOrder(2, 2)
        for order in (first, second):
            world.record.store_order("size-default", order)
        for order in (second, first):
            await world.order("size-default", order)
        await asyncio.sleep(30)
        assert world.cluster.info().nodes == 2

    world.run(story)


def test_tasks_that_nothing_can_run_are_explained_within_a_minute(world):
    world = world()

    async def story():
        await world.scale(0)
        await asyncio.sleep(60)
        world.submit(Work(), Work())
        await asyncio.sleep(60)
        assert "2 tasks cannot start: the cluster has no nodes" in world.cluster.info().reason
        await world.scale(1)
        await world.finish_work()
        await asyncio.sleep(10)
        assert world.cluster.info().reason == ""

    world.run(story)


def test_an_exception_in_our_plugin_is_announced(world):
    world = world()

    async def story():
        world.head.supervisor.tasks.hooks.append(lambda *_: 1 / 0)
        world.submit(Work())
        await world.finish_work()

    assert world.run(story).notices().count("internal error (ZeroDivisionError)") == 1


def test_a_lease_that_comes_by_a_call_holds_the_cluster(world):
    world = world(grace="60s")

    async def story():
        for _ in range(20):
            await world.order("lease", Order())
            await asyncio.sleep(12)
        assert not world.head.has_closed
        await world.until(lambda: world.head.has_closed, 90)

    world.run(story)


def test_a_look_reads_few_files_however_many_jobs_have_ended(world, monkeypatch):
    world = world()

    async def story():
        for size in [0, 1] * 40:
            await world.scale(size)
            await asyncio.sleep(10)

    world.run(story)
    calls = []
    for name in ("names", "read_text"):
        real = getattr(files, name)
        monkeypatch.setattr(files, name, lambda path, real=real: calls.append(path) or real(path))
    (cluster,) = MPICluster.list(all=True)
    assert len(cluster.attempts) > 39
    assert len({path for path in calls if "/job" in str(path)}) < 30
