"""The commands that a job script and its launcher run. They are not for users."""

import os
import sys
from importlib import import_module
from pathlib import Path

from ..base.notices import logger
from ..base.processes import allow_open_files
from ..errors import ClusterError
from ..jobs.faults import declare_fault
from ..store.record import Launch
from . import driver_context


def _run(role: str, launch: Launch) -> int:
    allow_open_files()  # in each process, as a launcher may set the limit back
    if role == "launch":
        from .job.job_main import JobMain

        return JobMain(launch).run()
    from ..engine import compatibility
    from ..engine.imports import fast_imports

    with fast_imports(), driver_context.entering(launch):
        compatibility.check()  # before our modules import what may be gone
        name = "..head.scheduler" if role == "head" else ".host.host_main"
        module = import_module(name, __package__)
    return int(module.run(launch))


def main(role: str, *arguments: str) -> int:
    try:
        if role == "prepare":
            from ..manage.creation import prepare_by_hand

            prepare_by_hand(arguments[0], Path(arguments[1]), arguments[2])
            return 0
        launch = Launch.open(Path(arguments[0]))
    except ClusterError as error:
        logger.error(error)
        return 1
    try:
        return _run(role, launch)
    except Exception as error:
        declare_fault(launch, error)
        return 1


if __name__ == "__main__":
    status = main(*sys.argv[1:])
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # exit handlers would wait for MPI's other ranks, and for Dask's threads
