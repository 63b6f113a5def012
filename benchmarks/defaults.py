"""Work that a lock holds to one core in each process, with each launcher's default processes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .start import CPU, SECONDS, cpu_seconds
from .trials import Figures
from .work import compare

CPUS, MEMORY = 2, "8GiB"
FILES, FIELD = 24, (24, 360, 720)


@contextmanager
def _client(name: str) -> Iterator[Any]:
    from dask_jobqueue import SLURMCluster
    from distributed import Client

    from mpicluster import MPICluster

    cluster: Any
    if name == "mpicluster":
        cluster = MPICluster.slurm(None, "compute", cpus_per_task=CPUS, memory=MEMORY)
    else:
        cluster = SLURMCluster(queue="compute", interface="eth0", cores=CPUS, memory=MEMORY)
        cluster.scale(jobs=1)
    with cluster, Client(cluster) as client:
        while sum(client.nthreads().values()) < CPUS:
            time.sleep(0.05)
        yield client


def _timed(work: Callable[[], object]) -> Figures:
    began, cpu = time.perf_counter(), cpu_seconds()
    work()
    return {SECONDS: time.perf_counter() - began, CPU: cpu_seconds() - cpu}


def pure_python(name: str) -> Figures:
    def squares(seed: int) -> int:
        return sum(number * number % 7 for number in range(seed, seed + 2_000_000))

    with _client(name) as client:
        return _timed(lambda: client.gather(client.map(squares, range(64))))


def netcdf_mean(name: str) -> Figures:
    import xarray

    with _client(name) as client:
        client.run(lambda: bool(__import__("xarray") and __import__("netCDF4")))
        fields = xarray.open_mfdataset("field-*.nc", combine="nested", concat_dim="time")
        return _timed(lambda: float(fields["heat"].mean()))


def _write_files() -> None:
    import numpy
    import xarray

    for number in range(FILES):
        heat = numpy.random.default_rng(number).normal(size=FIELD).round(2).astype("f4")
        field = xarray.Dataset({"heat": (("time", "y", "x"), heat)})
        field.to_netcdf(Path(f"field-{number}.nc"), encoding={"heat": {"zlib": True}})


def measure(repeats: int) -> None:
    compare(f"64 tasks of pure Python on {CPUS} CPUs", repeats, {SECONDS: 1.05}, pure_python)
    _write_files()
    compare(f"A mean over {FILES} compressed NetCDF files", repeats, {SECONDS: 1.05}, netcdf_mean)
