"""From the constructor to the first result, with all workers joined."""

import os
import sys
import time
from functools import partial
from pathlib import Path

import psutil

from .trials import Figures, in_new_process, interleave, judge, middle, show, until

PEERS = ("dask_jobqueue", "dask_mpi")
SECONDS, CPU, MEMORY = "seconds", "CPU seconds", "PSS, MiB"


def cpu_seconds() -> float:
    """Of the whole machine, so that the driver, Slurm and processes that have exited all count."""
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system + times.irq + times.softirq)


def jobs_memory() -> int:
    processes = psutil.process_iter(["environ"])
    inside = [process for process in processes if "SLURM_JOB_ID" in (process.info["environ"] or ())]
    return sum(process.memory_full_info().pss for process in inside)


def trial(name: str, nodes: int, workers: int) -> Figures:
    from . import contenders

    driver_memory = psutil.Process().memory_info().rss
    began, cpu = time.perf_counter(), cpu_seconds()
    with getattr(contenders, name)(nodes, workers) as client:
        assert client.submit(abs, -1).result() == 1
        figures = {SECONDS: time.perf_counter() - began, CPU: cpu_seconds() - cpu}
        time.sleep(5)  # to be idle
        # dask-jobqueue's scheduler is in the driver.
        memory = jobs_memory() + psutil.Process().memory_info().rss - driver_memory
    return figures | {MEMORY: memory / 2**20}


def floor(nodes: int) -> Figures:
    from .contenders import batch_job

    marks = f"imported-{os.getpid()}-"
    code = f"import distributed, os; open('{marks}' + os.environ['SLURM_PROCID'], 'w')"
    began, cpu = time.perf_counter(), cpu_seconds()
    with batch_job(nodes, nodes, f'srun --mpi=none {sys.executable} -c "{code}"'):
        until(lambda: len(list(Path().glob(marks + "*"))) == nodes)
        return {SECONDS: time.perf_counter() - began, CPU: cpu_seconds() - cpu}


def measure(repeats: int) -> None:
    for nodes, workers in ((2, 8), (1, 1)):
        names = ("mpicluster", *PEERS)
        trials = {name: partial(in_new_process, trial, name, nodes, workers) for name in names}
        results = interleave(trials | {"floor": partial(in_new_process, floor, nodes)}, repeats)
        show(f"Start of {nodes} x {workers}", results)
        of = partial(middle, results)
        share = {
            key: of("mpicluster", key) / min(of(p, key) for p in PEERS) for key in (SECONDS, CPU)
        }
        judge("Time, of the faster peer's", share[SECONDS], at_most=0.33 if workers > 1 else 1)
        if workers > 1:
            judge("Time, of the floor", of("mpicluster", SECONDS) / of("floor", SECONDS), at_most=2)
            judge("CPU, of the lighter peer's", share[CPU], at_most=0.25)
            memory = of("mpicluster", MEMORY) / of("dask_jobqueue", MEMORY)
            judge("Memory, of dask-jobqueue's", memory, at_most=0.5)
