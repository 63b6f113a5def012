"""Tasks in processes of their own, against HyperQueue."""

import json
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .trials import Figures, in_new_process, interleave, judge, middle, output, show, until

CORES, PROGRAMS, FUNCTIONS, PEERS_FUNCTIONS = 2, 1000, 1000, 100
SLEEPERS, SLEEPER_CORES, SLEEPER_SECONDS = 2000, (1, 1, 1, 2, 2, 4), (0.5, 2.5)
NODES, CORES_OF_NODE = 2, 16
PROGRAM, FUNCTION, STEPS, IN_USE = "`true`, ms", "empty function, ms", "steps", "cores in use"


def _milliseconds_each(run: Callable[[int], object], tasks: int) -> float:
    run(2 * CORES)  # which starts the processes that stay
    began = time.perf_counter()
    run(tasks)
    return 1000 * (time.perf_counter() - began) / tasks


def _steps_of(job: str) -> int:
    return len(output("sacct", "--noheader", "--parsable2", f"--jobs={job}").splitlines())


def ours() -> Figures:
    from distributed import Client

    from mpicluster import MPICluster, mpi, task

    size = {"cpus_per_task": CORES, "memory": "8G"}
    with MPICluster.slurm(None, "compute", **size) as cluster, Client(cluster) as client:
        cluster.wait()
        job, nothing = str(cluster.info().job_id), task(lambda number: None)

        def programs(tasks: int) -> None:
            client.gather(client.map(mpi.run, [["true"]] * tasks, ranks=1, pure=False))

        def functions(tasks: int) -> None:
            client.gather(client.map(nothing, range(tasks), pure=False))

        until(lambda: _steps_of(job) == 3)  # the job, its script, and the workers' step
        figures = {
            PROGRAM: _milliseconds_each(programs, PROGRAMS),
            FUNCTION: _milliseconds_each(functions, FUNCTIONS),
        }
        return figures | {STEPS: _steps_of(job) - 3}


def in_peers_job(path: str) -> None:
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    with LocalCluster(worker_config=WorkerConfig(cores=CORES)) as cluster:
        client = cluster.client()

        def run(add: Callable[[Job], object], tasks: int) -> None:
            job = Job()
            for _ in range(tasks):
                add(job)
            client.wait_for_jobs([client.submit(job)])

        # It is spared its two files for each task.
        programs = partial(run, lambda job: job.program(["true"], stdout=None, stderr=None))
        functions = partial(run, lambda job: job.function(lambda: None, stdout=None, stderr=None))
        figures = {
            PROGRAM: _milliseconds_each(programs, PROGRAMS),
            FUNCTION: _milliseconds_each(functions, PEERS_FUNCTIONS),
        }
    Path(path).write_text(json.dumps(figures))


def peers() -> Figures:
    from .contenders import in_batch_job

    return in_batch_job(in_peers_job, CORES)


def sleepers() -> Figures:
    """Only the sleeping counts as use: not the starts, nor the wait for the last task."""
    from distributed import Client

    from mpicluster import MPICluster, task

    draw = random.Random(0)
    sizes = [(draw.choice(SLEEPER_CORES), draw.uniform(*SLEEPER_SECONDS)) for _ in range(SLEEPERS)]
    sleep = {cores: task(time.sleep, cores=cores) for cores in SLEEPER_CORES}
    size = {"nworkers": NODES, "cpus_per_task": CORES_OF_NODE, "memory": "8G"}
    with MPICluster.slurm(None, "compute", **size) as cluster, Client(cluster) as client:
        cluster.wait()
        began = time.perf_counter()
        client.gather([client.submit(sleep[cores], seconds) for cores, seconds in sizes])
        took = time.perf_counter() - began
    used = sum(cores * seconds for cores, seconds in sizes)
    return {IN_USE: used / (NODES * CORES_OF_NODE * took), "seconds": took}


def measure(repeats: int) -> None:
    trials = {
        "mpicluster": partial(in_new_process, ours),
        "HyperQueue": partial(in_new_process, peers),
    }
    results = interleave(trials, repeats)
    show(f"Time for each task, on {CORES} cores", results)
    own, others = (partial(middle, results, name) for name in trials)
    judge("A program, over HyperQueue's", own(PROGRAM) / others(PROGRAM), at_most=2)
    judge("A function, over HyperQueue's", own(FUNCTION) / others(FUNCTION), at_most=0.05)
    judge("Steps for them", own(STEPS), at_most=0)

    packed = in_new_process(sleepers)
    show(f"{SLEEPERS:,} tasks on {NODES} x {CORES_OF_NODE} cores", {"mpicluster": [packed]})
    judge("Cores in use", packed[IN_USE], at_least=0.95)
