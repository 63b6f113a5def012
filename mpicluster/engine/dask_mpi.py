"""Runs dask-mpi on this rank, with our classes."""

from collections.abc import Callable

import dask_mpi.cli
from distributed import Scheduler


def run(worker_class: type, make_scheduler: Callable[[], Scheduler] | None) -> None:
    """With `make_scheduler`, rank 0 also runs a scheduler."""
    if make_scheduler:  # dask-mpi has an option for the worker's class only
        dask_mpi.cli.Scheduler = lambda **_: make_scheduler()
    workers = f"--worker-class={worker_class.__module__}.{worker_class.__name__}"
    scheduler = "--scheduler" if make_scheduler else "--no-scheduler"
    dask_mpi.cli.main([workers, "--inclusive-workers", scheduler], standalone_mode=False)
