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

from mpicluster import ClusterError, InvalidRequest, mpi


def saving(name):
    """Like `waiting`, and saves its state at SIGTERM, unless that is cut short. Rank 3 is slow."""
    *shell, script = waiting(name)
    seconds = "$((${PMIX_RANK:-$PMI_RANK} / 3)).3"
    return [*shell, f"trap 'sleep {seconds} && touch saved-{name}-$$; exit 0' TERM; {script}"]


#: Where the ranks' launcher makes no difference, each system takes one MPI.
ONE_LIBRARY = pytest.mark.parametrize(
    ("system", "library"),
    [(name, "Open MPI" if name in ("gridengine", "flux") else "MPICH") for name in systems.NAMES],
    indirect=["system"],
)
#: Without a batch system, MPICH stands for all.
ALL = pytest.mark.parametrize(
    ("system", "library"),
    [
        (name, library)
        for name in systems.NAMES
        for library in (["MPICH"] if name == "local" else mpi_libraries.COMPILERS)
    ],
    indirect=["system"],
)


class Cluster:
    """Of two nodes with two cores, and with the model built for its MPI."""

    def __init__(self, system, library, need):
        self.model, env = (
            mpi_libraries.build_model(library, need),
            mpi_libraries.environment(library),
        )
        self.cluster = system.start(nworkers=2, cpus_per_task=2, memory="2G", env=env)
        self.client = Client(self.cluster)
        self.cluster.wait()
        self.hosts = 1 if system.name == "local" else 2

    def result(self, function, *args, **kwargs):
        return self.client.submit(function, *args, **kwargs, pure=False).result()


@pytest.fixture
def on(system, library, need):
    return Cluster(system, library, need)


@ALL
def test_programs_and_functions_run_on_one_node_and_on_two(on, library):
    for ranks in (1, 2, 3):
        assert on.result(mpi.run, [on.model], ranks=ranks).stdout.startswith(f"{ranks} ranks")
    if on.hosts == 2:
        neighbours = on.result(mpi.run, [on.model, "count neighbours"], ranks=4)
        assert neighbours.stdout.split() == ["2"] * 4
    describe = mpi.function(mpi_tasks.describe, ranks=2, nodes=2)
    ranks = on.result(describe)
    assert [(one["rank"], one["sum"]) for one in ranks] == [(0, 1), (1, 1)]
    assert len({one["host"] for one in ranks}) == on.hosts
    assert on.result(lambda: describe()) == ranks  # the same processes
    assert on.result(subprocess.check_output, [on.model]).endswith(b"1 ranks, sum 0\n")
    mpirun = [mpi_libraries.MPIRUNS[library], "-n", "4", on.model]
    assert on.result(subprocess.check_output, mpirun) == b"4 ranks, sum 6\n"


@ALL
def test_every_bad_end_of_a_rank_fails_its_task_and_no_other(on):
    workers, kept = on.client.run(os.getpid), on.client.scatter("data", broadcast=True)
    for how, ranks, status, words in [
        ("segfault", 2, -signal.SIGSEGV, "rank 1 was killed by SIGSEGV"),
        ("abort", 2, 5, "MPI_Abort with code 5|rank 1 exited with status 5"),
        ("abort with 256", 2, None, "MPI_Abort|MPI_Finalize"),
        ("abort with 256", 1, None, "MPI_Abort|MPI_Finalize"),
        ("stop early", 2, None, "rank 1 exited without calling MPI_Finalize"),
        ("stop", 2, 1, "rank 1 exited without calling MPI_Finalize"),
        ("stop all", 2, 1, "exited without calling MPI_Finalize"),
        ("stop", 1, 1, "it exited without calling MPI_Finalize"),
    ]:
        with pytest.raises(subprocess.CalledProcessError, match=words) as raised:
            on.result(mpi.run, [on.model, how], ranks=ranks, nodes=ranks)
        assert raised.value.returncode == status or (status is None and raised.value.returncode)
        assert how == "stop all" or f"the model is about to {how}" in str(raised.value)
    with pytest.raises(ClusterError, match=r"MPI_Abort|MPI_ABORT"):
        on.result(mpi.function(mpi_tasks.abort_and_go_on, ranks=2, nodes=2))
    assert (on.client.run(os.getpid), kept.result()) == (workers, "data")


@ONE_LIBRARY
def test_a_good_end_is_one_whichever_worker_hears_of_it_first(on):
    def member():
        return [mpi.run(["true"], ranks=2, nodes=2).returncode for _ in range(5)]

    for worker in on.client.nthreads():
        assert on.client.submit(member, workers=worker, pure=False).result() == [0] * 5


@ONE_LIBRARY
def test_a_program_gets_the_launcher_of_its_own_mpi(on, library, need):
    foreign = mpi_libraries.build_model("Open MPI" if library == "MPICH" else "MPICH", need)
    assert on.result(mpi.run, [foreign], ranks=3).stdout == "3 ranks, sum 3\n"
    with pytest.raises(InvalidRequest, match=r"needs 5 cores .* has 4 cores"):
        on.result(mpi.run, [on.model], ranks=5)


@ONE_LIBRARY
def test_blocks_and_their_results_stay_on_their_nodes(on):
    homes = 2 * list(on.client.run(os.getpid))
    blocks = [on.client.scatter(numpy.full(3, 2.0 * k), workers=[homes[k]]) for k in range(4)]
    array = dask.array.concatenate([dask.array.from_delayed(b, (3,), float) for b in blocks])
    anomaly = mpi.map_blocks(mpi_tasks.anomaly, array).persist()
    assert anomaly[::3].compute().tolist() == [-3, -1, 1, 3]
    holders = on.client.who_has(anomaly)
    assert [holders[key] for key in anomaly.__dask_keys__()] == [(home,) for home in homes]


@ONE_LIBRARY
def test_a_cancel_and_the_clusters_end_leave_all_ranks_time_to_save(on):
    cancelled = on.client.submit(mpi.run, saving("cancelled"), ranks=4)
    pids = until(lambda: started("cancelled", 4))
    cancelled.cancel()
    until(lambda: are_gone(pids))
    assert len(list(Path().glob("saved-cancelled-*"))) == 4

    last = on.client.submit(mpi.run, saving("last"), ranks=4)  # noqa: F841
    pids = until(lambda: started("last", 4))
    on.cluster.close()
    until(lambda: are_gone(pids))
    assert len(list(Path().glob("saved-last-*"))) == 4


@ONE_LIBRARY
def test_the_systems_cancel_leaves_all_ranks_time_to_save(system, library, need):
    if system.name == "gridengine":
        pytest.skip("qdel sends no SIGTERM")
    on = Cluster(system, library, need)
    futures = [on.client.submit(mpi.run, saving(n), ranks=n) for n in (1, 3)]  # noqa: F841
    pids = until(lambda: started(1, 1)) + until(lambda: started(3, 3))
    system.cancel(on.cluster.job_id)
    until(lambda: are_gone(pids))
    assert len(list(Path().glob("saved-*"))) == 4


@ONE_LIBRARY
def test_a_task_runs_again_when_any_of_its_workers_is_lost(on):
    def member(name):
        try:
            return mpi.run(waiting(name), ranks=4).returncode
        except Exception:
            return "the fallback"

    for name, is_own in (("own", True), ("other", False)):
        on.client.wait_for_workers(2)
        survivor, workers = on.client.submit(member, name), on.client.run(os.getpid)
        pids = until(lambda: started(name, 4))  # noqa: B023
        (address,) = (a for a, keys in on.client.processing().items() if bool(keys) == is_own)
        os.kill(workers[address], signal.SIGKILL)
        until(lambda: are_gone(pids) and set(started(name, 4)).isdisjoint(pids))  # noqa: B023
        let_go(name)
        assert survivor.result() == 0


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
