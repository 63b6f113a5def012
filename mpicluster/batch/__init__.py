"""The batch systems. Each has a module in systems/ with a `SYSTEM`, and a `<name>.sh.j2`."""

from importlib import import_module

from ..errors import InvalidOption, did_you_mean
from .job import Job
from .launchers import Launcher, Mpi
from .system import BatchSystem

__all__ = ["ALLOCATION", "LOCAL", "BatchSystem", "Job", "Launcher", "Mpi", "get", "names"]

#: The system that runs jobs on this machine.
LOCAL = "local"
#: Takes a system's place, for a cluster inside the caller's own job.
ALLOCATION = "allocation"


def names() -> tuple[str, ...]:
    return "flux", "gridengine", LOCAL, "lsf", "pbs", "slurm"


def get(name: str) -> BatchSystem:
    known = (*names(), ALLOCATION)
    if name not in known:
        hint = did_you_mean(name, known)
        raise InvalidOption(f"system: {name!r} is not one of {', '.join(known)}{hint}", ("system",))
    system: BatchSystem = import_module(f".systems.{name}", __name__).SYSTEM
    return system
