"""Tasks with processes of their own, with the head's other features."""

import asyncio
import random

import pytest
from head.test_supervisor import SEEDS
from head.world import Work

from mpicluster.base.units import GIB, MIB
from mpicluster.net.needs import Shape
from mpicluster.store.formats import StopOrder

LARGE = Shape(1, memory=(2 * GIB,))


def memories(world):
    return [job.launch.job.memory // GIB for job in world.jobs.values()]


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_large_task_gets_a_large_job_and_small_ones_go_back_to_a_small_job(world, is_nested):
    world = world(memory=["1G", "2G", "4G"], cpus_per_task=2, walltime="1h")

    async def story():
        world.submit(Work(300), kind="long")
        await world.until(world.starts.total)
        world.submit(Work(20, shape=LARGE, is_nested=is_nested), kind="large")
        await world.finish_work()
        await asyncio.sleep(60)
        assert [job.launch.job.memory for job in world.running()] == [GIB]

    assert memories(world.run(story)) == [1, 4, 1]
    assert set(world.starts.values()) == {1}
    assert world.cluster.info().pools[0].retries == 0


def test_only_the_pool_that_could_hold_a_task_grows_for_it(world):
    world = world(nworkers=0, pools={"cpu": {}, "gpu": {"gpus": 1}})

    async def story():
        for pool in ("cpu", "gpu"):
            await world.scale(0, 2, pool=pool)
        world.submit(*[Work(shape=Shape(1, gpus=1))] * 4)
        await world.finish_work()

    assert {job.launch.pool for job in world.run(story).jobs.values()} == {"gpu"}


def test_what_nothing_could_hold_is_refused_with_both_sizes(world):
    world = world(memory=["1G", "2G"])

    async def story():
        world.submit(Work(shape=Shape(1, memory=(8 * GIB,))))
        await world.finish_work()
        (error,) = world.errors().values()
        assert "task(0) needs 1 core and 8G, but" in error and "1.5G for tasks on 1 node" in error

    assert memories(world.run(story)) == [1]


def test_a_timeout_keeps_a_task_out_of_a_job_with_less_time_left(world):
    world = world(walltime="20m")

    async def story():
        await asyncio.sleep(600)
        world.submit(Work(700, shape=Shape(1, timeout=(800,))))
        await world.finish_work()

    assert (world.run(story).starts.total(), len(world.jobs)) == (1, 2)


def test_a_timeout_that_no_job_could_meet_keeps_nothing_waiting(world):
    world = world(walltime="20m")

    async def story():
        world.submit(Work(shape=Shape(1, timeout=(7200,))))
        await world.finish_work()

    assert len(world.run(story).jobs) == 1


@pytest.mark.parametrize("is_nested", [False, True])
def test_over_several_handovers_each_members_ranks_start_once(world, is_nested):
    world = world(cpus_per_task=2, walltime="3m")

    async def story():
        world.submit(*[Work(35, shape=Shape(2), is_nested=is_nested)] * 16)
        await world.until(world.starts.total)
        await asyncio.sleep(10)
        assert world.cluster.info().tasks.running == 1
        await world.finish_work()

    assert world.run(story).starts.total() == 16
    assert len(world.jobs) > 4


def test_a_drain_buys_the_job_that_a_running_task_then_asks_for(world):
    world = world(memory=["1G", "4G"])

    async def story():
        await world.until(world.running)
        await asyncio.sleep(10)
        world.submit(Work(shape=LARGE, is_nested=True))
        await asyncio.sleep(0.1)
        await world.order("drain", StopOrder("the test"))
        await world.until(lambda: world.head.has_closed, 100)

    assert world.run(story).finishes.total() == 1


def draw_work(dice, nodes, has_ladder):
    shapes = [None, Shape(1), Shape(1, threads=2), Shape(2), Shape(2 * nodes)]
    shapes += [Shape(1, memory=(100 * MIB, 400 * MIB), timeout=(dice.choice([60, 9999]),))]
    shapes += [Shape(1, memory=(100 * MIB, 2 * GIB))] if has_ladder else []
    shape, is_nested = dice.choice(shapes), dice.random() < 0.5
    return Work(dice.choice([5, 20]), shape=shape, uses=dice.choice([50, 200]), is_nested=is_nested)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_in_any_mix_every_future_ends_and_what_is_not_interrupted_runs_once(world, seed):
    dice = random.Random(seed)
    keywords = dice.choice([{}, {"memory": ["1G", "4G"]}, {"tasks_max": dice.choice([1, 4])}])
    pools = dice.choice([[None], ["simulate", "post"]])
    if pools[0]:
        keywords["pools"] = {name: {} for name in pools}
    nodes = dice.randint(1, 2)
    world = world(nworkers=nodes, cpus_per_task=2, walltime="30m", **keywords)
    mishap = dice.choice(["none", "scale", "drain", "pre-emption", "killed worker"])

    async def story():
        for pool in pools:
            if dice.random() < 0.4:
                await world.scale(0, nodes, pool=pool or "default")
        for _ in range(12):
            work = draw_work(dice, nodes, "memory" in keywords)
            world.submit(work, kind=dice.choice(["fit", "run"]), pool=dice.choice(pools))
        await world.until(world.starts.total)
        await asyncio.sleep(dice.choice([1, 15]))
        if mishap == "scale":
            await world.scale(nodes + 1, pool=pools[0] or "default")
            await asyncio.sleep(15)
            await world.scale(nodes, pool=pools[0] or "default")
        elif mishap == "pre-emption" and world.running():
            dice.choice(world.running()).end("preempted", status=143, signal="TERM")
        elif mishap == "killed worker" and world.running():
            dice.choice(list(dice.choice(world.running()).workers.values())).crash()
        elif mishap == "drain":
            await world.order("drain", StopOrder("the test"))
            return await world.until(lambda: world.head.has_closed, 600)
        await world.finish_work()
        assert world.errors() == {}, world.notices()

    world.run(story)
    assert "internal error" not in world.notices_at_end
    assert "cannot start" not in world.notices_at_end
    if mishap in ("none", "scale", "drain"):
        assert set(world.starts.values()) <= {0, 1} and +world.starts == world.finishes
