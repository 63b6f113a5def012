"""MPI tasks across two nodes of each system, with each MPI."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import dask.array
import mpi_libraries
import mpi_tasks
import numpy
import pytest
import systems
from distributed import Client
from mpi_tasks import are_gone, let_go, started, waiting
from support import until

from mpicluster import InvalidRequest, mpi


def saving(name):
    """Like `waiting`, and saves its state at SIGTERM, unless that is cut short. Rank 3 is slow."""
    *shell, script = waiting(name)
    seconds = "$((${PMIX_RANK:-$PMI_RANK} / 3)).3"
    return [*shell, f"trap 'sleep {seconds} && touch saved-{name}-$$; exit 0' TERM; {script}"]


#: Without a batch system, the suite would otherwise end waiting for this one.
SYSTEMS = [pytest.param(n, marks=[pytest.mark.long] * (n == "local")) for n in systems.NAMES]


@pytest.mark.parametrize("library", mpi_libraries.COMPILERS)
@pytest.mark.parametrize("system", SYSTEMS, indirect=True)
def test_programs_functions_and_blocks_run_and_a_failure_costs_one_task(system, library, need):
    model, env = mpi_libraries.build_model(library, need), mpi_libraries.environment(library)
    cluster = system.start(nworkers=2, cpus_per_task=2, memory="2G", env=env)
    client = Client(cluster)
    cluster.wait()
    workers = client.run(os.getpid)
    kept = client.scatter("data", broadcast=True)

    def result(function, *args, **kwargs):
        return client.submit(function, *args, **kwargs, pure=False).result()

    assert result(mpi.run, [model], ranks=3).stdout == "3 ranks, sum 3\n"
    if library == "Open MPI":  # a program gets the launcher of its own MPI
        foreign = mpi_libraries.build_model("MPICH", need)
        assert result(mpi.run, [foreign], ranks=3).stdout == "3 ranks, sum 3\n"
    assert result(subprocess.check_output, [model]) == b"1 ranks, sum 0\n"
    mpirun = [mpi_libraries.MPIRUNS[library], "-n", "4", model]
    assert result(subprocess.check_output, mpirun) == b"4 ranks, sum 6\n"
    with pytest.raises(InvalidRequest, match=r"needs 5 cores .* has 4 cores"):
        result(mpi.run, [model], ranks=5)

    for how, status, words in [
        ("segfault", -signal.SIGSEGV, "rank 1 was killed by SIGSEGV"),
        ("abort", 5, "MPI_Abort with code 5|rank 1 exited with status 5"),
    ]:
        with pytest.raises(subprocess.CalledProcessError, match=words) as raised:
            result(mpi.run, [model, how], ranks=2, nodes=2)
        assert raised.value.returncode == status
        assert how == "abort" or "the model is about to segfault" in raised.value.stderr

    describe = mpi.function(mpi_tasks.describe, ranks=2, nodes=2)
    ranks = result(describe)
    assert [(one["rank"], one["sum"]) for one in ranks] == [(0, 1), (1, 1)]
    assert len({one["host"] for one in ranks}) == (1 if system.name == "local" else 2)
    assert result(lambda: describe()) == ranks  # the same processes
    with pytest.raises(mpi_tasks.Diverged) as raised:
        result(mpi.function(mpi_tasks.fail, ranks=2, nodes=2), "raise")
    assert raised.value.rank == 1
    until(lambda: are_gone(one["pid"] for one in ranks))

    # The blocks lie on the nodes in turn, and neither they nor their results move.
    homes = 2 * list(workers)
    blocks = [client.scatter(numpy.full(3, 2.0 * k), workers=[homes[k]]) for k in range(4)]
    array = dask.array.concatenate([dask.array.from_delayed(b, (3,), float) for b in blocks])
    anomaly = mpi.map_blocks(mpi_tasks.anomaly, array).persist()
    assert anomaly[::3].compute().tolist() == [-3, -1, 1, 3]
    holders = client.who_has(anomaly)
    assert [holders[key] for key in anomaly.__dask_keys__()] == [(home,) for home in homes]

    cancelled = client.submit(mpi.run, saving("cancelled"), ranks=4)
    pids = until(lambda: started("cancelled", 4))
    cancelled.cancel()
    until(lambda: are_gone(pids))
    assert len(list(Path().glob("saved-cancelled-*"))) == 4
    assert (client.run(os.getpid), kept.result()) == (workers, "data")

    # A task is run again when a worker of its ranks is lost: its own, or the other.
    survivor = client.submit(mpi.run, waiting("lost"), ranks=4)
    pids = until(lambda: started("lost", 4))
    (own,) = (address for address, keys in client.processing().items() if keys)
    (other,) = workers.keys() - {own}
    os.kill(workers[own if library == "MPICH" else other], signal.SIGKILL)
    until(lambda: are_gone(pids) and set(started("lost", 4)).isdisjoint(pids))
    let_go("lost")
    assert survivor.result().returncode == 0

    # The cluster's end leaves the ranks time to save their state, also the slowest.
    last = client.submit(mpi.run, saving("last"), ranks=4)  # noqa: F841
    pids = until(lambda: started("last", 4))
    cluster.close()
    until(lambda: are_gone(pids))
    assert len(list(Path().glob("saved-last-*"))) == 4


@pytest.mark.parametrize("system", ["flux", "gridengine", "pbs", "slurm"], indirect=True)
def test_inside_an_allocation_ranks_span_its_nodes_and_end_with_the_cluster(system):
    Path("inside.py").write_text(f"""
import socket, time
from pathlib import Path
from distributed import Client
from mpicluster import MPICluster, mpi
with MPICluster.allocation() as cluster, Client(cluster) as client:
    cluster.wait()
    hosts = client.submit(mpi.function(socket.gethostname, ranks=2, nodes=2)).result()
    last = client.submit(mpi.run, {waiting("last")}, ranks=2, nodes=2)
    while not Path("close").exists():
        time.sleep(0.1)
Path("hosts").write_text(" ".join(set(hosts)))
""")
    place = f"cd {Path.cwd()}; export PATH={os.environ['PATH']} MPICLUSTER_HOME=$PWD/home"
    script = f"{place}; {sys.executable} inside.py >log 2>&1; touch done; sleep 600"
    job_id = system.own(system.submit_two_nodes(script))
    pids = until(lambda: started("last", 2) or Path("done").exists())
    Path("close").touch()
    until(Path("done").exists)
    assert Path("hosts").exists(), Path("log").read_text()
    assert len(Path("hosts").read_text().split()) == 2
    until(lambda: are_gone(pids))
    assert system.has_job(job_id)
