"""Where the job's CPUs are really its own, and the kernel kills for memory."""

import os
import sys

import pytest
from distributed import Client
from mpi_tasks import let_go, started, waiting
from support import until

from mpicluster import AttemptsExhausted, mpi, task

#: It allocates too fast to be seen before the kernel acts.
GREEDY = [sys.executable, "-c", "block = b'x' * (900 * 2**20)"]


def own_cpus():
    return os.sched_getaffinity(0)


@pytest.fixture
def client(start):
    return Client(start(cpus_per_task=2, memory="2G", env={"OMP_PROC_BIND": "spread"}))


def test_each_rank_and_each_task_is_bound_to_its_own_cpus(client):
    both = client.submit(own_cpus).result()
    assert client.submit(mpi.function(own_cpus, ranks=2)).result() == [
        {cpu} for cpu in sorted(both)
    ]
    assert client.submit(task(own_cpus, cores=2)).result() == both
    assert len(client.submit(task(own_cpus)).result()) == 1


def test_ordinary_tasks_keep_off_the_cpus_of_a_task(client):
    both = client.submit(own_cpus).result()
    holder = client.submit(mpi.run, waiting("holder"), ranks=1)
    (pid,) = until(lambda: started("holder", 1))
    until(lambda: client.submit(own_cpus, pure=False).result() == both - os.sched_getaffinity(pid))
    let_go("holder")
    holder.result()
    until(lambda: client.submit(own_cpus, pure=False).result() == both)


def test_a_task_that_bursts_its_memory_fails_alone(start):
    client = Client(start(memory="700M"))
    worker = client.run(os.getpid)
    with pytest.raises(AttemptsExhausted, match="had asked for 100M"):
        client.submit(mpi.run, GREEDY, ranks=1, memory="100M").result()
    assert client.run(os.getpid) == worker


def test_ranks_that_the_kernel_kills_in_their_step_climb_the_clusters_ladder(start):
    cluster = start(cpus_per_task=2, memory=["700M", "3G"], head="here")
    assert Client(cluster).submit(mpi.run, GREEDY, ranks=2).result().returncode == 0
    assert cluster.attempts[0].cause == "out of memory"
