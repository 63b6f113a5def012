"""Ladders on real Slurm."""

import itertools
import os
import signal
from pathlib import Path

import dask.array
import pytest
import tasks
from distributed import Client, get_worker
from distributed.shuffle._exceptions import P2PConsistencyError
from support import cli, driver, ended, fake_command, onlooker, until
from systems import output

from mpicluster import AttemptsExhausted, ClusterFailed
from mpicluster.head.groups import policy

UNWATCHED = {"DASK_DISTRIBUTED__WORKER__MEMORY__TERMINATE": "False"}


def megabytes(cluster):
    return [attempt.resources.memory // 2**20 for attempt in cluster.attempts]


def test_slurms_memory_kill_is_retried_and_shown_everywhere(slurm, capfd):
    cluster = slurm.start(memory=["400M", "1500M"], cpus_per_task=2, env=UNWATCHED)
    client = Client(cluster)
    innocent = client.submit(tasks.wait_for, "large is done")
    large = client.submit(tasks.fill_memory, 600, "large is done")
    assert client.gather([large, innocent]) == [600, "large is done"]

    first, second = cluster.attempts
    assert "exceeded memory limit" in first.log.read_text()
    words = (
        f"job {first.job} ran out of memory at 400M; "
        f"retrying as job {second.job} with memory=1500M (attempt 2 of 6)"
    )
    assert capfd.readouterr().err.count(words) == 1
    for shown in (repr(cluster), cluster._repr_html_(), cli("status").stdout):
        assert words in shown


def test_tasks_max_hands_the_large_job_back_and_nothing_is_computed_twice(slurm):
    cluster = slurm.start(memory=["400M", "1500M"], tasks_max=[100, 1])
    client = Client(cluster)
    large = client.submit(tasks.fill_memory, 400, "large")
    assert large.result() == 400
    until(lambda: len(cluster.attempts) == 3 and cluster.attempts[1].state == "ended")
    assert megabytes(cluster) == [400, 1500, 400]
    assert slurm.state(cluster.attempts[1].job) == "COMPLETED"
    assert client.submit(abs, large).result() == 400
    assert Path("large").read_text() == "400\n"
    assert cluster.info().pools[0].retries == 0


def test_tasks_max_counts_tasks_and_keeps_their_results(slurm):
    cluster = slurm.start(tasks_max=4)
    client = Client(cluster)
    notes = [client.submit(tasks.note, "ran", number) for number in range(10)]
    assert client.gather(notes) == list(range(10))
    assert sorted(map(int, Path("ran").read_text().split())) == list(range(10))
    assert len(cluster.attempts) == 3


def test_two_large_tasks_do_not_take_turns_at_losing_each_others_result(local):
    cluster = local.start(memory=["400M", "1500M"], tasks_max=[100, 1])
    client = Client(cluster)

    def large(number):
        if get_worker().memory_manager.memory_limit < 600 * 2**20:
            os.kill(os.getpid(), signal.SIGKILL)
        return number

    first = client.submit(large, 1)
    until(lambda: len(cluster.attempts) == 3 and cluster.attempts[1].state == "ended")
    second = client.submit(large, 2)
    until(lambda: len(cluster.attempts) > 3 and cluster.attempts[3].state == "ended")
    assert client.gather([first, second]) == [1, 2]
    assert megabytes(cluster) == [400, 1500, 400, 1500, 400]


def test_a_spent_group_works_on_while_its_successor_cannot_start(slurm):
    cluster = slurm.start(queue="closed", tasks_max=2, head_options={"queue": "compute"})
    first = until(lambda: cluster.attempts and cluster.attempts[0].job)
    output("scontrol", "update", f"JobId={first}", "Partition=compute")
    client = Client(cluster)
    client.run_on_scheduler(lambda: setattr(policy, "HANDOVER_PATIENCE", 2))
    notes = [client.submit(tasks.note, "ran", number) for number in range(7)]
    assert client.gather(notes) == list(range(7))
    assert [attempt.state for attempt in cluster.attempts] == ["running", "queued"]

    output("scontrol", "update", f"JobId={cluster.attempts[1].job}", "Partition=compute")
    until(lambda: cluster.attempts[0].state == "ended")
    assert client.gather(notes) == list(range(7))
    assert len(Path("ran").read_text().split()) == 7


def test_a_shuffle_survives_a_retry(local):
    def greedy(block, block_id):
        tasks.fill_memory(750 if block_id == (0, 2) else 0)
        return block

    cluster = local.start(memory=["800M", "2G"], cpus_per_task=2, processes=2)
    columns = dask.array.ones((40, 40), chunks=(5, 40)).rechunk((40, 5), method="p2p")
    rows = columns.map_blocks(greedy, meta=columns._meta).rechunk((5, 40), method="p2p")
    assert Client(cluster).compute(rows.sum()).result() == 1600
    assert megabytes(cluster) == [800, 2048]


@pytest.mark.parametrize("faults", [1, 10])
def test_a_shuffle_whose_barrier_meets_a_stale_input_starts_again_a_few_times(local, faults):
    def sabotage(dask_worker):
        plugin = dask_worker.plugins["shuffle"]
        barrier, tries = plugin.barrier, itertools.count()

        def stale(*arguments):
            if next(tries) < faults:
                raise P2PConsistencyError("No active shuffle")
            return barrier(*arguments)

        plugin.barrier = stale

    client = Client(local.start())
    client.run(sabotage)
    columns = dask.array.ones((40, 40), chunks=(5, 40)).rechunk((40, 5), method="p2p")
    total = client.compute(columns.sum())
    if faults == 1:
        assert total.result() == 1600
    else:
        assert isinstance(total.exception(), P2PConsistencyError)


def test_a_ladder_that_only_repeats_itself_restarts_in_place(slurm):
    cluster = slurm.start(memory="400M", max_retries=5)

    def greedy_four_times():
        tasks.note("tries")
        return tasks.fill_memory(400 if len(Path("tries").read_text().split()) < 5 else 1)

    assert Client(cluster).submit(greedy_four_times).result() == 1
    assert len(cluster.attempts) == 1
    assert (
        "retrying in place with the same resources (attempt 5 of 6)" in cluster.info().notices[-1]
    )


def test_when_attempts_run_out_the_guilty_task_fails_and_the_rest_goes_on(slurm):
    cluster = slurm.start(memory=["400M", "500M"], max_retries=1)
    client = Client(cluster)
    hopeless = client.submit(tasks.fill_memory, 500, key="hopeless", priority=1)
    dependent, others = client.submit(abs, hopeless), client.map(abs, range(-5, 0))
    for future in (hopeless, dependent):
        with pytest.raises(AttemptsExhausted, match=r"(?s)fill_memory\(500\).*400M.*500M"):
            future.result()
    assert client.gather(others) == [5, 4, 3, 2, 1]


def test_a_killed_rank_is_retried_and_a_users_scancel_is_not(slurm):
    cluster = slurm.start(nworkers=2, max_retries=3)
    client = Client(cluster)
    rank = client.submit(tasks.rank_pid).result()
    waiting = client.submit(tasks.wait_for, "go", "started")
    until(Path("started").exists)
    os.kill(rank, signal.SIGKILL)
    until(lambda: len(cluster.attempts) == 2)
    Path("go").touch()
    assert waiting.result() == "go"
    assert cluster.attempts[0].cause == "crash"

    cluster.wait()
    doomed = client.submit(tasks.wait_for, "never", "started again")
    until(Path("started again").exists)
    slurm.cancel(cluster.attempts[1].job)
    with pytest.raises(ClusterFailed, match="was cancelled"):
        doomed.result()
    assert len(cluster.attempts) == 2
    cluster.scale(1)  # asking anew is what brings workers back
    assert client.submit(abs, -1).result() == 1


@pytest.mark.alone
def test_a_node_that_goes_down_is_retried_on_the_same_rung(slurm, take_down):
    cluster = slurm.start(
        memory=["500M", "1G"],
        slurm_extra="--exclude=node1",
        head_options={"slurm_extra": "--nodelist=node1"},
    )
    client = Client(cluster)
    node = client.submit(tasks.host).result()
    waiting = client.submit(tasks.wait_for, "go", "started")
    until(Path("started").exists)
    take_down(node)
    until(lambda: len(cluster.attempts) == 2)
    Path("go").touch()
    assert waiting.result() == "go"
    assert cluster.attempts[0].cause == "node failure"
    assert megabytes(cluster) == [500, 500]


@pytest.mark.long
def test_before_the_walltime_a_successor_takes_over_results_and_the_long_task(slurm):
    cluster = slurm.start(walltime=["1m", "10m"], cpus_per_task=2)
    client = Client(cluster)
    kept, scattered = client.submit(tasks.note, "early"), client.scatter(7)
    long, _program = client.submit(tasks.wait_for, "go"), client.submit(tasks.run_trapping, "state")
    until(lambda: cluster.attempts[0].state == "ended")
    Path("go").touch()
    assert client.gather([kept, scattered, long]) == ["ran", 7, "go"]
    assert Path("early").read_text() == "ran\n"
    assert Path("state").read_text().split()[:2] == ["started", "saved"]
    assert [attempt.resources.walltime for attempt in cluster.attempts] == [60, 600]
    assert cluster.attempts[0].cause == "walltime"


@pytest.mark.long
def test_clients_are_warned_before_the_heads_own_walltime(slurm, capfd):
    told = []
    with Client(slurm.start(walltime="1m")):
        until(lambda: told.append(capfd.readouterr().err) or "Save your results" in "".join(told))
    assert onlooker().status == "R"


def test_the_ladder_is_climbed_after_the_driver_is_killed(slurm):
    with driver(f"""
        import distributed, tasks
        cluster = {slurm.call(memory=["400M", "1500M"])}
        client = distributed.Client(cluster)
        gate = client.submit(tasks.wait_for, "go")
        large = client.submit(lambda _: tasks.fill_memory(400, "done"), gate)
        cluster.close_when_done()
        """):
        pass
    Path("go").touch()
    info = ended(onlooker())
    assert (info.cause, Path("done").read_text()) == ("finished", "400\n")
    assert megabytes(onlooker()) == [400, 1500]
    assert not any(slurm.has_job(job.job) for job in info.jobs)


def test_a_group_that_cannot_start_is_not_retried(slurm):
    cluster = slurm.start(
        max_retries=3, job_extra="echo bad; exit 3", head_options={"job_extra": []}
    )
    with pytest.raises(ClusterFailed, match=r"(?s)could not start.*bad"):
        Client(cluster)
    assert len(ended(cluster).attempts) == 1


def test_where_jobs_may_not_submit_jobs_the_remedy_is_named_and_works(slurm, monkeypatch):
    denial = '[ "$HOSTNAME" = login ] || { echo "Access/permission denied" >&2; exit 1; }'
    fake_command(monkeypatch, "sbatch", f'{denial}; exec $REAL "$@"')
    with pytest.raises(ClusterFailed, match=r'(?s)permission denied.*head="here"'):
        Client(slurm.start(max_retries=1))
    cluster = slurm.start(max_retries=1, head="here")
    assert Client(cluster).submit(tasks.host).result().startswith("node")
    assert "10.77.0.100" in cluster.scheduler_address
    job_id = cluster.attempts[0].job
    cluster.close()
    assert slurm.state(job_id) == "COMPLETED"
