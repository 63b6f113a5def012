"""The batch systems. Each public module in systems/ is one, and has a `SYSTEM` and a template
`<name>.sh.j2`."""

import os
from functools import cache
from importlib import import_module

from ..base.errors import InvalidOption, did_you_mean
from .system import BatchSystem, Job, Launcher, Mpi

__all__ = ["LOCAL", "BatchSystem", "Job", "Launcher", "Mpi", "get", "names"]

#: The system that runs jobs on this machine.
LOCAL = "local"


@cache
def names() -> tuple[str, ...]:
    files = os.listdir(os.path.join(os.path.dirname(__file__), "systems"))
    return tuple(sorted(name.removesuffix(".py") for name in files if name[0].isalpha()))


@cache
def get(name: str) -> BatchSystem:
    if name not in names():
        hint = did_you_mean(name, names())
        raise InvalidOption(
            f"system: {name!r} is not one of {', '.join(names())}{hint}", ("system",)
        )
    system: BatchSystem = import_module(f".systems.{name}", __name__).SYSTEM
    return system
