"""Real work beside dask-jobqueue: the first xarray result, an all-to-all rechunk, and a shuffle."""

import shutil
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from .start import CPU, MEMORY, SECONDS, cpu_seconds, jobs_memory
from .trials import Figures, in_new_process, interleave, judge, middle, show

NAMES = ("mpicluster", "dask_jobqueue")


def _first_result() -> None:
    import dask.array
    import xarray

    field = xarray.DataArray(dask.array.random.random((64, 50, 50), chunks=(1, 50, 50)))
    anomaly = field.map_blocks(lambda block: block - block.mean(), template=field)
    assert 0.2 < float(anomaly.std()) < 0.4


def first_xarray(name: str) -> Figures:
    import dask.array  # noqa: F401
    import xarray  # noqa: F401

    from . import contenders

    driver_memory = psutil.Process().memory_info().rss
    began, cpu = time.perf_counter(), cpu_seconds()
    with getattr(contenders, name)(2, 8):
        _first_result()
        figures = {SECONDS: time.perf_counter() - began, CPU: cpu_seconds() - cpu}
        memory = jobs_memory() + psutil.Process().memory_info().rss - driver_memory
    return figures | {MEMORY: memory / 2**20}


def file_operations(name: str, keywords: dict[str, Any]) -> Figures:
    """The system calls with a path that the jobs' Python processes make."""
    import xarray  # noqa: F401

    from . import contenders

    shutil.rmtree(folder := Path("traces").absolute(), ignore_errors=True)
    folder.mkdir()
    python = f"strace -ff --seccomp-bpf -e trace=%file -o {folder}/calls {sys.executable}"
    with getattr(contenders, name)(2, 8, python=python, **keywords):
        _first_result()
    return {"calls": sum(path.read_bytes().count(b"\n") for path in folder.iterdir())}


def _persisted(collection: Any) -> Any:
    """Making the random numbers costs all contenders the same, and would hide a difference."""
    from distributed import wait

    wait(held := collection.persist())
    return held


def _rechunk() -> Any:
    import dask.array

    rows = dask.array.random.default_rng().random((2**14, 2**14), chunks=(2**10, -1))
    return _persisted(rows).rechunk((-1, 2**10), method="tasks").sum()


def _shuffle() -> Any:
    import dask.datasets

    types = {"id": int, "x": float, "y": float, "z": float}
    table = dask.datasets.timeseries(end="2000-05-08", partition_freq="4D", dtypes=types)
    return _persisted(table).shuffle("id").map_partitions(len).sum()


def moving(name: str, what: str) -> Figures:
    import dask.dataframe  # noqa: F401

    from . import contenders

    with getattr(contenders, name)(2, 2) as client:
        client.run(lambda: bool(__import__("dask.dataframe") and __import__("dask.array")))
        collection = {"rechunk": _rechunk, "shuffle": _shuffle}[what]()
        began, cpu = time.perf_counter(), cpu_seconds()
        assert collection.compute() > 0
        return {SECONDS: time.perf_counter() - began, CPU: cpu_seconds() - cpu}


def compare(title: str, repeats: int, targets: dict[str, float], trial: Any, *more: str) -> None:
    results = interleave({n: partial(in_new_process, trial, n, *more) for n in NAMES}, repeats)
    show(title, results)
    for figure, target in targets.items():
        ours, theirs = (middle(results, name, figure) for name in NAMES)
        judge(f"{figure}, of dask-jobqueue's", ours / theirs, at_most=target)


def measure(repeats: int) -> None:
    targets = {SECONDS: 0.25, CPU: 0.25, MEMORY: 0.4}
    compare("First xarray result on 2 x 8", repeats, targets, first_xarray)
    compare("Rechunk of 2 GiB on 2 x 2", repeats, {SECONDS: 1.15, CPU: 1.15}, moving, "rechunk")
    compare("Shuffle of 11 million rows on 2 x 2", repeats, {}, moving, "shuffle")
    if not shutil.which("strace"):
        print("File operations are not counted, as strace is missing")
        return
    ways: dict[str, tuple[str, dict[str, Any]]] = {name: (name, {}) for name in NAMES}
    ways["mpicluster, preload=[]"] = "mpicluster", {"preload": []}
    counts = {label: [in_new_process(file_operations, *way)] for label, way in ways.items()}
    show("File operations to the first xarray result", counts)
