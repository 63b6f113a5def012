"""Counts what each process of a starting job writes to the shared file system."""

import os
from collections import Counter
from pathlib import Path

from mpicluster import MPICluster

_SPY = """
import os, sys

def spy(event, arguments):
    is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if (is_write or event == "os.mkdir") and str(arguments[0]).startswith({shared!r}):
        os.write(notes, f"{{rank}}\\n".encode())

rank = os.environ.get("PMI_RANK") or os.environ.get("PMIX_RANK") or "0"
notes = os.open({notes!r}, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
sys.addaudithook(spy)
"""


def at_start(nodes: int, processes: int) -> tuple[Counter[int], int]:
    """Files and folders made by each rank, and lines in the log, until all workers have joined."""
    folder = Path(f"writes-{nodes}").absolute()
    shared, notes = folder / "shared", folder / "notes"
    shared.mkdir(parents=True)
    (folder / "sitecustomize.py").write_text(_SPY.format(shared=str(shared), notes=str(notes)))
    job_extra = f"cd {shared}"
    env = {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}
    size = {"nworkers": nodes, "processes": processes, "cpus_per_task": processes}
    with MPICluster.local(workdir=shared, env=env, job_extra=job_extra, **size) as cluster:
        cluster.wait()
        return Counter(map(int, notes.read_text().split())), len(cluster.logs().splitlines())
