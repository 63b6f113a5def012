"""Importing, and `mpicluster list`, each as a whole process."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import mpicluster
from mpicluster import MPICluster

from .counting import Counter
from .trials import Figures, interleave, judge, middle, show


def _timed(*command: str, **env: str) -> Figures:
    began = time.perf_counter()
    subprocess.run(command, env=os.environ | env, stdout=subprocess.DEVNULL, check=True)
    return {"ms": 1000 * (time.perf_counter() - began)}


def _record(home: str, total: int) -> None:
    """A tenth are left live. They wait in a closed queue, so that they load nothing."""
    os.environ["MPICLUSTER_HOME"] = home
    for number in range(total):
        MPICluster.slurm(
            None, "closed", name="live" if number < total / 10 else "ended", grace=None
        )
        if number % 100 == 99 or number == total - 1:
            mpicluster.stop(name="ended")


def measure(repeats: int) -> None:
    few, many = str(Path("few").absolute()), str(Path("many").absolute())
    try:
        _record(few, 10)
        _record(many, 1000)
        time.sleep(45)  # for Slurm to purge the cancelled jobs
        _measure(5 * repeats, few, many)
    finally:
        for os.environ["MPICLUSTER_HOME"] in (few, many):
            mpicluster.stop(all=True)


def _measure(repeats: int, few: str, many: str) -> None:
    imports = ["import distributed", "import mpicluster", "from mpicluster import MPICluster"]
    trials = {code: partial(_timed, sys.executable, "-c", code) for code in imports}
    trials["list, 10 recorded"] = partial(_timed, "mpicluster", "list", MPICLUSTER_HOME=few)
    trials["list, 1,000 recorded"] = partial(_timed, "mpicluster", "list", MPICLUSTER_HOME=many)
    results = interleave(trials, repeats)
    show("Command", results)
    ms = {name: middle(results, name, "ms") for name in results}
    for name in ("import mpicluster", "list, 10 recorded"):
        judge(f"{name}, of import distributed", ms[name] / ms["import distributed"], at_most=0.25)
    judge("list of 1,000, of 10", ms["list, 1,000 recorded"] / ms["list, 10 recorded"], at_most=3)
    counter = Counter("list")
    _timed("mpicluster", "list", MPICLUSTER_HOME=many, **counter.environment)
    judge("Its queries", counter.calls, at_most=1)
