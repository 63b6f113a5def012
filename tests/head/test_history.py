"""The log of tasks, as the head writes it and a driver reads it."""

import asyncio
import errno

from head.world import Work

from mpicluster.head.tasks import history
from mpicluster.jobs import task_records
from mpicluster.store import task_log


def read(world):
    return task_records.read(world.cluster._tracker.look()._replace(head=_Unheard))


class _Unheard:
    """As if the head could not be called."""

    beat = 0


def states(world):
    return [(record.attempt, record.state) for record in read(world).records]


def test_a_task_shows_as_running_and_then_as_done(world):
    world = world()

    async def story():
        world.submit(Work(60))
        await world.until(lambda: states(world) == [(1, "running")], 30)
        await world.finish_work()

    (record,) = read(world.run(story)).records
    assert (record.state, round(record.seconds), record.job, record.node) == (
        "done",
        60,
        "2",
        "node0",
    )


def test_each_attempt_on_a_ladder_has_its_record(world):
    world = world(memory=["1G", "2G"], max_retries=1)

    async def story():
        world.submit(Work(memory=2))
        await world.finish_work()
        world.submit(Work(memory=3))
        await world.finish_work()

    records = read(world.run(story)).records
    assert [(r.attempt, r.state, r.job) for r in records[:2]] == [
        (1, "cut short", "2"),
        (2, "done", "3"),
    ]
    assert records[0].error == "its worker ran out of memory"
    last = [record for record in records if record.call == "task(1)"][-1]
    assert last.state == "failed" and "Task task(1) failed (out of memory)" in last.error


def test_only_the_attempt_that_ended_with_its_job_has_the_jobs_cause(world):
    world = world(max_retries=3)

    async def story():
        world.submit(Work(200))
        await world.until(lambda: states(world) == [(1, "running")])
        (job,) = world.running()
        job.workers[0].crash()
        await asyncio.sleep(100)
        job.end("preempted", status=143)
        await world.finish_work()

    crashed, preempted, _ = read(world.run(story)).records
    assert crashed.error == "its worker was lost"
    assert preempted.error.startswith("job 2 was preempted")


def test_what_runs_at_the_end_is_cut_short(world):
    world = world()

    async def story():
        world.submit(Work(600))
        await asyncio.sleep(60)

    (record,) = read(world.run(story)).records
    assert (record.state, record.error) == ("cut short", "the cluster was stopped by the test")


def test_beyond_the_cap_only_quick_successes_go_without_a_record(world, monkeypatch):
    monkeypatch.setattr(history, "CAP", 3)
    world = world()

    async def story():
        world.submit(*[Work(0.01)] * 10)
        await world.finish_work()
        world.submit(Work(0.01, fails=True), Work(20))
        await world.finish_work()

    found = read(world.run(story))
    assert sorted(record.state for record in found.records) == ["done"] * 4 + ["failed"]
    assert found.beyond_cap["task"].tasks == 7


def test_a_full_disk_stops_no_work_and_loses_no_record(world, monkeypatch):
    world, append = world(), task_log.Writer.append

    def half_written(writer, events):
        with open(writer._path, "ab") as file:
            file.write(b'["attempt", "tas')
        monkeypatch.setattr(task_log.Writer, "append", full)
        full()

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    async def story():
        monkeypatch.setattr(task_log.Writer, "append", half_written)
        world.submit(*[Work()] * 5)
        await world.finish_work()
        assert states(world) == []
        monkeypatch.setattr(task_log.Writer, "append", append)

    assert states(world.run(story)) == [(1, "done")] * 5
    assert world.notices_at_end.count("The record of tasks cannot be written") == 1
