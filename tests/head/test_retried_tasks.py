import asyncio

from dask.task_spec import Task
from distributed import Scheduler

from mpicluster.head.retried_tasks import RetriedTasks


def test_a_suspect_stays_where_its_shuffle_pins_it_and_is_free_afterwards():
    async def run():
        scheduler = Scheduler(dashboard_address="127.0.0.1:0", dashboard=False)
        scheduler.http_server.stop()
        shuffle, suspects = scheduler.plugins["shuffle"], RetriedTasks(scheduler)
        task = scheduler.new_task("output", Task("output", abs, 1), "waiting")
        suspects.add(task)
        suspects.place(["one", "other"])
        assert task.worker_restrictions == {"one", "other"}

        shuffle._set_restriction(task, "one")
        suspects.place(["one", "other"])
        assert task.worker_restrictions == {"one"}
        suspects.discard("output")
        assert task.worker_restrictions == {"one"}

        shuffle._unset_restriction(task)
        assert not task.worker_restrictions

    asyncio.run(run())
