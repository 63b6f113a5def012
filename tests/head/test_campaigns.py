"""Tasks over many walltimes, in the simulated world."""

import asyncio
import math

import pytest
from head.world import Work

from mpicluster.store.formats import StopOrder

HANGS = Work(math.inf)


def campaign(world, **kinds):
    async def story():
        for kind, work in kinds.items():
            world.submit(*work, kind=kind)
        await world.finish_work()

    return world.run(story)


def walltimes(world):
    return [job.launch.job.walltime for job in world.jobs.values()]


def test_ordinary_handovers_are_no_attempts_and_cut_no_member_short(world):
    world = campaign(world(memory=["1G", "2G", "4G"], walltime="1m"), member=[Work(8)] * 30)
    assert len(world.jobs) > 5
    assert {job.launch.job.memory for job in world.jobs.values()} == {2**30}
    assert (set(world.starts.values()), world.errors()) == ({1}, {})
    assert "attempt" not in world.notices()


@pytest.mark.parametrize(
    ("keywords", "attempts"),
    [({}, 3), ({"max_retries": 0}, 1), ({"max_retries": 1}, 2), ({"memory": ["1G", "2G"]}, 6)],
)
def test_a_task_that_never_ends_is_named_and_fails_after_its_own_walltimes(
    world, keywords, attempts
):
    world = campaign(world(walltime="2m", **keywords), hang=[HANGS], member=[Work(10)] * 12)
    ((key, error),) = world.errors().items()
    assert key.startswith("hang") and "Task hang(0) has been" in world.notices().splitlines()[0]
    assert f"(walltime) after {attempts} attempt" in error
    assert error.count("ran out of time") == attempts
    assert [n for other, n in world.starts.items() if other != key] == [1] * 12
    assert {job.launch.job.memory for job in world.jobs.values()} == {2**30}


def test_a_member_of_most_of_a_walltime_gets_a_job_of_its_own_at_once(world):
    world = campaign(world(walltime="10m"), member=[Work(320)] * 3)
    assert (list(world.starts.values()), len(world.jobs)) == ([1, 1, 1], 3)
    assert world.now < 3 * 320 + 100


def test_short_tasks_use_the_time_that_long_ones_cannot(world):
    world = campaign(world(walltime="10m"), long=[Work(320)] * 2, short=[Work(10)] * 10)
    assert (set(world.starts.values()), len(world.jobs)) == ({1}, 2)
    assert world.now < 2 * 320 + 100 + 60


def test_a_task_that_no_successor_could_finish_is_started_all_the_same(world):
    world = world(walltime="10m")

    async def story():
        world.submit(Work(200), Work(200), Work(100))
        world.head.supervisor.group_jobs.own.deadline = world.clock.monotonic() + 620
        await world.finish_work()

    assert (len(world.run(story).jobs), world.errors()) == (1, {})


def test_members_that_need_the_longer_walltime_keep_it(world):
    world = campaign(world(walltime=["1m", "10m"]), member=[Work(120)] * 9)
    assert walltimes(world) == [60, 600, 600, 600]
    assert (world.starts.total(), world.errors()) == (10, {})


def test_a_task_that_crashes_once_is_not_blamed_for_the_crashes_of_others(world):
    world = world(max_retries=1)

    async def story():
        for _ in range(4):
            (key,) = world.submit(Work(20))
            await world.until(lambda key=key: world.starts[key])
            world.running()[0].workers[0].crash()
            await world.finish_work()

    assert world.run(story).errors() == {}


def test_idle_keeps_nodes_for_so_long(world):
    world = world(nworkers=0)

    async def story():
        await world.scale(0, 2, idle=600)
        keys = world.submit(Work())
        await world.finish_work()
        world.head.client_releases_keys(keys, "driver", "done")
        await asyncio.sleep(570)
        assert world.running()
        await world.until(lambda: not world.running(), 60)

    world.run(story)


def test_a_drain_finishes_the_running_task_starts_no_other_and_keeps_the_counts(world):
    world = world()

    async def story():
        world.submit(Work(fails=True), Work(), Work(100), Work(), Work())
        await world.until(lambda: world.starts.total() == 3)
        await asyncio.sleep(20)
        tasks = world.cluster.info().tasks
        assert (tasks.done, tasks.running, tasks.waiting, tasks.failed) == (1, 1, 2, 1)
        assert tasks.longest[0] == list(world.work)[2]
        await world.scale(2)
        await world.order("drain", StopOrder("the test"))
        await world.until(lambda: world.head.has_closed, 100)

    info = world.run(story).cluster.info()
    assert (world.starts.total(), world.finishes.total()) == (3, 3)
    assert (info.tasks.done, info.tasks.running, info.tasks.waiting) == (2, 0, 2)
    assert info.tasks.errors == ((next(iter(world.work)), "ValueError('bad')"),)
    assert info.reason.endswith("running tasks, but 1 task failed and no error was fetched")
