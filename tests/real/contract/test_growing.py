"""Ladders and scaling: the same on every batch system."""

import tasks
from distributed import Client
from support import until


def test_a_task_that_needs_more_memory_climbs_the_ladder(system):
    cluster = system.start(memory=["500M", "1500M"])
    client = Client(cluster)
    large, small = client.submit(tasks.fill_memory, 450), client.map(abs, range(5))
    assert client.gather([large, *small]) == [450, 0, 1, 2, 3, 4]

    until(lambda: cluster.attempts[0].state == "ended")
    first, second = cluster.attempts
    assert (first.cause, first.resources.memory) == ("out of memory", 500 * 2**20)
    assert (second.cause, second.resources.memory) == (None, 1500 * 2**20)
    words = f"job {first.job} ran out of memory at 500M; retrying as job {second.job} with memory="
    assert words in "".join(cluster.info().notices)
    jobs = [job.job for job in cluster.info().jobs]
    cluster.close()
    assert not any(map(system.has_job, jobs))


def test_scale_adds_a_job_and_takes_it_away_without_losing_data(system):
    cluster = system.start()
    client = Client(cluster)
    cluster.scale(2)
    cluster.wait()
    added = [name for name in client.run(tasks.worker_name).values() if "-1-" in name]
    data = client.scatter({"kept": 7}, workers=added)["kept"]

    cluster.scale(1)
    until(lambda: cluster.attempts[1].state == "ended")
    assert cluster.attempts[1].cause == "finished"
    assert not system.has_job(cluster.attempts[1].job)
    assert data.result() == 7
    assert cluster.info().nodes == 1
