"""Ways to get a client of so many nodes and single-threaded workers on each, all joined."""

import json
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dask_jobqueue import SLURMCluster
from distributed import Client
from distributed.security import Security

from mpicluster import MPICluster
from mpicluster.net import keys

from .trials import Figures, output, until

GIB_PER_WORKER = 4
PATIENCE = 300


def ours(nodes: int, workers: int, **keywords: Any) -> MPICluster:
    size = {"cpus_per_task": workers, "processes": workers}
    memory = f"{GIB_PER_WORKER * workers}G"
    return MPICluster.slurm(None, "compute", nworkers=nodes, memory=memory, **size, **keywords)


@contextmanager
def mpicluster(nodes: int, workers: int, tls: bool = True, **more: Any) -> Iterator[Client]:
    with ours(nodes, workers, tls=tls, **more) as cluster, Client(cluster) as client:
        client.wait_for_workers(nodes * workers, PATIENCE)
        yield client


@contextmanager
def dask_jobqueue(nodes: int, workers: int, **more: Any) -> Iterator[Client]:
    size = {"cores": workers, "processes": workers, "memory": f"{GIB_PER_WORKER * workers}GiB"}
    with SLURMCluster(
        queue="compute", interface="eth0", death_timeout=PATIENCE, **size, **more
    ) as cluster:
        cluster.scale(jobs=nodes)
        with Client(cluster) as client:
            client.wait_for_workers(nodes * workers, PATIENCE)
            yield client


@contextmanager
def batch_job(nodes: int, tasks: int, script: str) -> Iterator[None]:
    size = [f"--nodes={nodes}", f"--ntasks={tasks}", f"--mem-per-cpu={GIB_PER_WORKER}G"]
    job_id = output("sbatch", "--parsable", *size, stdin=f"#!/bin/bash\n{script}")
    try:
        yield
    finally:
        output("scancel", job_id)


def in_batch_job(function: Callable[[str], None], cores: int, preamble: str = "") -> Figures:
    """The function writes its figures as JSON to the path that it is given."""
    path = Path(f"peers-{os.getpid()}.json")
    code = f"import {function.__module__} as module; module.{function.__name__}({str(path)!r})"
    with batch_job(1, cores, f"{preamble}\n{shlex.join([sys.executable, '-c', code])}"):
        until(lambda: path.exists() and path.read_text(), 0.2)
    figures: Figures = json.loads(path.read_text())
    return figures


@contextmanager
def _connected(file: Path, workers: int, security: Security | None = None) -> Iterator[Client]:
    until(lambda: file.exists() and file.read_text().endswith("}"))
    with Client(scheduler_file=str(file), security=security, timeout=PATIENCE) as client:
        client.wait_for_workers(workers, PATIENCE)
        yield client


@contextmanager
def dask_mpi(nodes: int, workers: int) -> Iterator[Client]:
    file = Path(f"scheduler-{os.getpid()}.json")
    script = (
        "export MPIR_CVAR_CH4_NETMOD=ofi\n"
        f"srun --mpi=pmi2 dask-mpi --scheduler-file {file} --interface eth0 --nthreads 1 "
        f"--memory-limit {GIB_PER_WORKER}GiB --local-directory /tmp"
    )
    with batch_job(nodes, nodes * workers + 1, script), _connected(file, nodes * workers) as client:
        yield client


@contextmanager
def plain_dask(nodes: int, workers: int, tls: bool = True) -> Iterator[Client]:
    """Dask's own commands, with a certificate like ours."""
    folder = Path(f"plain-{os.getpid()}").absolute()
    folder.mkdir()
    keys.create(folder)
    file, certificate, key = folder / "scheduler.json", folder / keys.CERTIFICATE, folder / keys.KEY
    options, security = f"--scheduler-file {file} --no-dashboard", None
    if tls:
        options += f" --protocol tls --tls-ca-file {certificate}"
        options += f" --tls-cert {certificate} --tls-key {key}"
        pair = {"tls_client_cert": str(certificate), "tls_client_key": str(key)}
        security = Security(require_encryption=True, tls_ca_file=str(certificate), **pair)
    dask = f"{sys.executable} -m dask"
    script = (
        f"{dask} scheduler --host $HOSTNAME --port 0 {options} &\n"
        f"srun --mpi=none --ntasks={nodes} --ntasks-per-node=1 {dask} worker {options} "
        f"--nworkers {workers} --nthreads 1 --memory-limit {GIB_PER_WORKER}GiB"
    )
    count = nodes * workers
    with batch_job(nodes, count, script), _connected(file, count, security) as client:
        yield client
