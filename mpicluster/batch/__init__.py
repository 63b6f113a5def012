"""The batch systems. Each public module here is one system, named as its file, and has a `SYSTEM`
and a template `<name>.sh.j2`. Nothing outside this package lists them."""

import os
from functools import cache
from importlib import import_module

from ..errors import InvalidOption, did_you_mean
from ._base import BatchSystem, Job, Launcher, Mpi

__all__ = ["LOCAL", "BatchSystem", "Job", "Launcher", "Mpi", "get", "names"]

#: The system that runs jobs on this machine.
LOCAL = "local"


@cache
def names() -> tuple[str, ...]:
    files = os.listdir(os.path.dirname(__file__))
    return tuple(sorted(f[:-3] for f in files if f.endswith(".py") and not f.startswith("_")))


@cache
def get(name: str) -> BatchSystem:
    if name not in names():
        hint = did_you_mean(name, names())
        raise InvalidOption(
            f"system: {name!r} is not one of {', '.join(names())}{hint}", ("system",)
        )
    system: BatchSystem = import_module(f".{name}", __name__).SYSTEM
    return system
