"""MPI tasks, against executorlib, the bare launcher and Dask's own map_blocks."""

import json
import random
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from .trials import Figures, in_new_process, interleave, judge, middle, show, until

RANKS, WARM_CALLS, LAUNCHES = 4, 50, 5
MEMBERS, MEMBER_RANKS, MEMBER_SECONDS = 200, (1, 2, 4, 8), (2, 6)
NODES, CORES = 2, 16
PROGRAM = [sys.executable, "-c", "from mpi4py import MPI; MPI.COMM_WORLD.Barrier()"]
WARM, COLD, LAUNCH, EMPTY = "warm call, ms", "cold call, s", "program, s", "empty task, ms"
OURS, DASKS, IN_USE = "mpi.map_blocks, s", "Dask's map_blocks, s", "cores in use"


def _seconds(action: Callable[[], object], times: int = 1) -> float:
    def once() -> float:
        began = time.perf_counter()
        action()
        return time.perf_counter() - began

    return median(once() for _ in range(times))


def _function() -> Callable[[int], int]:
    """Pickled by value, so that no contender's ranks import the benchmarks."""

    def with_rank(number: int) -> int:
        from mpi4py import MPI

        return number + MPI.COMM_WORLD.rank

    return with_rank


def _calls(submit: Callable[[int], list[int]]) -> Figures:
    def call() -> None:
        number = random.randrange(2**60)
        assert submit(number) == [number + rank for rank in range(RANKS)]

    return {COLD: _seconds(call), WARM: 1000 * _seconds(call, WARM_CALLS)}


def ours() -> Figures:
    import dask.array
    import numpy
    from distributed import Client, wait

    from mpicluster import MPICluster, mpi

    size = {"cpus_per_task": RANKS, "memory": "12G"}
    with MPICluster.slurm(None, "compute", **size) as cluster, Client(cluster) as client:
        cluster.wait()
        function = mpi.function(_function(), ranks=RANKS)
        figures = _calls(lambda number: client.submit(function, number).result())
        program = partial(client.submit, mpi.run, PROGRAM, ranks=RANKS, pure=False)
        figures[LAUNCH] = _seconds(lambda: program().result(), LAUNCHES)
        empty = partial(client.submit, abs, -1, pure=False)
        figures[EMPTY] = 1000 * _seconds(lambda: empty().result(), WARM_CALLS)
        array = dask.array.arange(2**27, chunks=2**27 // RANKS, dtype=float).persist()
        wait(array)
        for name, lazy in [
            (OURS, mpi.map_blocks(lambda block: block, array)),
            (DASKS, array.map_blocks(numpy.copy)),
        ]:
            seconds = []
            for _ in range(4):  # the first starts the world
                began = time.perf_counter()
                wait(result := lazy.persist())
                seconds.append(time.perf_counter() - began)
                assert result[-1].compute() == 2**27 - 1
                client.cancel(result)
                until(lambda: sum(map(len, client.has_what().values())) == RANKS)
            figures[name] = median(seconds[1:])
    return figures


def in_peers_job(path: str) -> None:
    from executorlib import SlurmJobExecutor

    function = _function()
    options = {"max_workers": 1, "block_allocation": True, "pmi_mode": "pmi2"}
    with SlurmJobExecutor(resource_dict={"cores": RANKS}, **options) as executor:
        figures = _calls(lambda number: executor.submit(function, number).result())
    # Only now, as executorlib's idle ranks spin and would slow it.
    srun = ["srun", "--mpi=pmi2", "--overlap", "--mem=0", f"--ntasks={RANKS}"]
    figures[LAUNCH] = _seconds(lambda: subprocess.run([*srun, *PROGRAM], check=True), LAUNCHES)
    Path(path).write_text(json.dumps(figures))


def peers() -> Figures:
    from .contenders import in_batch_job

    return in_batch_job(in_peers_job, RANKS, "export MPIR_CVAR_CH4_NETMOD=ofi")


def ensemble() -> Figures:
    """Only the sleeping counts as use: not the launches, nor the wait for the last member."""
    from distributed import Client

    from mpicluster import MPICluster, mpi

    draw = random.Random(0)
    members = [(draw.choice(MEMBER_RANKS), draw.uniform(*MEMBER_SECONDS)) for _ in range(MEMBERS)]
    size = {"nworkers": NODES, "cpus_per_task": CORES, "memory": "8G"}
    with MPICluster.slurm(None, "compute", **size) as cluster, Client(cluster) as client:
        cluster.wait()
        run = partial(client.submit, mpi.run)
        took = _seconds(lambda: client.gather([run(["sleep", s], ranks=n) for n, s in members]))
    return {IN_USE: sum(n * s for n, s in members) / (NODES * CORES * took), "seconds": took}


def measure(repeats: int) -> None:
    peer = "executorlib, and a bare srun"
    trials = {"mpicluster": partial(in_new_process, ours), peer: partial(in_new_process, peers)}
    results = interleave(trials, repeats)
    show(f"{RANKS} ranks on one node; 1 GiB in {RANKS} blocks", results)
    members = in_new_process(ensemble)
    show(f"{MEMBERS} members on {NODES} x {CORES} cores", {"mpicluster": [members]})

    own, others = (partial(middle, results, name) for name in trials)
    judge("A warm call, over executorlib's", own(WARM) / others(WARM), at_most=0.7)
    judge("mpi.run, over the bare launcher", own(LAUNCH) / others(LAUNCH), at_most=1.2)
    judge("mpi.map_blocks, over Dask's of numpy.copy", own(OURS) / own(DASKS), at_most=4)
    judge("Cores in use", members[IN_USE], at_least=0.9)
