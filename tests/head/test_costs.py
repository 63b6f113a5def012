"""No node is paid for without a reason, and the outcome is that of the tasks."""

import asyncio
import random

import pytest
from head.test_supervisor import SEEDS
from head.world import Work

from mpicluster.net.needs import Shape
from mpicluster.store.formats import Order, ScriptOrder, StopOrder

NOWHERE = {"licence": 1}


def sizes(world):
    return [job.launch.nodes for job in world.jobs.values()]


def reasons(world):
    return [job.reason for job in world.cluster.info().jobs if job.state == "running"]


def test_a_held_result_earns_one_small_successor_and_is_then_dropped(world):
    world = world(nworkers=3, memory=["1G", "2G"], walltime="5m")

    async def story():
        (key,) = world.submit(Work())
        await world.until(lambda: len(world.jobs) == 2 and len(world.running()) == 1)
        await asyncio.sleep(30)
        assert reasons(world)[-1].startswith("idle; it holds 1 result, until")
        await asyncio.sleep(900)
        assert (world.running(), key in world.head.tasks) == ([], False)
        world.submit(Work())
        await world.finish_work()

    assert sizes(world.run(story)) == [3, 1, 3]
    assert world.starts.total() == 2
    assert "on 1 node, until" in world.notices() and "1 result had to go" in world.notices()


def test_a_task_that_can_never_run_buys_no_job_and_fails_the_run(world):
    world = world(walltime="2m", grace="10m")

    async def story():
        world.submit(Work(), resources=NOWHERE, client="fire-and-forget")
        await world.until(lambda: world.head.has_closed, 700)

    info = world.run(story).cluster.info()
    assert (sizes(world), info.cause, info.failed_tasks) == ([1], "tasks failed", (*world.work,))


def test_a_task_that_can_never_run_does_not_make_an_adaptive_pool_grow(world):
    world = world(nworkers=0)

    async def story():
        await world.scale(0, 3)
        world.submit(*[Work()] * 50, resources=NOWHERE)
        await asyncio.sleep(600)
        assert world.running() == []

    assert len(world.run(story).jobs) == 1  # by which it has learnt what its workers have


def test_scaled_to_nothing_one_node_stays_for_the_results_and_says_so(world):
    world = world(nworkers=3, walltime="30m")

    async def story():
        keys = world.submit(*[Work()] * 3)
        await world.finish_work()
        await world.scale(0)
        await asyncio.sleep(60)
        assert [job.launch.nodes for job in world.running()] == [1]
        assert "keeps its 1 node only to hold 3 results" in world.notices()
        world.head.client_releases_keys(keys, "driver", "done")
        await world.until(lambda: not world.running(), 30)

    assert world.run(story).starts.total() == 3


@pytest.mark.parametrize("seed", range(SEEDS))
def test_idle_nodes_are_bounded_and_the_outcome_is_that_of_the_tasks(world, seed):
    dice = random.Random(seed)
    keywords = dice.choice([{}, {"memory": ["1G", "2G"]}, {"tasks_max": 3}])
    pools = dice.choice([[None], ["simulate", "post"]])
    if pools[0]:
        keywords["pools"] = {name: {} for name in pools}
    nodes, walltime = dice.randint(1, 3), 300
    world = world(nworkers=nodes, walltime="5m", grace="20m", **keywords)
    is_disturbed = dice.random() < 0.5
    ending = dice.choice(["lost driver", "close_when_done", "drain"])

    async def story():
        for pool in pools:
            if dice.random() < 0.4:
                await world.scale(0, nodes, pool=pool or "default")
        for _ in range(dice.randint(3, 10)):
            shape, is_nested = dice.choice([None, Shape(1), Shape(nodes)]), dice.random() < 0.5
            work = Work(dice.choice([5, 40]), 1, dice.random() < 0.1, shape, is_nested=is_nested)
            client = dice.choice(["driver", "fire-and-forget"])
            world.submit(work, pool=dice.choice(pools), client=client)
        if dice.random() < 0.3:
            world.submit(Work(), resources=NOWHERE, client="fire-and-forget")
        await asyncio.sleep(dice.choice([10, 60]))
        if world.running() and is_disturbed:
            dice.choice(world.running()).end("preempted", status=143, signal="TERM")
        if ending == "close_when_done":
            await world.order("finish", Order())
        if ending == "drain":
            await world.order("drain", StopOrder("the test"))
        await world.until(lambda: world.head.has_closed, 3 * 3600)

    info = world.run(story).cluster.info()
    busy = sum(world.work[key].seconds * times for key, times in world.starts.items())
    # While there is work, all that was ordered; then what is left of a walltime, twice; and a node.
    most = len(pools) * (nodes * (busy + 2 * walltime) + walltime)
    assert world.node_seconds <= most, world.notices()
    went_well = all(world.finishes[key] and not work.fails for key, work in world.work.items())
    if ending == "drain":  # which leaves tasks that have not started
        went_well = all(world.finishes[key] and not world.work[key].fails for key in +world.starts)
        assert info.cause == "tasks failed" or went_well or is_disturbed
        assert info.cause == "stopped" or not went_well or is_disturbed
    else:
        assert info.cause == ("finished" if went_well else "tasks failed")


def test_a_lost_clients_futures_buy_no_job_and_hold_the_cluster_only_for_grace(world):
    world = world(walltime="4m", grace="10m")

    async def story():
        await world.scale(1, 3)
        await world.until(world.running)
        world.submit(*[Work(60)] * 20)
        world.head.remove_client("driver")
        await world.until(lambda: world.head.has_closed, 620)

    info = world.run(story).cluster.info()
    assert (sizes(world), world.finishes.total(), info.cause) == ([1], 3, "tasks failed")
    assert "A client was lost, and its 20 futures can be had until" in world.notices_at_end


def test_a_lost_clients_tasks_that_were_handed_over_may_finish_after_grace(world):
    world = world(grace="1m")

    async def story():
        keys = world.submit(*[Work(60)] * 4)
        world.head.client_desires_keys(keys, "fire-and-forget")
        world.head.remove_client("driver")
        await world.until(lambda: world.head.has_closed, 900)

    assert (world.run(story).cluster.info().cause, world.finishes.total()) == ("finished", 4)


def test_tasks_that_were_handed_over_and_then_cancelled_fail_the_run(world):
    world = world(pools={"simulate": {}, "post": {}})

    async def story():
        world.submit(*[Work()] * 5, pool="post", client="fire-and-forget")
        await world.order("finish", Order())
        await world.until(world.finishes.total)
        await world.scale(0, pool="post", stopped_by="the test")
        await world.until(lambda: world.head.has_closed, 60)

    assert world.run(story).cluster.info().cause == "tasks failed"


def test_a_cluster_that_outlives_its_script_has_not_succeeded(world):
    world = world(grace="1m")

    async def story():
        await world.order("script", ScriptOrder("camp.py"))
        await world.until(lambda: world.head.has_closed, 100)

    outcome = world.run(story).record.launches()[0].outcome()
    assert outcome.cause == "script failed" and "ended before camp.py had" in outcome.summary


def test_scaled_to_nothing_its_results_are_dropped_with_a_notice_at_the_walltime(world):
    world = world(walltime="5m")

    async def story():
        (key,) = world.submit(Work())
        await world.finish_work()
        await world.scale(0)
        await world.until(lambda: key not in world.head.tasks, 300)

    assert "1 result had to go" in world.run(story).notices_at_end
