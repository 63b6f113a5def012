"""Where a task may run, by what it needs."""

from head.world import Work


def test_a_task_stays_where_its_shuffle_pins_it_whatever_it_needs(world):
    world = world(nworkers=2, memory=["1G", "2G"])

    async def story():
        (key,) = world.submit(Work(100))
        await world.until(lambda: len(world.head.workers) == 2)
        head, task = world.head, world.head.tasks[key]
        worker = next(iter(head.workers.values()))
        head.supervisor.pools["default"].retried_tasks.add(task)
        assert head.valid_workers(task) == set()
        head.plugins["shuffle"]._set_restriction(task, worker.address)
        assert head.valid_workers(task) == {worker}
        head.plugins["shuffle"]._unset_restriction(task)
        assert head.valid_workers(task) == set()

    world.run(story)
